"""Plait as a backend of torch.distributed: `init_process_group("plait")`."""

from plait import autograd, ddp, nn, optim, rpc
from plait._backend import Options, plugin, register
from plait._errors import add_lost_ranks
from plait._extension import native as _native
from plait._memory import empty

__all__ = ["Options", "autograd", "ddp", "empty", "nn", "optim", "plugin", "register", "rpc"]
__version__: str = _native.version()

register()
add_lost_ranks()
