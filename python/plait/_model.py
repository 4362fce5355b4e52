"""Finds the tensors of a model, and of what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

Named = tuple[str, torch.Tensor, bool]


class ModelTensors:
    """A tied tensor is listed once. A module may add or replace buffers, but not parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        parameters: dict[torch.Tensor, Named] = {}
        self._parameter_places: list[tuple[str, Mapping[str, Any], str, torch.Tensor]] = []
        self._buffer_owners: list[tuple[str, Mapping[str, torch.Tensor | None]]] = []
        for prefix, module in model.named_modules():
            prefix += "." if prefix else ""
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            for key, tensor in module._parameters.items():
                if tensor is None or prefix + key in self._ignored:
                    continue
                if nn.parameter.is_lazy(tensor):
                    raise ValueError(f'"{prefix}{key}" has no shape yet; run the model once first')
                name, _, was_sparse = parameters.get(tensor, (prefix + key, tensor, True))
                parameters[tensor] = (name, tensor, was_sparse and is_sparse)
                self._parameter_places.append((prefix + key, module._parameters, key, tensor))
            self._buffer_owners.append((prefix, module._buffers))
        self.parameters = list(parameters.values())

    def named_buffers(self) -> list[Named]:
        found = {
            tensor: prefix + key
            for prefix, owner in self._buffer_owners
            for key, tensor in owner.items()
            if prefix + key not in self._ignored
        }
        return [(name, tensor, False) for tensor, name in found.items() if tensor is not None]

    def buffers(self) -> list[torch.Tensor]:
        return [tensor for _, tensor, _ in self.named_buffers()]

    def check_parameters(self) -> None:
        for name, owner, key, tensor in self._parameter_places:
            now = owner.get(key)
            # torch.func puts plain tensors there for the length of a call.
            if now is not tensor and isinstance(now, nn.Parameter):
                raise RuntimeError(
                    f'"{name}" was replaced after the model was wrapped, so its gradient would '
                    "not be averaged; wrap the model afterwards"
                )
            if hasattr(tensor, "_in_backward_optimizers"):
                raise NotImplementedError(
                    f'"{name}" has an optimizer that runs in the backward pass, before plait.ddp '
                    "has averaged its gradient; step the optimizer after the pass"
                )


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []
