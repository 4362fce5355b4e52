"""`native` stands for the compiled adapter, which is loaded, and if need be built, on first use.

Importing a module must not use it: a build before the ranks have met in a store would count toward
PyTorch's own timeout for that.
"""

import atexit
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING

from plait._adapter import loader

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

__all__ = ["is_loaded", "load_for_job", "native", "offer_backend"]

_loading = threading.Lock()


class _Adapter(ModuleType):
    def __getattr__(self, name: str) -> object:
        # Tools that inspect every module ask for such names.
        if not name.startswith("_"):
            _load()
        return self.__getattribute__(name)


if TYPE_CHECKING:
    from plait import _C as native
else:
    native = _Adapter(loader.NAME)


def is_loaded() -> bool:
    return "Backend" in vars(native)


def _load(while_waiting: Callable[[], object] = lambda: None, reports_waiting: bool = True) -> None:
    with _loading:
        if not is_loaded():
            names = vars(loader.load(while_waiting, reports_waiting))
            vars(native).update({name: each for name, each in names.items() if name[0] != "_"})


def load_for_job(store: "Store", rank: int, size: int, timeout: timedelta) -> None:
    """Every rank calls this before it creates a group. Time spent building is not in `timeout`."""
    from plait._adapter.meeting import meet

    meet(store, rank, size, timeout, functools.partial(_load, reports_waiting=rank == 0))


def offer_backend() -> None:
    """Runs at the end of the program's `import torch`, which must not fail for Plait's sake."""
    import torch.distributed as dist

    if loader.unfit_pytorch() is None:
        importlib.import_module("plait._backend")
    elif dist.is_available():
        # Asking for it gives the reason.
        dist.Backend.register_backend("plait", lambda *_: _load(), devices=["cpu", "cuda"])


# Registered now, so that it runs after the exit handlers of the program that imports this.
@atexit.register
def _stop_threads() -> None:
    if not is_loaded():
        return
    try:
        # After an uncaught exception, the other ranks should hear of this exit at once.
        if not hasattr(sys, "last_value"):
            native.drain_devices()
    finally:
        native.stop_completion_threads()
