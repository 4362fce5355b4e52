"""A group of ranks: making it, making others from it, and ending it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, overload

from plait import _core
from plait._asynchronous import Operations
from plait._ports import beside_pytorch
from plait._requests import Duration

_Options: TypeAlias = str | Mapping[str, object]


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


class Group(Operations):
    """The ranks of a job. Every rank makes one, and calls its collectives in the same order.

    An array is anything with the buffer protocol or DLPack, taken as its elements in C order.
    Counts and offsets are in elements. A timeout is seconds or a timedelta, by default the group's.
    Each operation has a form that begins with "i", which returns a `Request` without waiting.

    Ctrl-C in a blocking call aborts the group.
    """

    __slots__ = ("__weakref__", "_backend", "_size")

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
        """Starts the job's group, and returns when every rank has called this.

        Args:
            backend: A plugin's name or path. By default PLAIT_BACKEND, or else "auto".
            options: A mapping, or "key=value,key=value". `plait info` lists them.
            timeout: For the start, and for each operation. By default 10 minutes.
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

    # Growing.

    def listen(self, *, name: str | None = None, rendezvous: str | None = None) -> None:
        """Lets other processes find this group and ask to join it. Every rank calls it.

        The name and the rendezvous default to the group's own. The groups that `shrink`, `admit`,
        `join` and `merge` make from a listening one listen too.
        """
        with beside_pytorch():
            self._handle.listen(_settings(name, None, None, None), rendezvous or "")

    @classmethod
    def join(
        cls,
        backend: str | os.PathLike[str] | None = None,
        *,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
        rendezvous: str | None = None,
        rank: int | Literal["any"] | None = None,
    ) -> Group:
        """Waits until the group that listens at that name and rendezvous admits this process.

        The new group has that group's backend, options and timeout.

        Args:
            timeout: For the wait.
            rank: The number to take, which no running member may have. "any" takes the lowest that
                is free. By default it is the launcher's, or any if there is no launcher.
        """
        settings = _settings(name, backend, options, timeout)
        with beside_pytorch():
            return cls.__new__(cls)._adopt(_core.join(settings, rendezvous or "", rank))

    def merge(
        self,
        *,
        backend: str | os.PathLike[str] | None = None,
        options: _Options | None = None,
        timeout: Duration | None = None,
        name: str | None = None,
        rendezvous: str | None = None,
    ) -> Group:
        """As `join`, for all of this group's ranks together. They come after the other group's."""
        settings = _settings(name, backend, options, timeout)
        with beside_pytorch():
            return _wrap(self._handle.merge(settings, rendezvous or ""))

    def waiting(self, timeout: Duration = 0) -> int:
        """How many processes are ready to be admitted. It asks no other rank, so ranks may differ.

        If there are none, it waits up to `timeout` for one, or until a rank is lost.
        """
        return self._handle.waiting(timeout)

    def admit(self, *, timeout: Duration | None = None) -> Group | None:
        """Gives the group that succeeds this one, or None if nobody waits. Every rank calls it.

        The new group has these ranks and the newcomers or, if one of them fails meanwhile, the
        surviving ranks alone. Newcomers get `timeout` to set it up: by default the group's, up to
        a minute.
        """
        handle = self._handle.admit(timeout)
        return None if handle is None else _wrap(handle)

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
