"""Uneven batches: the end of a join, and the model's part in PyTorch's `Join`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from plait._optimizers import share_optimizers

if TYPE_CHECKING:
    from plait.ddp import DistributedDataParallel


def finish(
    model: "DistributedDataParallel", step: Callable[[], object] | None, shadowed: int = 0
) -> None:
    """Shadows the others' steps until all have joined. `shadowed` counts those done already."""
    shadowed += model._replica().join(model._buffers_to_sync, step, sys.maxsize)
    group = model.process_group
    own = torch.tensor([shadowed, step is None]).to(model.device)
    gathered = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(gathered, own, group)
    everyone = [each.cpu().tolist() for each in gathered]
    if any(steps and has_no_step for steps, has_no_step in everyone):
        # The rank whose model all now have.
        root = max(rank for rank, (steps, _) in enumerate(everyone) if steps == 0)
        share_optimizers([tensor for _, tensor, _ in model._tensors.parameters], group, root)


def _agree_on_turns(model: "DistributedDataParallel", turns: int) -> int:
    model._replica().set_root(True)
    most = torch.tensor([turns]).to(model.device)
    dist.all_reduce(most, dist.ReduceOp.MAX, model.process_group)
    return int(most.cpu())


def notify_join_context(model: "DistributedDataParallel") -> None:
    """Tells joined ranks how many turns to shadow before the next `Joinable`'s hook runs."""
    Join.notify_join_context(model)
    is_recomputing = torch._C._current_graph_task_id() != -1
    broadcasts = model.will_sync_module_buffers() and not is_recomputing
    steps = torch.is_grad_enabled() and model.require_backward_grad_sync
    _agree_on_turns(model, broadcasts + steps)


class ModelJoinHook(JoinHook):
    def __init__(self, model: "DistributedDataParallel") -> None:
        self._model = model
        self._shadowed = 0

    def main_hook(self) -> None:
        turns = _agree_on_turns(self._model, 0)
        self._shadowed += self._model._replica().join(self._model._buffers_to_sync, None, turns)

    def post_hook(self, is_last_joiner: bool) -> None:
        shadowed, self._shadowed = self._shadowed, 0
        self._model._replica().set_root(True)
        finish(self._model, None, shadowed)
