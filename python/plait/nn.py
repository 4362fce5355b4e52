"""A module that lives on another worker, in place of torch.distributed.nn's."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from plait import rpc
from plait.rpc._pickling import trusted

__all__ = ["RemoteModule"]


def _parse(remote_device: str) -> tuple[str | int, torch.device]:
    worker, _, device = remote_device.partition("/")
    rank = re.fullmatch(r"rank:(\d+)", worker)
    return int(rank[1]) if rank else worker, torch.device(device or "cpu")


@trusted
def _make(make: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> Any:
    module = make(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(f"module_cls made a {type(module).__name__}, not a torch.nn.Module")
    return rpc.RRef(module.to(device))


@trusted
def _forward(ref: rpc.RRef[nn.Module], device: torch.device, args: Any, kwargs: Any) -> Any:
    if device.type == "cpu":
        return ref.local_value()(*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, ref.local_value()(*args, **kwargs))


@trusted
def _parameters(ref: rpc.RRef[nn.Module], recurse: bool) -> list[rpc.RRef[nn.Parameter]]:
    return [rpc.RRef(each) for each in ref.local_value().parameters(recurse)]


@trusted
def _train(ref: rpc.RRef[nn.Module], mode: bool) -> None:
    ref.local_value().train(mode)


@trusted
def _around(ref: rpc.RRef[nn.Module], device: torch.device) -> "RemoteModule":
    remote = RemoteModule.__new__(RemoteModule)
    remote._attach(ref, device)
    return remote


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker: "NAME/cpu", or "rank:1/cuda:0"."""

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        worker, device = _parse(remote_device)
        ref = rpc.rpc_sync(worker, _make, (module_cls, args or (), kwargs or {}, device))
        self._attach(ref, device)

    def _attach(self, ref: rpc.RRef[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.module_rref, self.on, self.device = ref, ref.owner_name(), device

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: rpc.RRef[nn.Module]
    ) -> "RemoteModule":
        return _around(module_rref, _parse(remote_device)[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _around, (self.module_rref, self.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return rpc.rpc_sync(self.on, _forward, (self.module_rref, self.device, args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        return rpc.rpc_async(self.on, _forward, (self.module_rref, self.device, args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[nn.Parameter]]:
        return rpc.rpc_sync(self.on, _parameters, (self.module_rref, recurse))  # type: ignore[no-any-return]

    def get_module_rref(self) -> rpc.RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> "RemoteModule":
        rpc.rpc_sync(self.on, _train, (self.module_rref, mode))
        return super().train(mode)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        raise ValueError("a RemoteModule's parameters are elsewhere; use remote_parameters")

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("a RemoteModule's state is elsewhere; use get_module_rref")

    load_state_dict = state_dict
