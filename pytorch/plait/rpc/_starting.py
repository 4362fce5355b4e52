"""Starts the agent, in a group of its own."""

import os
from datetime import timedelta
from urllib.parse import urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from plait._extension import native
from plait.rpc import _agent
from plait.rpc._calls import serve
from plait.rpc._options import BackendType, RpcBackendOptions
from plait.rpc._pickling import Decoder, encode
from plait.rpc._references import wrap

_SHORTEST_START = timedelta(seconds=60)
# They are kept, since another worker may connect again before this one has shut down.
_served: list[Store] = []


def _variable(name: str, why: str) -> str:
    if not os.environ.get(name, "").strip():
        raise ValueError(f"{why}, and {name} is not set")
    return os.environ[name].strip()


def _open_store(init_method: str, rank: int, timeout: timedelta) -> Store:
    url = urlparse(init_method)
    if url.scheme == "file" and url.path:
        return FileStore(url.path)
    if url.scheme == "env":
        why = "init_method is env://"
        host, port = _variable("MASTER_ADDR", why), int(_variable("MASTER_PORT", why))
    elif url.scheme == "tcp" and url.hostname and url.port:
        host, port = url.hostname, url.port
    else:
        raise ValueError(
            f"init_method is {init_method!r}; use env://, tcp://HOST:PORT or file://PATH"
        )
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            _served.append(TCPStore(host, port, None, True, timeout, False, multi_tenant=True))
            return _served[-1]
        except dist.DistNetworkError:
            pass  # The default group's rank 0 is another process, and serves it already.
    return TCPStore(host, port, None, False, timeout, False)


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Every worker calls this. It neither makes nor uses the default process group."""
    if backend not in (None, BackendType.PLAIT):
        raise TypeError(f"backend is {backend!r}; leave it out, or name a plugin in the options")
    options = rpc_backend_options or RpcBackendOptions()
    if not isinstance(options, RpcBackendOptions):
        raise TypeError("rpc_backend_options must be one of plait.rpc's")
    if options.num_worker_threads < 1:
        raise ValueError(f"num_worker_threads is {options.num_worker_threads}; give 1 or more")
    if rank == -1:
        rank = int(_variable("RANK", "no rank was given"))
    if world_size is None or world_size == -1:
        why = "plait.rpc has no dynamic membership, but no world_size was given"
        world_size = int(_variable("WORLD_SIZE", why))
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size} workers")
    timeout_ms = _agent.milliseconds(options.rpc_timeout)
    patience = max(timedelta(milliseconds=timeout_ms), _SHORTEST_START)
    if timeout_ms == 0:
        patience = dist.default_pg_timeout

    with _agent.starting:
        if _agent.running is not None:
            raise RuntimeError("RPC is already initialized")
        store = PrefixStore("plait_rpc", _open_store(options.init_method, rank, patience))
        settings = native.Settings("rpc", options.backend, options.options, patience, False)
        decoder = Decoder(options.allow, wrap)
        threads = options.num_worker_threads
        inner = native.Agent(
            name, store, rank, world_size, settings, threads, timeout_ms, serve, encode
        )
        _agent.running = _agent.Agent(inner, rank, decoder, float(options.rpc_timeout))
