"""A group's blocking operations on arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeAlias, TypeVar

from plait import _core
from plait._arrays import Array
from plait._core import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
)
from plait._requests import Duration, Recv, Send, Status

Reduction: TypeAlias = Literal[
    "sum", "product", "min", "max", "average", "bit_and", "bit_or", "bit_xor"
]
PerRank: TypeAlias = Iterable[int] | None
_Out = TypeVar("_Out", bound=Array)


def call_for(message: Send | Recv, timeout: Duration | None) -> tuple[object, ...]:
    if isinstance(message, Send):
        return SEND, message.x, None, timeout, None, None, message.dest, message.tag
    if isinstance(message, Recv):
        return RECV, None, message.out, timeout, None, None, message.source, message.tag
    raise TypeError(f"a batch holds plait.Send and plait.Recv, not {type(message).__name__}")


class BlockingOperations:
    """Each calls the extension itself, since a helper would slow a small one."""

    __slots__ = ("_handle", "_rank")
    _handle: _core.Group
    _rank: int

    def barrier(self, *, timeout: Duration | None = None) -> None:
        """Waits until every rank has called it."""
        self._handle.run(BARRIER, None, None, timeout)

    def allreduce(
        self,
        x: _Out,
        op: Reduction = "sum",
        *,
        out: _Out | None = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> _Out:
        """Reduces every rank's `x` in place, or into `out`, and multiplies by `scale`."""
        out = x if out is None else out
        self._handle.run(ALLREDUCE, x, out, timeout, op, scale)
        return out

    def reduce(
        self,
        x: _Out,
        root: int = 0,
        op: Reduction = "sum",
        *,
        out: _Out | None = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> _Out | None:
        """As `allreduce`, but only the root gets the result. The others get None."""
        out = x if out is None else out
        self._handle.run(REDUCE, x, out, timeout, op, scale, root)
        return out if root == self._rank else None

    def broadcast(self, x: _Out, root: int = 0, *, timeout: Duration | None = None) -> _Out:
        """Copies the root's `x` into every other rank's."""
        self._handle.run(BROADCAST, x, x, timeout, None, None, root)
        return x

    def allgather(
        self,
        x: Array,
        out: _Out,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> _Out:
        """Puts every rank's `x` into `out`, in rank order.

        If their sizes differ, every rank gives all of them as `counts`. `offsets` say where each
        begins in `out`.
        """
        self._handle.run(
            ALLGATHER, x, out, timeout, None, None, None, None, None, None, counts, offsets
        )
        return out

    def gather(
        self,
        x: Array,
        out: _Out | None = None,
        root: int = 0,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> _Out | None:
        """As `allgather`, but only the root needs `out`. The others get None."""
        self._handle.run(
            GATHER, x, out, timeout, None, None, root, None, None, None, counts, offsets
        )
        return out if root == self._rank else None

    def scatter(
        self,
        x: Array | None,
        out: _Out,
        root: int = 0,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> _Out:
        """Gives each rank its block of the root's `x`. Only the root needs `x`.

        If the blocks' sizes differ, every rank gives all of them as `counts`. `offsets` say where
        each begins in `x`.
        """
        self._handle.run(SCATTER, x, out, timeout, None, None, root, None, counts, offsets)
        return out

    def reduce_scatter(
        self,
        x: Array,
        out: _Out,
        op: Reduction = "sum",
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> _Out:
        """Reduces every rank's `x`, and gives each its block of the result, as `scatter` does."""
        self._handle.run(REDUCE_SCATTER, x, out, timeout, op, scale, None, None, counts, offsets)
        return out

    def alltoall(
        self,
        x: Array,
        out: _Out,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        out_counts: PerRank = None,
        out_offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> _Out:
        """Sends block i of `x` to rank i, and puts what rank i sends in block i of `out`.

        If the blocks' sizes differ, give those of `x` as `counts`, and those of `out` as
        `out_counts`.
        """
        blocks = counts, offsets, out_counts, out_offsets
        self._handle.run(ALLTOALL, x, out, timeout, None, None, None, None, *blocks)
        return out

    def send(self, x: Array, dest: int, tag: int = 0, *, timeout: Duration | None = None) -> None:
        """Sends `x`. It may wait for the receive, so use `sendrecv` for an exchange."""
        self._handle.run(SEND, x, None, timeout, None, None, dest, tag)

    def recv(
        self,
        out: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        timeout: Duration | None = None,
    ) -> Status:
        """Receives a message with that tag, by default from any other rank. It may be short."""
        received = self._handle.run(RECV, None, out, timeout, None, None, source, tag)
        assert received is not None
        return Status(*received)

    def sendrecv(
        self,
        x: Array,
        out: Array,
        dest: int,
        source: int | None,
        tag: int = 0,
        *,
        timeout: Duration | None = None,
    ) -> Status:
        """Sends `x` to `dest` while it receives `out` from `source`."""
        received = self._handle.run_batch(
            call_for(Send(x, dest, tag), timeout), call_for(Recv(out, source, tag), timeout)
        )
        assert received is not None
        return Status(*received)
