"""Starts the agent, in a group of its own."""

from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from plait._extension import load_for_job, native
from plait._store import open_store, require_env
from plait.rpc import _agent
from plait.rpc._calls import serve
from plait.rpc._options import BackendType, RpcBackendOptions
from plait.rpc._pickling import Decoder, encode
from plait.rpc._references import wrap

_MIN_START_TIMEOUT = timedelta(seconds=60)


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
        rank = int(require_env("RANK", "no rank was given"))
    if world_size is None or world_size == -1:
        why = "plait.rpc has no dynamic membership, but no world_size was given"
        world_size = int(require_env("WORLD_SIZE", why))
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size} workers")
    timeout_ms = _agent.milliseconds(options.rpc_timeout)
    start_timeout = max(timedelta(milliseconds=timeout_ms), _MIN_START_TIMEOUT)
    if timeout_ms == 0:
        start_timeout = dist.default_pg_timeout

    with _agent.starting:
        if _agent.running is not None:
            raise RuntimeError("RPC is already initialized")
        store = PrefixStore(
            "plait_rpc", open_store(options.init_method, rank, world_size, start_timeout)
        )
        load_for_job(store, rank, world_size, start_timeout)
        settings = native.Settings("rpc", options.backend, options.options, start_timeout, False)
        decoder = Decoder(options.allow, wrap)
        threads = options.num_worker_threads
        inner = native.Agent(
            name, store, rank, world_size, settings, threads, timeout_ms, serve, encode
        )
        _agent.running = _agent.Agent(inner, rank, decoder, float(options.rpc_timeout))
