"""This process's agent."""

import atexit
import dataclasses
import math
import threading
from typing import TYPE_CHECKING

from plait._extension import native

if TYPE_CHECKING:
    from plait.rpc._pickling import Decoder


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    name: str
    id: int


@dataclasses.dataclass(frozen=True)
class Counts:
    """What is alive on one worker."""

    calls: int
    """Unanswered calls that it made."""
    values: int
    """Values that it owns."""
    references: int
    """References to other workers' values."""
    contexts: int


class Agent:
    def __init__(
        self, inner: "native.Agent", rank: int, decoder: "Decoder", timeout: float
    ) -> None:
        self.inner = inner
        self.timeout = timeout
        self.decoder = decoder
        self.workers = [WorkerInfo(name, number) for number, name in enumerate(inner.names())]
        self.own = self.workers[rank]
        self._numbers: dict[object, int] = {
            key: each.id for each in self.workers for key in (each, each.name, each.id)
        }

    def number_of(self, worker: "WorkerInfo | str | int") -> int:
        if worker in self._numbers:
            return self._numbers[worker]
        names = ", ".join(each.name for each in self.workers[:8])
        more = " and others" if len(self.workers) > 8 else ""
        raise RuntimeError(f"there is no worker {worker!r} among {names}{more}")


running: Agent | None = None
# Held while the agent starts, since calls may arrive before `running` is set.
starting = threading.RLock()


def current() -> Agent:
    if running is None:
        with starting:
            if running is None:
                raise RuntimeError("RPC has not been initialized; call plait.rpc.init_rpc first")
    return running


def milliseconds(seconds: float) -> int:
    if not seconds >= 0:
        raise ValueError(f"a timeout is {seconds}; give seconds, or 0 for none")
    return math.ceil(seconds * 1000) if seconds < 1e9 else 0


def call_timeout(seconds: float) -> int | None:
    return None if seconds == -1 else milliseconds(seconds)


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    agent = current()
    return agent.own if worker_name is None else agent.workers[agent.number_of(worker_name)]


def get_rpc_timeout() -> float:
    """In seconds, for the calls that give none."""
    return current().timeout


def counts() -> Counts:
    return Counts(*current().inner.counts())


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """If `graceful`, first serves until every live worker has called this and all work is done."""
    global running
    agent, limit = current(), milliseconds(timeout)
    try:
        agent.inner.shutdown(graceful, limit)
    finally:
        # The agent refuses to stop from one of its own threads.
        if agent.inner.has_stopped():
            running = None


@atexit.register
def _stop() -> None:
    if running is not None:
        shutdown(graceful=False)
