"""This process's agent."""

import atexit
import dataclasses
import math
import numbers
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from plait._extension import native

if TYPE_CHECKING:
    from plait.rpc._pickling import Decoder

ID_LIMIT = 1 << 31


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
    """A worker of a job whose members come and go."""

    def __init__(
        self, inner: "native.Agent", own: WorkerInfo, decoder: "Decoder", timeout: float
    ) -> None:
        self.inner = inner
        self.own = own
        self.timeout = timeout
        self.decoder = decoder

    def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo(name, number) for number, name in self.inner.workers().items()]

    def info_of(self, worker: "WorkerInfo | str | int") -> WorkerInfo:
        number = self.number_of(worker)
        for each in self.workers():
            if each.id == number:
                return each
        raise self._unknown(worker)

    def number_of(self, worker: "WorkerInfo | str | int") -> int:
        if isinstance(worker, str):
            return self.inner.find(worker)
        if isinstance(worker, WorkerInfo):
            if self.inner.find(worker.name) == worker.id:
                return worker.id
        elif isinstance(worker, numbers.Integral) and 0 <= worker < ID_LIMIT:
            return int(worker)
        raise self._unknown(worker)

    def _unknown(self, worker: object) -> RuntimeError:
        workers = self.workers()
        names = ", ".join(each.name for each in workers[:8])
        more = " and others" if len(workers) > 8 else ""
        return RuntimeError(f"there is no worker {worker!r} among {names}{more}")

    def on_stop(self) -> None:
        pass


class FixedAgent(Agent):
    """A worker of a job that has a world size. A member that has died keeps its name."""

    def __init__(
        self,
        inner: "native.Agent",
        own: WorkerInfo,
        decoder: "Decoder",
        timeout: float,
        on_stop: Callable[[], None],
    ) -> None:
        super().__init__(inner, own, decoder, timeout)
        self._on_stop = on_stop
        self._all = [WorkerInfo(name, number) for number, name in enumerate(inner.names())]
        self._numbers: dict[object, int] = {
            key: each.id for each in self._all for key in (each, each.name, each.id)
        }

    def info_of(self, worker: "WorkerInfo | str | int") -> WorkerInfo:
        return self._all[self.number_of(worker)]

    def number_of(self, worker: "WorkerInfo | str | int") -> int:
        if worker in self._numbers:
            return self._numbers[worker]
        raise self._unknown(worker)

    def on_stop(self) -> None:
        self._on_stop()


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
    return agent.own if worker_name is None else agent.info_of(worker_name)


def get_worker_infos() -> list[WorkerInfo]:
    """Those that are in the job now, by id."""
    return current().workers()


def get_rpc_timeout() -> float:
    """In seconds, for the calls that give none."""
    return current().timeout


def counts() -> Counts:
    return Counts(*current().inner.counts())


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """If `graceful`, first serves until every live worker has called this and all work is done.

    In a job with no world size it waits only for this worker's calls, and for those to it.
    """
    global running
    agent, limit = current(), milliseconds(timeout)
    try:
        agent.inner.shutdown(graceful, limit)
    finally:
        # The agent refuses to stop from one of its own threads.
        if agent.inner.has_stopped():
            running = None
            agent.on_stop()


@atexit.register
def _stop() -> None:
    if running is not None:
        shutdown(graceful=False)
