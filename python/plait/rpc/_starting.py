"""Starts the agent, in a group of its own."""

import os
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from plait._extension import load_for_job, native
from plait._store import open_store, require_env
from plait.rpc import _agent, _meeting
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
    """Every worker calls this. It neither makes nor uses the default process group.

    With a `world_size` of 0, or with none here or in WORLD_SIZE, workers come and go at any time.
    """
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
        world_size = int(os.environ.get("WORLD_SIZE", "").strip() or 0)
    if not 0 <= rank < (world_size or _agent.ID_LIMIT):
        raise ValueError(f"rank {rank} is not one of {world_size or _agent.ID_LIMIT} workers")
    timeout_ms = _agent.milliseconds(options.rpc_timeout)
    start_timeout = max(timedelta(milliseconds=timeout_ms), _MIN_START_TIMEOUT)
    if timeout_ms == 0:
        start_timeout = dist.default_pg_timeout

    with _agent.starting:
        if _agent.running is not None:
            raise RuntimeError("RPC is already initialized")
        own, decoder = _agent.WorkerInfo(name, rank), Decoder(options.allow, wrap)
        timeout = float(options.rpc_timeout)
        serving = options.num_worker_threads, timeout_ms, serve, encode
        chosen = options.backend, options.options, start_timeout, False
        if world_size == 0:
            group, rendezvous = _meeting.find_dynamic_job(options.init_method)
            settings = native.Settings(group, *chosen)
            inner = native.Agent.join(name, rendezvous, rank, settings, *serving)
            _agent.running = _agent.Agent(inner, own, decoder, timeout)
            return
        store = PrefixStore(
            _meeting.PREFIX, open_store(options.init_method, rank, world_size, start_timeout)
        )
        with _meeting.marking_fixed_job(store, rank) as unmark:
            load_for_job(store, rank, world_size, start_timeout)
            settings = native.Settings("rpc", *chosen)
            inner = native.Agent(name, store, rank, world_size, settings, *serving)
        _agent.running = _agent.FixedAgent(inner, own, decoder, timeout, unmark)
