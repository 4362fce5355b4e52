"""Operations that are under way, and the messages of a batch."""

import math
from datetime import timedelta
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

from plait import _core
from plait._arrays import Array

Duration: TypeAlias = float | timedelta  # A number is seconds.
_Result = TypeVar("_Result", covariant=True)


class Status(NamedTuple):
    """What a receive got: from which rank, and how many elements."""

    source: int
    elements: int


class Send(NamedTuple):
    """A send, for `Group.batch`."""

    x: Array
    dest: int
    tag: int = 0


class Recv(NamedTuple):
    """A receive, for `Group.batch`."""

    out: Array
    source: int | None = None
    tag: int = 0


class Request(Generic[_Result]):
    """An operation that has started. Leave its arrays alone until it is complete.

    It goes on, and keeps its arrays and its group alive, even if this object is dropped.
    """

    __slots__ = ("_handle", "_result")

    def __init__(self, handle: _core.Request, result: object) -> None:
        self._handle = handle
        self._result = result

    def wait(self) -> _Result:
        """Returns or raises what the blocking form would. Ctrl-C leaves the operation running."""
        self._handle.wait(math.inf)
        received = self._handle.result()
        return cast(_Result, Status(*received) if received else self._result)

    def test(self, timeout: Duration = 0) -> bool:
        """Whether it is complete, after waiting for at most `timeout`. Raises its failure."""
        if not self._handle.wait(timeout):
            return False
        self._handle.result()
        return True

    def set_timeout(self, timeout: Duration) -> None:
        """Moves the operation's deadline to `timeout` from now."""
        self._handle.set_timeout(timeout)
