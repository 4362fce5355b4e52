"""Splits a Llama model from transformers between ranks, as Megatron-LM does."""

import torch
import torch.distributed as dist
from torch import nn


def _keep_rows(layer: nn.Linear, rows: torch.Tensor) -> None:
    layer.weight = nn.Parameter(layer.weight[rows])


def _keep_columns(layer: nn.Linear, columns: torch.Tensor) -> None:
    layer.weight = nn.Parameter(layer.weight[:, columns].contiguous())


def _share(count: int) -> torch.Tensor:
    return torch.arange(count).tensor_split(dist.get_world_size())[dist.get_rank()]


class TensorParallel:
    """Splits the model in place. A token then takes two allreduces a layer, and one allgather."""

    def __init__(self, model: nn.Module) -> None:
        self.group: dist.ProcessGroup | None = None
        config = model.config
        # The heads may not divide evenly, so each query head takes a copy of its keys and values.
        heads = _share(config.num_attention_heads)
        key_heads = heads // (config.num_attention_heads // config.num_key_value_heads)
        queries, keys = (
            (each[:, None] * config.head_dim + torch.arange(config.head_dim)).flatten()
            for each in (heads, key_heads)
        )
        hidden = _share(config.intermediate_size)
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            attention.num_key_value_groups = 1
            _keep_rows(attention.q_proj, queries)
            _keep_rows(attention.k_proj, keys)
            _keep_rows(attention.v_proj, keys)
            _keep_columns(attention.o_proj, queries)
            _keep_rows(mlp.gate_proj, hidden)
            _keep_rows(mlp.up_proj, hidden)
            _keep_columns(mlp.down_proj, hidden)
            attention.o_proj.register_forward_hook(self._sum)
            mlp.down_proj.register_forward_hook(self._sum)
        _keep_rows(model.lm_head, _share(config.vocab_size))
        model.lm_head.register_forward_hook(self._gather)

    def _sum(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        dist.all_reduce(output, group=self.group)

    def _gather(self, _layer: nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(output) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, output, group=self.group)
        return torch.cat(parts, -1)
