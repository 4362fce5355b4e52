"""An optimizer over parameters on several workers, in place of torch.distributed.optim's."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from plait import autograd, rpc
from plait.rpc._pickling import trusted

__all__ = ["DistributedOptimizer"]

# Several optimizers may have the same parameters.
_stepping = threading.Lock()
# PyTorch's DistributedOptimizer swaps these classes for its own, whose defaults differ.
_DEFAULT_RATES: dict[object, float] = {torch.optim.SGD: 0.01, torch.optim.Adamax: 0.001}


def _results(futures: list[torch.futures.Future[Any]]) -> list[Any]:
    """Even after a failure it waits for all, so that no worker is still changing its parameters."""
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in futures]


@trusted
def _make(make: Callable[..., Any], refs: list[rpc.RRef[Any]], args: Any, kwargs: Any) -> Any:
    return rpc.RRef(make([ref.local_value() for ref in refs], *args, **kwargs))


@trusted
def _step(ref: rpc.RRef[Any], context_id: int) -> None:
    optimizer, gradients = ref.local_value(), autograd.get_gradients(context_id)
    with _stepping:
        before = {each: each.grad for group in optimizer.param_groups for each in group["params"]}
        try:
            for parameter in before:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter, own in before.items():
                parameter.grad = own


class DistributedOptimizer:
    """Makes an `optimizer_class` on each owner of the parameters."""

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not args and optimizer_class in _DEFAULT_RATES:
            kwargs.setdefault("lr", _DEFAULT_RATES[optimizer_class])
        by_owner = collections.defaultdict(list)
        for ref in params_rref:
            if not isinstance(ref, rpc.RRef):
                raise TypeError(f"a parameter is a {type(ref).__name__}; wrap it in plait.rpc.RRef")
            by_owner[ref.owner()].append(ref)
        futures = [
            rpc.rpc_async(owner, _make, (optimizer_class, refs, args, kwargs))
            for owner, refs in by_owner.items()
        ]
        self.remote_optimizers: list[rpc.RRef[Any]] = _results(futures)

    def step(self, context_id: int) -> None:
        """Applies the context's gradients. A parameter that has none there is left alone."""
        futures = [
            rpc.rpc_async(ref.owner(), _step, (ref, context_id)) for ref in self.remote_optimizers
        ]
        _results(futures)
