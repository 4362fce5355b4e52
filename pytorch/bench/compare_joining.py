"""Times how long a job takes to gain a rank, on Plait and on Gloo, in turns.

Each turn's newcomer is a new process. The time runs from when it is ready, and every rank is told
to go, until the last rank has the result of an allreduce at full size.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

import plait
from plait._extension import native
from plait._store import serve

TIMEOUT = timedelta(seconds=60)
HOST = "127.0.0.1"


class Process:
    """Makes an object in a forked process, and calls its methods there."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, make, arguments), daemon=True
        )
        self._process.start()
        theirs.close()

    @staticmethod
    def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[object]) -> None:
        target = make(*arguments)
        while True:
            method, *given = pipe.recv()
            pipe.send(getattr(target, method)(*given))

    def begin(self, *call: object) -> None:
        self._pipe.send(call)

    def result(self) -> Any:
        return self._pipe.recv()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def call_all(processes: list[Process], *call: object) -> list[Any]:
    for each in processes:
        each.begin(*call)
    return [each.result() for each in processes]


class StoreHost:
    """As torchrun's agent is."""

    def __init__(self) -> None:
        self._store = serve(HOST, 0, HOST, TIMEOUT)

    def port(self) -> int:
        return self._store.port


class ReconfiguringRank:
    def __init__(self, backend: str, port: int, rank: int, size: int) -> None:
        store = dist.TCPStore(HOST, port, timeout=TIMEOUT)
        dist.init_process_group(
            backend,
            store=store,
            rank=rank,
            world_size=size,
            timeout=TIMEOUT,
            enable_reconfigure=True,
        )

    def handle(self) -> str:
        return dist._get_reconfigure_handle()

    def reconfigure(self, uuid: int, handles: list[str]) -> tuple[float, float]:
        total = torch.ones(1)
        dist._reconfigure(uuid, handles).wait()
        dist.all_reduce(total)
        return time.monotonic(), total.item()


class Reconfiguring:
    """The exchange of handles is the program's business, and is not timed."""

    def __init__(self, backend: str, size: int) -> None:
        self._host = Process(StoreHost)
        place = backend, *call_all([self._host], "port")
        self._start_rank = lambda rank: Process(ReconfiguringRank, *place, rank, size)
        self._members = [self._start_rank(rank) for rank in range(size - 1)]
        self._uuid = 0

    def _reconfigure(self, ranks: list[Process]) -> float:
        self._uuid += 1
        handles = call_all(ranks, "handle")
        start = time.monotonic()
        return last_end(call_all(ranks, "reconfigure", self._uuid, handles)) - start

    def turn(self) -> float:
        self._reconfigure(self._members)
        newcomer = self._start_rank(len(self._members))
        seconds = self._reconfigure([*self._members, newcomer])
        newcomer.kill()
        return seconds


class GroupRank:
    def __init__(self, rendezvous: str) -> None:
        self._place: dict[str, Any] = {"rendezvous": rendezvous, "timeout": TIMEOUT}

    def is_ready(self) -> None:
        pass

    def create(self, rank: int, size: int) -> None:
        self._group = plait.Group(rank=rank, size=size, **self._place)
        self._group.listen()

    def _sum(self) -> tuple[float, float]:
        total = torch.ones(1)
        self._group.allreduce(total)
        return time.monotonic(), total.item()

    def _replace(self, group: plait.Group | None) -> None:
        assert group is not None
        self._group.close()
        self._group = group

    def join(self) -> tuple[float, float]:
        self._group = plait.Group.join(rank="any", **self._place)
        return self._sum()

    def await_newcomer(self) -> None:
        assert self._group.waiting(TIMEOUT) == 1

    def admit(self) -> tuple[float, float]:
        self.await_newcomer()
        self._replace(self._group.admit())
        return self._sum()

    def shrink(self) -> None:
        self._replace(self._group.shrink())


class Admitting:
    def __init__(self, size: int, is_waiting: bool) -> None:
        # Only a server that asks for this port by its number can take it.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((HOST, 0))
        self._rendezvous = f"tcp://{HOST}:{self._holder.getsockname()[1]}"
        self._is_waiting = is_waiting
        self._members = [Process(GroupRank, self._rendezvous) for _ in range(size - 1)]
        for rank, each in enumerate(self._members):
            each.begin("create", rank, size - 1)
        for each in self._members:
            each.result()

    def turn(self) -> float:
        newcomer = Process(GroupRank, self._rendezvous)
        call_all([newcomer], "is_ready")
        start = time.monotonic()
        newcomer.begin("join")
        if self._is_waiting:
            call_all(self._members, "await_newcomer")
            start = time.monotonic()
        seconds = last_end([*call_all(self._members, "admit"), newcomer.result()]) - start
        newcomer.kill()
        call_all(self._members, "shrink")
        return seconds


def last_end(results: list[tuple[float, float]]) -> float:
    ends, totals = zip(*results, strict=True)
    assert set(totals) == {len(results)}
    return max(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turns", nargs="?", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=8)
    arguments = parser.parse_args()
    size = arguments.ranks
    if size < 2 or arguments.turns < 1:
        parser.error("it takes at least 2 ranks and 1 turn")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # A process that is ready has loaded its libraries.
    assert native.Backend
    jobs = {
        "Gloo's `reconfigure`": Reconfiguring("gloo", size),
        "Plait's `reconfigure`": Reconfiguring("plait", size),
        "Plait's `admit`, from the call to `join`": Admitting(size, is_waiting=False),
        "Plait's `admit`, of a newcomer that waits": Admitting(size, is_waiting=True),
    }
    turns = [[job.turn() * 1e3 for job in jobs.values()] for _ in range(arguments.turns)]
    times = dict(zip(jobs, zip(*turns, strict=True), strict=True))
    gloo = statistics.median(next(iter(times.values())))
    print(f"| From {size - 1} ranks to {size} | Median, ms | Slowest, ms | Speed-up over Gloo |")
    print("|---|--:|--:|--:|")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"| {name} | {median:.1f} | {max(each):.1f} | {gloo / median:.2f} |")


main()
