"""Where a job with no world size meets, and how it keeps out of a job that has one.

PyTorch's store dies with its rank 0, and a process group may be using it. So such a job has a store
of Plait's own, beside the file or port that `init_method` names.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from plait._store import parse_init_method

PREFIX = "plait_rpc"
_FIXED_KEY = "has_world_size"
# For a store's answer, and for rank 0 of a job that has just shut down to take its mark back.
_PATIENCE_SECONDS = 1.0


@contextlib.contextmanager
def marking_fixed_job(store: Store, rank: int) -> Iterator[Callable[[], None]]:
    """Gives the function that takes the mark back, and calls it if the job does not start."""

    def unmark() -> None:
        # Another process may have served the store.
        with contextlib.suppress(RuntimeError):
            if rank == 0:
                store.delete_key(_FIXED_KEY)

    if rank == 0:
        store.set(_FIXED_KEY, "")
    try:
        yield unmark
    except BaseException:
        unmark()
        raise


def _existing_store(place: str | tuple[str, int]) -> Store | None:
    if isinstance(place, str):
        return FileStore(place) if os.path.exists(place) else None
    try:
        # A TCPStore would go on dialing a closed port, and log each try.
        socket.create_connection(place, _PATIENCE_SECONDS).close()
        return TCPStore(*place, None, False, timedelta(seconds=_PATIENCE_SECONDS), False)
    except (OSError, RuntimeError):
        return None


def _refuse_if_fixed(place: str | tuple[str, int]) -> None:
    store = _existing_store(place)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Its server may leave at any time.
    with contextlib.suppress(dist.DistError):
        while store is not None and PrefixStore(PREFIX, store).check([_FIXED_KEY]):
            if time.monotonic() > deadline:
                remedy = ", or remove the file if that job is over" * isinstance(place, str)
                raise RuntimeError(
                    "an RPC job of fixed size runs at this init_method, and no worker can join it "
                    f"later. Leave world_size out on all workers, or give it on all{remedy}"
                )
            time.sleep(0.02)


def find_dynamic_job(init_method: str) -> tuple[str, str]:
    """The name and the rendezvous of its group."""
    place = parse_init_method(init_method)
    _refuse_if_fixed(place)
    if isinstance(place, str):
        return "rpc", f"file://{place}.rpc"
    host, port = place
    # Below the ports that Linux picks and those that the core derives. The name keeps apart two
    # jobs whose ports give the same one.
    own_port = 11000 + (port + 4500) % 9000
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"rpc:{port}", f"tcp://{host}:{own_port}"
