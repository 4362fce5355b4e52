"""Opens PyTorch's stores. RPC meets in one, so that a process group can share its port.

A TCPStore has no authentication, and by itself listens on every address. Nothing that it holds is
trusted, and a job on one host keeps it on loopback.
"""

import contextlib
import ipaddress
import os
import socket
from datetime import timedelta
from urllib.parse import urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

# Each launcher's count of ranks on this host, and of all.
_LAUNCHERS = (
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"),
)
# Served stores are kept, since another worker may connect again before this one has shut down.
_served: list[Store] = []


def require_env(name: str, why: str) -> str:
    if not os.environ.get(name, "").strip():
        raise ValueError(f"{why}, and {name} is not set")
    return os.environ[name].strip()


def _is_on_one_host(workers: int) -> bool | None:
    """As the launcher reports. None if no launcher started enough ranks to cover all workers."""
    for local, total in _LAUNCHERS:
        ranks = os.environ.get(total, "")
        if local in os.environ and ranks.isdigit() and int(ranks) >= workers:
            return os.environ[local] == ranks
    return None


def _loopback_address(host: str) -> str | None:
    """A host's own name does not count, though many hosts map it to loopback."""
    with contextlib.suppress(ValueError):
        return host if ipaddress.ip_address(host).is_loopback else None
    return "127.0.0.1" if host == "localhost" else None


def serve(host: str, port: int, address: str | None, timeout: timedelta) -> TCPStore:
    """Listens on `address`, or with None on every address. Port 0 takes any free port."""
    listener, is_shared = None, port != 0
    if address is not None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, port), family=family, backlog=4096)
        port, listener = server.getsockname()[1], server.detach()
    return TCPStore(
        host, port, None, True, timeout, False, multi_tenant=is_shared, master_listen_fd=listener
    )


def parse_init_method(init_method: str) -> str | tuple[str, int]:
    """A file's path, or a host and port."""
    url = urlparse(init_method)
    if url.scheme == "file" and url.path:
        return url.path
    if url.scheme == "env":
        why = "init_method is env://"
        return require_env("MASTER_ADDR", why), int(require_env("MASTER_PORT", why))
    if url.scheme == "tcp" and url.hostname and url.port:
        return url.hostname, url.port
    raise ValueError(f"init_method is {init_method!r}; use env://, tcp://HOST:PORT or file://PATH")


def open_store(init_method: str, rank: int, workers: int, timeout: timedelta) -> Store:
    place = parse_init_method(init_method)
    if isinstance(place, str):
        return FileStore(place)
    host, port = place
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return TCPStore(host, port, None, False, timeout, False)

    one_host = _is_on_one_host(workers)
    # As in the core: some launchers tell rank 0 alone that it is at "localhost", and a program for
    # one host has no reason to choose a secret.
    has_secret = bool(os.environ.get("PLAIT_JOB_SECRET", "").strip())
    spans_hosts = has_secret if one_host is None else not one_host
    loopback = None if spans_hosts and host == "localhost" else _loopback_address(host)
    if one_host and loopback is None:
        # A process group would dial the name, and could not share a store on loopback. So this one
        # takes a port of its own, below those that Linux picks and those that the core derives.
        host = loopback = "127.0.0.1"
        port = 11000 + (port + 1) % 9000
    if rank == 0:
        # If the port is taken, the default group's rank 0 serves the store already.
        with contextlib.suppress(OSError, dist.DistNetworkError):
            _served.append(serve(host, port, loopback, timeout))
            return _served[-1]
    return TCPStore(host, port, None, False, timeout, False)
