"""The forms of a group's operations that return a `Request`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from plait._arrays import Array
from plait._blocking import BlockingOperations, PerRank, Reduction, call_for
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
from plait._requests import Duration, Recv, Request, Send, Status

_Out = TypeVar("_Out", bound=Array)


class Operations(BlockingOperations):
    """Adds to each blocking operation its asynchronous form."""

    __slots__ = ()

    def _post(self, result: object, *call: object) -> Request[Any]:
        return Request(self._handle.post_batch(call)[0], result)

    def ibarrier(self, *, timeout: Duration | None = None) -> Request[None]:
        """Starts `barrier`."""
        return self._post(None, BARRIER, None, None, timeout)

    def iallreduce(
        self,
        x: _Out,
        op: Reduction = "sum",
        *,
        out: _Out | None = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> Request[_Out]:
        """Starts `allreduce`."""
        out = x if out is None else out
        return self._post(out, ALLREDUCE, x, out, timeout, op, scale)

    def ireduce(
        self,
        x: _Out,
        root: int = 0,
        op: Reduction = "sum",
        *,
        out: _Out | None = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> Request[_Out | None]:
        """Starts `reduce`."""
        out = x if out is None else out
        result = out if root == self._rank else None
        return self._post(result, REDUCE, x, out, timeout, op, scale, root)

    def ibroadcast(
        self, x: _Out, root: int = 0, *, timeout: Duration | None = None
    ) -> Request[_Out]:
        """Starts `broadcast`."""
        return self._post(x, BROADCAST, x, x, timeout, None, None, root)

    def iallgather(
        self,
        x: Array,
        out: _Out,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> Request[_Out]:
        """Starts `allgather`."""
        return self._post(
            out, ALLGATHER, x, out, timeout, None, None, None, None, None, None, counts, offsets
        )

    def igather(
        self,
        x: Array,
        out: _Out | None = None,
        root: int = 0,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> Request[_Out | None]:
        """Starts `gather`."""
        result = out if root == self._rank else None
        return self._post(
            result, GATHER, x, out, timeout, None, None, root, None, None, None, counts, offsets
        )

    def iscatter(
        self,
        x: Array | None,
        out: _Out,
        root: int = 0,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> Request[_Out]:
        """Starts `scatter`."""
        return self._post(out, SCATTER, x, out, timeout, None, None, root, None, counts, offsets)

    def ireduce_scatter(
        self,
        x: Array,
        out: _Out,
        op: Reduction = "sum",
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        scale: float | None = None,
        timeout: Duration | None = None,
    ) -> Request[_Out]:
        """Starts `reduce_scatter`."""
        return self._post(
            out, REDUCE_SCATTER, x, out, timeout, op, scale, None, None, counts, offsets
        )

    def ialltoall(
        self,
        x: Array,
        out: _Out,
        *,
        counts: PerRank = None,
        offsets: PerRank = None,
        out_counts: PerRank = None,
        out_offsets: PerRank = None,
        timeout: Duration | None = None,
    ) -> Request[_Out]:
        """Starts `alltoall`."""
        blocks = counts, offsets, out_counts, out_offsets
        return self._post(out, ALLTOALL, x, out, timeout, None, None, None, None, *blocks)

    def isend(
        self, x: Array, dest: int, tag: int = 0, *, timeout: Duration | None = None
    ) -> Request[None]:
        """Starts `send`."""
        return self._post(None, SEND, x, None, timeout, None, None, dest, tag)

    def irecv(
        self,
        out: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        timeout: Duration | None = None,
    ) -> Request[Status]:
        """Starts `recv`."""
        return self._post(None, RECV, None, out, timeout, None, None, source, tag)

    def batch(
        self, messages: Iterable[Send | Recv], *, timeout: Duration | None = None
    ) -> list[Request[Any]]:
        """Starts all of the sends and receives, or none. They progress together on any backend."""
        calls = [call_for(each, timeout) for each in messages]
        return [Request(handle, None) for handle in self._handle.post_batch(*calls)]
