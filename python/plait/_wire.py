"""Carries a state_dict from one rank to another, as JSON and the bytes of its tensors.

Nothing is unpickled, so whatever arrives is only data.
"""

import collections
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_COLLECTIONS: dict[str, Any] = {
    "torch.Size": torch.Size,
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
}
# A subclass comes before its base.
_MAPPINGS: dict[str, Any] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "dict": dict,
}


@dataclasses.dataclass
class Message:
    text: bytes
    """JSON: a description of each tensor, and the value, in which tensors are numbers."""
    tensors: list[torch.Tensor]


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the state names an unknown type, {name!r}")
    return dtype


class _Encoder:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[object, int] = {}

    def _tensor(self, tensor: torch.Tensor) -> object:
        if tensor.is_sparse:
            parts = [self._tensor(tensor._indices()), self._tensor(tensor._values())]
            return ["sparse", *parts, list(tensor.shape), tensor.is_coalesced()]
        # The order of its dimensions in memory is kept, since a kernel's bits may depend on that.
        strides = tensor.stride()
        order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, strides)
        # Tied weights are sent once.
        number = self._numbers.setdefault(place, len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor.detach().permute(order))
        return ["tensor", number, order]

    def __call__(self, value: Any, path: str) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.number | numpy.bool_):
            is_array = isinstance(value, numpy.ndarray)
            return ["numpy", self._tensor(torch.from_numpy(numpy.array(value))), is_array]
        if value is None or type(value) in (bool, int, float, str):
            return value
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_quantized
        if is_plain and value.layout in (torch.strided, torch.sparse_coo):
            return self._tensor(value)
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        for name, kind in _COLLECTIONS.items():
            if type(value) is kind:
                return [name, [self(each, f"{path}[{i}]") for i, each in enumerate(value)]]
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                pairs = [[self(k, path), self(v, f"{path}[{k!r}]")] for k, v in value.items()]
                # A module's state_dict keeps its layers' versions there.
                return [name, pairs, self(getattr(value, "_metadata", None), path)]
        raise TypeError(
            f"{path} is a {type(value).__name__}, which cannot be sent to another rank; keep only "
            "tensors, numbers, strings, and lists and dicts of those"
        )


def encode(values: list[tuple[str, object]]) -> Message:
    """Each value has a name, for errors. The message refers to the tensors, and copies none."""
    encoder = _Encoder()
    encoded = [encoder(value, name) for name, value in values]
    described = [[str(each.dtype), list(each.shape), each.is_cpu] for each in encoder.tensors]
    return Message(json.dumps([described, encoded]).encode(), encoder.tensors)


def _decode(value: Any, tensors: list[torch.Tensor]) -> Any:
    match value:
        case ["tensor", number, order]:
            return tensors[number].permute([order.index(dim) for dim in range(len(order))])
        case ["sparse", indices, values, shape, is_coalesced]:
            parts = _decode(indices, tensors), _decode(values, tensors)
            return torch.sparse_coo_tensor(
                *parts, shape, is_coalesced=is_coalesced, check_invariants=True
            )
        case ["numpy", tensor, is_array]:
            array = _decode(tensor, tensors).numpy()
            return array if is_array else array[()]
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["dtype", name]:
            return _dtype(name)
        case [name, items] if name in _COLLECTIONS:
            return _COLLECTIONS[name]([_decode(each, tensors) for each in items])
        case [name, pairs, metadata] if name in _MAPPINGS:
            made = _MAPPINGS[name]({_decode(k, tensors): _decode(v, tensors) for k, v in pairs})
            if metadata is not None and hasattr(made, "__dict__"):
                made._metadata = _decode(metadata, tensors)
            return made
        case None | bool() | int() | float() | str():
            return value
    raise ValueError(f"the state holds something unknown: {str(value)[:80]}")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def send(message: Message, peer: int, device: torch.device) -> None:
    """On the default group. The bytes pass through `device`, as a backend may take no others."""
    text = torch.frombuffer(bytearray(message.text), dtype=torch.uint8)
    for tensor in [torch.tensor([len(text)]), text, *message.tensors]:
        if tensor.numel() != 0:
            dist.send(_bytes_of(tensor).to(device), peer)


def receive(peer: int, device: torch.device, check: Callable[[], None]) -> list[Any]:
    """The values, in new tensors. `check` raises if the work on the device has failed."""

    def next_tensor(dtype: torch.dtype, shape: list[int], is_cpu: bool) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.numel() != 0:
            dist.recv(_bytes_of(tensor), peer)
            check()
        return tensor.cpu() if is_cpu else tensor

    text = bytearray(int(next_tensor(torch.int64, [1], True)))
    torch.frombuffer(text, dtype=torch.uint8).copy_(next_tensor(torch.uint8, [len(text)], True))
    described, encoded = json.loads(text)
    tensors = [next_tensor(_dtype(name), shape, is_cpu) for name, shape, is_cpu in described]
    return [_decode(each, tensors) for each in encoded]
