"""Plait's collectives for Python, and as a backend of torch.distributed.

`plait.Group().allreduce(x)` sums an array over the ranks of a job, and needs no PyTorch. Importing
this package does not import PyTorch. The names that need it do, on first use.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from plait import _core
from plait._arrays import Array, shared_array, shared_buffer
from plait._blocking import Reduction
from plait._exceptions import (
    AbortedError,
    Error,
    InvalidError,
    LimitError,
    MismatchError,
    NotFoundError,
    NotMemberError,
    PeerLostError,
    SystemFailureError,
    TimedOutError,
    TruncatedError,
    UnavailableError,
    UnsupportedError,
)
from plait._group import Group
from plait._import_hook import when_imported
from plait._requests import Recv, Request, Send, Status


def _has_pytorch() -> bool:
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None


__version__ = _core.version()
__all__ = [
    "AbortedError",
    "Array",
    "Error",
    "Group",
    "InvalidError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "NotMemberError",
    "PeerLostError",
    "Recv",
    "Reduction",
    "Request",
    "Send",
    "Status",
    "SystemFailureError",
    "TimedOutError",
    "TruncatedError",
    "UnavailableError",
    "UnsupportedError",
    "shared_array",
    "shared_buffer",
]
if _has_pytorch():
    __all__ += ["Options", "autograd", "ddp", "empty", "nn", "optim", "plugin", "register", "rpc"]

if TYPE_CHECKING:
    from plait import autograd, ddp, nn, optim, rpc
    from plait._backend import Options, plugin, register
    from plait._memory import empty
else:
    _PYTORCH_MODULES = ("autograd", "ddp", "nn", "optim", "rpc", "torchft")
    _PYTORCH_NAMES = {
        "Options": "_backend",
        "plugin": "_backend",
        "register": "_backend",
        "empty": "_memory",
    }

    def __getattr__(name: str) -> object:
        if name not in _PYTORCH_MODULES and name not in _PYTORCH_NAMES:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        # Not an AttributeError, whose message `from plait import ...` would hide.
        if not _has_pytorch():
            raise ModuleNotFoundError(
                f"plait.{name} needs PyTorch, which is not installed. "
                "plait.Group and plait.shared_array work without it",
                name="torch",
            )
        if name in _PYTORCH_MODULES:
            return importlib.import_module(f"plait.{name}")
        return getattr(importlib.import_module(f"plait.{_PYTORCH_NAMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])


when_imported("torch", lambda: importlib.import_module("plait._extension").offer_backend())
