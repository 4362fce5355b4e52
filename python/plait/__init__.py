"""Plait's collectives for Python, and as a backend of torch.distributed.

Importing this package does not import PyTorch. The names that need PyTorch do, on first use.
"""

import importlib
from typing import TYPE_CHECKING

from plait import _core
from plait._import_hook import when_imported

__all__ = ["Options", "autograd", "ddp", "empty", "nn", "optim", "plugin", "register", "rpc"]
__version__ = _core.version()

if TYPE_CHECKING:
    from plait import autograd, ddp, nn, optim, rpc
    from plait._backend import Options, plugin, register
    from plait._memory import empty
else:
    _PYTORCH_MODULES = ("autograd", "ddp", "nn", "optim", "rpc")
    _PYTORCH_NAMES = {
        "Options": "_backend",
        "plugin": "_backend",
        "register": "_backend",
        "empty": "_memory",
    }

    def __getattr__(name: str) -> object:
        if name in _PYTORCH_MODULES:
            return importlib.import_module(f"plait.{name}")
        if name in _PYTORCH_NAMES:
            return getattr(importlib.import_module(f"plait.{_PYTORCH_NAMES[name]}"), name)
        raise AttributeError(f"module 'plait' has no attribute {name!r}")


when_imported("torch", lambda: importlib.import_module("plait._extension").offer_backend())
