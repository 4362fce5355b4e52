"""Calls between named workers, in place of torch.distributed.rpc."""

from plait.rpc import functions
from plait.rpc._agent import (
    Counts,
    WorkerInfo,
    counts,
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    shutdown,
)
from plait.rpc._calls import rpc_async, rpc_sync
from plait.rpc._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from plait.rpc._references import RRef, remote
from plait.rpc._starting import init_rpc

__all__ = [
    "BackendType",
    "Counts",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "counts",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

PyRRef = RRef


def is_available() -> bool:
    return True
