"""Times steps in turns, within one job."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import TextIO

import torch
import torch.distributed as dist

Step = Callable[[], object]


def slowest_seconds(step: Step, calls: int = 1) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def seconds_each(
    steps: Mapping[str, Step],
    rounds: int,
    batch_seconds: float = 0.1,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The average, over the rounds, of the slowest rank's mean in a batch. 0 means single calls."""
    calls = dict.fromkeys(steps, 4 if batch_seconds else 1)
    for name, step in steps.items():
        while slowest_seconds(step, calls[name]) < batch_seconds:
            calls[name] *= 2
    times = [
        {name: slowest_seconds(steps[name], n) / n for name, n in calls.items()}
        for _ in range(rounds)
    ]
    return {name: average([each[name] for each in times]) for name in steps}


def take_output() -> TextIO:
    """Rank 0's standard output. Whatever else is printed from now on goes to standard error."""
    own = os.dup(1) if os.environ["RANK"] == "0" else os.open(os.devnull, os.O_WRONLY)
    os.dup2(sys.stderr.fileno(), 1)
    return os.fdopen(own, "w", buffering=1)
