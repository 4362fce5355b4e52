"""The objects that a newcomer must get from the survivors: how each is saved and loaded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from plait import _wire

if TYPE_CHECKING:
    from plait.ddp import DistributedDataParallel


def _save_module(module: nn.Module, ignored: set[str]) -> dict[str, Any]:
    saved = module.state_dict()
    buffers = {name: each for name, each in module.named_buffers() if name not in saved}
    for name in ignored:
        saved.pop(name, None)
        buffers.pop(name, None)
    trains = [each.requires_grad for each in module.parameters()]
    return {"state_dict": saved, "buffers": buffers, "requires_grad": trains}


def _load_module(module: nn.Module, ignored: set[str], state: dict[str, Any]) -> None:
    missing, unexpected = module.load_state_dict(state["state_dict"], strict=False)
    if differing := sorted({*missing, *unexpected} - ignored):
        raise ValueError(f'only one of the two has "{differing[0]}"')
    # These are the buffers that are not persistent, which a module may have replaced.
    for name, value in state["buffers"].items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        own = owner._buffers.get(key)
        if own is not None and (own.shape, own.dtype) == (value.shape, value.dtype):
            if not torch.equal(own, value):
                own.detach().copy_(value)
        else:
            owner.register_buffer(key, value, persistent=False)
    for parameter, trains in zip(module.parameters(), state["requires_grad"], strict=True):
        parameter.requires_grad_(trains)


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # That has rounded any wider state, such as master weights, to its parameter's type.
    for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for parameter, number in zip(group["params"], saved["params"], strict=False):
            own = optimizer.state.get(parameter, {})
            for key, value in state.get("state", {}).get(number, {}).items():
                are_tensors = torch.is_tensor(value) and torch.is_tensor(own.get(key))
                if are_tensors and own[key].dtype != value.dtype:
                    own[key] = value.to(own[key].device)


def _parameters_of(optimizer: Optimizer) -> set[torch.Tensor]:
    return {each for group in optimizer.param_groups for each in group["params"]}


class TrainingState:
    def __init__(self, objects: Sequence[Any], models: list["DistributedDataParallel"]) -> None:
        self._objects = list(objects)
        self.models = models
        for each in objects:
            has_methods = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not has_methods and not isinstance(each, dict):
                raise TypeError(
                    f"heal was given a {type(each).__name__}; it takes dicts, and objects with "
                    "state_dict and load_state_dict. Give the number of steps as steps=N"
                )

    def describe(self) -> str:
        """What all ranks must have alike, beyond what the reducer compares."""
        names = [type(each).__name__ for each in self._objects]
        settings = [
            (str(each._compression), each._has_hook, each.forward_sync_buffers)
            for each in self.models
        ]
        return f"{', '.join(names)}; (compression, hook, broadcast of buffers) {settings}"

    def _save(self, source: Any) -> object:
        if any(source is model for model in self.models):
            state = _save_module(source.module, source.parameters_to_ignore)
            return state | {"earlier_steps": source._earlier_steps}
        if isinstance(source, nn.Module):
            return _save_module(source, set())
        return source.state_dict() if hasattr(source, "state_dict") else source

    def _load(self, target: Any, state: Any) -> None:
        if any(target is model for model in self.models):
            _load_module(target.module, target.parameters_to_ignore, state)
            target._earlier_steps = state["earlier_steps"]
        elif isinstance(target, nn.Module):
            _load_module(target, set(), state)
        elif isinstance(target, Optimizer):
            _load_optimizer(target, state)
        elif hasattr(target, "load_state_dict"):
            target.load_state_dict(state)
        else:
            target.clear()
            target.update(state)

    def save(self) -> _wire.Message:
        return _wire.encode([(type(each).__name__, self._save(each)) for each in self._objects])

    def load(self, states: list[Any]) -> None:
        for target, state in zip(self._objects, states, strict=True):
            try:
                self._load(target, state)
            except Exception as error:
                raise ValueError(
                    f"this rank's {type(target).__name__} cannot take the job's state: {error}"
                ) from error

    def abandon_step(self) -> None:
        """A scaler that had unscaled would refuse to do so again."""
        for each in self._objects:
            if isinstance(each, torch.GradScaler) and each.is_enabled():
                each._per_optimizer_states.clear()

    def require_given(self, optimizer: Optimizer) -> None:
        """A newcomer would silently start a forgotten optimizer or scheduler afresh."""
        known = (nn.Module, Optimizer, LRScheduler, dict, torch.GradScaler)
        # An object of the program's own may hold either.
        if not all(isinstance(each, known) for each in self._objects):
            return
        updated = _parameters_of(optimizer)
        if all(updated.isdisjoint(model.parameters()) for model in self.models):
            return
        given = [each for each in self._objects if isinstance(each, Optimizer)]
        has_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
        if all(updated.isdisjoint(_parameters_of(each)) for each in given):
            forgotten = f"the {type(optimizer).__name__} that updates the model"
        elif has_scheduler and not any(isinstance(each, LRScheduler) for each in self._objects):
            forgotten = f"the scheduler of the {type(optimizer).__name__}"
        else:
            return
        raise ValueError(f"pass {forgotten} to heal, or a newcomer would not get its state")
