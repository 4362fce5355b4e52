"""Brings the optimizers of ranks that joined early up to date."""

import collections
import gc
import io
from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from plait._signing import broadcast_signed

_Found = list[tuple[str, Optimizer | LRScheduler]]


def _candidates(parameter: torch.Tensor) -> list[Any]:
    """All optimizers and schedulers, from `gc`: a rank with no batches never called its own."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and not any(each is parameter for each in objects):
        del objects
        gc.collect()
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # Not isinstance, which would ask each proxy for its class.
    kinds = {each for each in set(map(type, objects)) if issubclass(each, Optimizer | LRScheduler)}
    return [each for each in objects if type(each) in kinds]


def _with_parts(name: str, scheduler: LRScheduler) -> _Found:
    found: _Found = [(name, scheduler)]
    for number, part in enumerate(getattr(scheduler, "_schedulers", ())):
        found += _with_parts(f"{name} {number}", part)
    return found


def _find(numbers: dict[torch.Tensor, int]) -> _Found:
    """The optimizers of these parameters and their schedulers, under names that ranks agree on."""
    candidates = _candidates(next(iter(numbers)))
    # ZeroRedundancyOptimizer follows the others by itself, and its inner optimizer has one shard.
    inner = [getattr(each, "optim", None) for each in candidates if isinstance(each, Joinable)]
    inner += [part for each in candidates for part in getattr(each, "_schedulers", ())]
    candidates = [each for each in candidates if not any(each is part for part in inner)]
    names: dict[int, str] = {}
    for each in candidates:
        groups = getattr(each, "param_groups", ()) if isinstance(each, Optimizer) else ()
        places = [[numbers.get(tensor) for tensor in group["params"]] for group in groups]
        if any(number is not None for group in places for number in group):
            given = getattr(each, "defaults", {}).items()
            settings = {k: v for k, v in given if isinstance(v, int | float | tuple)}
            names[id(each)] = f"{type(each).__name__} {places} {settings}"
    found = [(names[id(each)], each) for each in candidates if id(each) in names]
    for each in candidates:
        optimizer = getattr(each, "optimizer", None)
        if isinstance(each, LRScheduler) and id(optimizer) in names:
            found += _with_parts(f"{type(each).__name__} of {names[id(optimizer)]}", each)
    return found


def _duplicates(names: Sequence[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return _is_data(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    if isinstance(value, torch.Tensor):
        return not value.requires_grad and not isinstance(value, torch.nn.Parameter)
    return value is None or isinstance(value, Number | str)


def _data_in(entries: dict[str, Any]) -> dict[str, Any]:
    """Drops functions, parameters and other objects, of which each rank has its own."""
    return {key: value for key, value in entries.items() if _is_data(value)}


def _update(own: dict[str, Any], newer: dict[str, Any]) -> None:
    """Updates tensors in place, since a captured graph may refer to their memory."""
    for key, value in newer.items():
        old = own.get(key)
        are_tensors = isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)
        if old is not None and are_tensors and not old.is_sparse and old.shape == value.shape:
            old.detach().copy_(value)
        else:
            own[key] = value


class _Broadcaster:
    def __init__(self, group: dist.ProcessGroup, root: int, device: torch.device) -> None:
        self._group, self._root, self._device = group, root, device
        self.is_root = group.rank() == root

    def __call__(self, value: object) -> Any:
        """The root's value. Its device tensors arrive on this rank's device."""
        file = io.BytesIO()
        if self.is_root:
            torch.save(value, file)
        message = broadcast_signed(
            f"{self._device} ".encode() + file.getvalue(), self._group, self._root, self._device
        )
        if self.is_root:
            return value
        device, _, data = message.partition(b" ")
        places = {device.decode(): str(self._device)}
        return torch.load(io.BytesIO(data), places, weights_only=False)


def _custom_state_dict(optimizer: Optimizer | None) -> dict[str, Any]:
    """Empty unless its class may save more than `state` and `param_groups`."""
    if optimizer is None or isinstance(optimizer, Joinable):
        return {}
    return optimizer.state_dict() if type(optimizer).state_dict is not Optimizer.state_dict else {}


def _share_optimizer(
    share: _Broadcaster, optimizer: Optimizer | None, parameters: Sequence[torch.Tensor]
) -> None:
    groups = optimizer.param_groups if optimizer else []
    settings = share([_data_in({k: v for k, v in g.items() if k != "params"}) for g in groups])
    for group, newer in zip(groups, settings, strict=False):
        _update(group, newer)
    states = optimizer.state if optimizer and not isinstance(optimizer, Joinable) else {}
    # One parameter at a time, so that the state is never in memory twice.
    for number in share([i for i, each in enumerate(parameters) if each in states]):
        state = share(states.get(parameters[number]))
        if optimizer and not share.is_root:
            _update(optimizer.state.setdefault(parameters[number], {}), state)
    saved = _custom_state_dict(optimizer)
    extras = share({k: v for k, v in saved.items() if k not in ("state", "param_groups")})
    if optimizer and extras and not share.is_root:
        optimizer.load_state_dict(saved | extras)


def share_optimizers(
    parameters: Sequence[torch.Tensor], group: dist.ProcessGroup, root: int
) -> None:
    """A collective. Copies the state of their optimizers and schedulers from `root` of `group`."""
    numbers = {each: number for number, each in enumerate(parameters)}
    found = _find(numbers)
    if _duplicates([name for name, _ in found]):
        # A duplicate may be garbage that has not been collected yet.
        del found
        gc.collect()
        found = _find(numbers)
    share = _Broadcaster(group, root, parameters[0].device)
    shared = share([(name, isinstance(each, Optimizer)) for name, each in found])
    ambiguous = _duplicates([name for name, _ in shared]) + _duplicates([name for name, _ in found])
    own: dict[str, Any] = {name: each for name, each in found if name not in ambiguous}
    for name, is_optimizer in shared:
        if is_optimizer:
            _share_optimizer(share, own.get(name), parameters)
            continue
        attributes = vars(own[name]) if name in own else {}
        _update(attributes, share(_data_in(attributes)))
    # Every rank fails, or the others would go on without it.
    reporter = torch.tensor([group.rank() if ambiguous else -1]).to(parameters[0].device)
    dist.all_reduce(reporter, dist.ReduceOp.MAX, group)
    if (rank := int(reporter.cpu())) >= 0:
        kind = _Broadcaster(group, rank, parameters[0].device)(ambiguous)[0].split()[0]
        raise RuntimeError(
            f"rank {rank} has two {kind} objects with the same parameters and settings, so join() "
            "cannot tell which to update from which; delete one, or pass `step`"
        )
