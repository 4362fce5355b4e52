"""A group of ranks, and its operations on arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar, overload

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
from plait._ports import beside_pytorch
from plait._requests import Duration, Recv, Request, Send, Status

Reduction: TypeAlias = Literal[
    "sum", "product", "min", "max", "average", "bit_and", "bit_or", "bit_xor"
]
_Options: TypeAlias = str | Mapping[str, object]
_PerRank: TypeAlias = Iterable[int] | None
_Out = TypeVar("_Out", bound=Array)


def _settings(
    name: str | None,
    backend: str | os.PathLike[str] | None,
    options: _Options | None,
    timeout: Duration | None,
) -> tuple[str, str, str, Duration | None]:
    if isinstance(backend, os.PathLike):
        backend = os.path.abspath(backend)
    if isinstance(options, Mapping):
        options = ",".join(
            f"{key}={('on' if value else 'off') if isinstance(value, bool) else value}"
            for key, value in options.items()
        )
    return name or "", backend or "", options or "", timeout


def _call_for(message: Send | Recv, timeout: Duration | None) -> tuple[object, ...]:
    if isinstance(message, Send):
        return SEND, message.x, None, timeout, None, None, message.dest, message.tag
    if isinstance(message, Recv):
        return RECV, None, message.out, timeout, None, None, message.source, message.tag
    raise TypeError(f"a batch holds plait.Send and plait.Recv, not {type(message).__name__}")


class Group:
    """The ranks of a job. Every rank makes one, and calls its collectives in the same order.

    An array is anything with the buffer protocol or DLPack, taken as its elements in C order.
    Counts and offsets are in elements. A timeout is seconds or a timedelta, by default the group's.
    Each operation has a form that begins with "i", which returns a `Request` without waiting.

    Ctrl-C in a blocking call aborts the group.
    """

    __slots__ = ("__weakref__", "_backend", "_handle", "_rank", "_size")

    def __init__(
        self,
        backend: str | os.PathLike[str] | None = None,
        *,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
        rendezvous: str | None = None,
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        """Joins the job, and returns when every rank has.

        Args:
            backend: A plugin's name or path. By default PLAIT_BACKEND, or else "auto".
            options: A mapping, or "key=value,key=value". `plait info` lists them.
            timeout: For joining, and for each operation. By default 10 minutes.
            name: Appears in errors, and sets apart groups that start at once.
            rendezvous: "tcp://HOST:PORT", "file://PATH" or, by default, "env://".
            rank: With `size`, replaces what the launcher says.
        """
        settings = _settings(name, backend, options, timeout)
        with beside_pytorch():
            self._adopt(_core.create(settings, rendezvous or "", rank, size))

    def _adopt(self, handle: _core.Group) -> Group:
        self._handle = handle
        self._rank, self._size, self._backend = handle.describe()
        return self

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def backend(self) -> str:
        """The backend that was named, or that "auto" chose for host memory."""
        return self._backend

    @property
    def lost_ranks(self) -> list[int]:
        """The members that this rank knows to have died, left, or stopped responding."""
        return self._handle.lost_ranks()

    @property
    def closed(self) -> bool:
        return self._handle.closed()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<plait.Group: rank {self._rank} of {self._size} on {self._backend}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("a plait.Group cannot be pickled or copied; each process makes its own")

    # Blocking operations. Each calls the extension itself, since a helper would slow a small one.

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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
        out_counts: _PerRank = None,
        out_offsets: _PerRank = None,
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
            _call_for(Send(x, dest, tag), timeout), _call_for(Recv(out, source, tag), timeout)
        )
        assert received is not None
        return Status(*received)

    # Asynchronous operations.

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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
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
        counts: _PerRank = None,
        offsets: _PerRank = None,
        out_counts: _PerRank = None,
        out_offsets: _PerRank = None,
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
        calls = [_call_for(each, timeout) for each in messages]
        return [Request(handle, None) for handle in self._handle.post_batch(*calls)]

    # Other groups. Each takes this group's settings unless it is given others, and may outlive it.

    def subgroup(
        self,
        ranks: Iterable[int],
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Group:
        """A group of those ranks, in that order. Only they call it."""
        return _wrap(self._handle.subgroup(_settings(name, backend, options, timeout), ranks))

    @overload
    def split(
        self,
        color: int,
        key: int = 0,
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Group: ...
    @overload
    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Group | None: ...
    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Group | None:
        """A group of the ranks with this color, ordered by key and then by rank.

        Every rank calls it. One whose color is None gets None.
        """
        handle = self._handle.split(_settings(name, backend, options, timeout), color, key)
        return None if handle is None else _wrap(handle)

    def shrink(
        self,
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
    ) -> Group:
        """Aborts this group, and makes one of the survivors that call this, in their old order."""
        return _wrap(self._handle.shrink(_settings(name, backend, options, timeout)))

    def translate(self, rank: int, to: Group) -> int | None:
        """The number in `to` of this group's `rank`, or None if it is not a member there."""
        return self._handle.translate(rank, to._handle)

    # Failure and the end.

    def dump(self, directory: str | os.PathLike[str] | None = None) -> None:
        """Writes this rank's recent operations for `plait trace`, by default to PLAIT_TRACE_DIR."""
        self._handle.dump(None if directory is None else os.fsencode(directory))

    def abort(self, reason: str = "") -> None:
        """Makes every rank's pending and later operations raise `AbortedError`."""
        self._handle.abort(reason)

    def close(self) -> None:
        """Leaves the group, and aborts this rank's pending operations. Waits for no other rank."""
        self._handle.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _wrap(handle: _core.Group) -> Group:
    return Group.__new__(Group)._adopt(handle)
