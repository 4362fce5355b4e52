"""Decorators for the functions that RPC runs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def async_execution(fn: _Function) -> _Function:
    """For a function that returns a torch.Future of its result. No thread waits meanwhile."""

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # As PyTorch marks it, so that its decorator works too.
    marked._wrapped_async_rpc_function = fn  # type: ignore[attr-defined]
    return marked  # type: ignore[return-value]
