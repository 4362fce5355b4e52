"""A rank of compare_python: mpi4py and Plait take turns in the same processes."""

import statistics
import sys
import timeit

import numpy as np
from mpi4py import MPI

import plait

SIZES = {"8 B": 8, "64 B": 64, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20}
CALLS = {"mpi4py": "comm.Allreduce(MPI.IN_PLACE, x)", "Plait": "group.allreduce(x)"}
TURN_SECONDS = 0.1
comm, group = MPI.COMM_WORLD, plait.Group("shm")


def time_one_turn(call: str, size: int) -> float:
    """The slowest rank's mean, in microseconds."""
    x = np.full(size // 4, comm.rank + 1, np.float32)
    timer = timeit.Timer(call, globals={"comm": comm, "group": group, "MPI": MPI, "x": x})
    timer.timeit(1)
    if not (x == comm.size * (comm.size + 1) // 2).all():
        sys.exit(f"{call} gave a wrong result")
    x[:] = 0  # Which a sum leaves as it is.
    count = 64
    while (seconds := comm.allreduce(timer.timeit(count), MPI.MAX)) < TURN_SECONDS:
        count *= 2
    return float(seconds / count * 1e6)


def measure(size: int, rounds: int) -> tuple[float, float, float]:
    turns = [[time_one_turn(call, size) for call in CALLS.values()] for _ in range(rounds)]
    peer, ours = map(statistics.geometric_mean, zip(*turns, strict=True))
    return peer, ours, peer / ours


columns = [measure(size, int(sys.argv[1])) for size in SIZES.values()]
if comm.rank == 0:
    print(f"| Beside {MPI.get_vendor()[0]}, µs |", " | ".join(SIZES), "|")
    print("| --- |" + " --: |" * len(SIZES))
    for name, row in zip([*CALLS, "speed-up"], zip(*columns, strict=True), strict=True):
        print(f"| {name} |", " | ".join(f"{each:.2f}" for each in row), "|")
