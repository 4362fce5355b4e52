"""What a `Group` takes as an array, and arrays that the ranks of a host can map."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from plait import _core
from plait._exceptions import InvalidError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class _HasBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _HasDlpack(Protocol):
    def __dlpack__(self) -> object: ...


Array: TypeAlias = _HasBuffer | _HasDlpack


def to_capsule(array: Any) -> object:
    """For the extension, when the buffer protocol has failed it."""
    kind = type(array).__name__
    if not hasattr(array, "__dlpack__"):
        try:
            memoryview(array)  # Raises the reason, if it has a buffer and refused it.
        except TypeError:
            raise TypeError(
                f"expected an array, with the buffer protocol or DLPack, but got {kind}; "
                "numpy.array() makes one"
            ) from None
    # PyTorch exports such a tensor's memory without its sign.
    if hasattr(array, "is_neg") and array.is_neg():
        raise InvalidError("the tensor is lazily negated; use tensor.resolve_neg()")
    try:
        try:
            return array.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # It is from before DLPack 1.0.
            return array.__dlpack__()
    except BufferError as error:
        elements = f" of {array.dtype}" if hasattr(array, "dtype") else ""
        problem = f"this {kind}{elements} does not export its memory: {error}"
        if hasattr(array, "__array_interface__") and array.itemsize in (1, 2, 4, 8):
            problem += f'. To move its bits, pass x.view("u{array.itemsize}")'
        raise InvalidError(problem) from error


def require_whole_records(array: Any) -> None:
    """For the extension. NumPy exports the fields that a view leaves out as padding."""
    try:
        own, base = array.dtype, array.base.dtype
    except AttributeError:
        return
    if own.names and own.itemsize == base.itemsize and set(own.names) < set(base.names or ()):
        raise InvalidError(
            "the array is a view of some fields of its records, and the others would move too; "
            "pass one field, or the whole array"
        )


def shared_buffer(size: int) -> memoryview:
    """`size` zero bytes, as `shared_array` has them. It needs no NumPy."""
    return memoryview(_core.allocate(size))


def shared_array(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float
) -> NDArray[Any]:
    """As `numpy.zeros`. If every rank passes such an array, shm copies nothing.

    It takes whole pages and a mapping of its own, so use it for large, lasting arrays. The memory
    is freed with the last view of it.
    """
    import numpy

    lengths = [operator.index(each) for each in (shape if numpy.iterable(shape) else [shape])]
    element = numpy.dtype(dtype)
    if min(lengths, default=0) < 0:
        raise InvalidError(f"the shape {tuple(lengths)} has a negative length")
    if element.hasobject:
        raise InvalidError("Python objects cannot be shared; use a numeric dtype")
    return numpy.ndarray(lengths, element, _core.allocate(math.prod(lengths) * element.itemsize))
