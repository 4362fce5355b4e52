"""The settings of init_rpc."""

import enum
from collections.abc import Iterable
from typing import NoReturn


class BackendType(enum.Enum):
    PLAIT = "plait"
    # So that scripts which name PyTorch's backend still run.
    TENSORPIPE = "plait"


class RpcBackendOptions:
    """Takes the arguments of PyTorch's TensorPipeRpcBackendOptions, and three of its own.

    `backend` and `options` are as in plait.Options. If `allow` is given, this worker unpickles only
    those functions and classes, besides plain data, tensors and references.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        device_maps: object = None,
        devices: object = None,
        _transports: object = None,
        _channels: object = None,
        backend: str = "",
        options: str = "",
        allow: Iterable[object] | None = None,
    ) -> None:
        if device_maps or devices:
            self.set_devices(devices)
        self.num_worker_threads = num_worker_threads
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self.backend = backend
        self.options = options
        self.allow = None if allow is None else list(allow)

    def set_device_map(self, to: str, device_map: object) -> NoReturn:
        self.set_devices(device_map)

    def set_devices(self, devices: object) -> NoReturn:
        raise NotImplementedError("plait.rpc has no device maps; send CPU tensors")


TensorPipeRpcBackendOptions = RpcBackendOptions
