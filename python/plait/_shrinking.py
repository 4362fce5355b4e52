"""Shrinks a process group whose lost ranks are not known."""

import contextlib
import hashlib
import json
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d as c10d

from plait._extension import native
from plait._signing import broadcast_signed
from plait._store import serve

_shrunk_to: dict[dist.ProcessGroup, dist.ProcessGroup] = {}
_CONNECT_TIMEOUT = timedelta(seconds=10)


def latest_group(group: Any) -> Any:
    """The group that `group` has been shrunk to, or else `group` itself."""
    while group in _shrunk_to:
        group = _shrunk_to[group]
    return group


def _serve_toward(host: str, port: int, timeout: timedelta) -> TCPStore:
    """Serves a store on this machine's address in the network that leads to `host`."""
    for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        # Connecting a datagram socket sends nothing.
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(address)
            return serve(route.getsockname()[0], 0, route.getsockname()[0], timeout)
    raise OSError(f"there is no route to {host}")


def _are_on_one_host(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether all ranks are in one network namespace of one machine."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = f"{boot} {socket.gethostname()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        place = socket.gethostname()
    own = torch.tensor(list(hashlib.sha256(place.encode()).digest()), dtype=torch.uint8).to(device)
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group)
    return all(torch.equal(each.cpu(), own.cpu()) for each in everyone)


def _move_store(store: Any, group: dist.ProcessGroup, device: torch.device) -> Store | None:
    """A TCP store's host may be lost, or silent. So the new rank 0 serves a new store.

    Training needs no store, and goes on if that fails.
    """
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        return None
    moved, timeout = None, store.timeout  # type: ignore[attr-defined]
    network = "127.0.0.1" if _are_on_one_host(group, device) else store.host
    if group.rank() == 0:
        with contextlib.suppress(OSError, dist.DistError):
            moved = _serve_toward(network, store.port, timeout)
    text = json.dumps([moved.host, moved.port] if moved else [])
    address = json.loads(broadcast_signed(text.encode(), group, 0, device))
    if address and not moved:
        with contextlib.suppress(dist.DistError):
            moved = TCPStore(address[0], address[1], timeout=_CONNECT_TIMEOUT)
            moved.set_timeout(timeout)
    return moved


def shrink(group: Any, backend: "native.Backend", device: torch.device) -> dist.ProcessGroup:
    lost = backend.find_lost()
    if not lost:
        return group  # type: ignore[no-any-return]
    old_ranks = dist.get_process_group_ranks(group)
    is_default = group is dist.group.WORLD
    name, store = c10d._world.pg_map[group]
    group_count = c10d._world.group_count
    # PyTorch would connect to the store again, whose host may be lost. Plait needs none by now.
    c10d._world.pg_map[group] = (name, HashStore())
    shrunk = _shrunk_to[group] = c10d.shrink_group(lost, group)
    # Other backends' groups still meet in it. Their names begin again, so old keys must not show.
    c10d._world.pg_map[shrunk] = (name, PrefixStore("shrunk", store))

    # shrink_group mistakes group ranks for global ones.
    kept = [each for rank, each in enumerate(old_ranks) if rank not in lost]
    c10d._world.pg_group_ranks[shrunk] = {
        rank if is_default else each: rank for rank, each in enumerate(kept)
    }
    if not is_default:
        # New groups are named by this count, which the ranks outside this group have not changed.
        c10d._world.group_count = group_count
    elif moved := _move_store(store, shrunk, device):
        c10d._world.pg_map[shrunk] = (name, moved)
    return shrunk
