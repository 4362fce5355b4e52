"""Noticing when a virtual machine's host gives its processors to others."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

# Ranks wait for each other, so a little stolen time can slow a call many times over.
MOST_STOLEN = 0.05
Result = TypeVar("Result")


def _stolen_seconds() -> float:
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def quietly(run: Callable[[], Result], tries: int) -> tuple[Result, float]:
    """The first run that the host left alone, or else the least disturbed, and its stolen share."""
    runs = []
    for _ in range(tries):
        stolen, start = _stolen_seconds(), time.monotonic()
        result = run()
        share = (_stolen_seconds() - stolen) / (time.monotonic() - start)
        runs.append((result, share))
        if share <= MOST_STOLEN:
            break
        print(f"race: the host took {share:.0%} of a run's time", file=sys.stderr)
    return min(runs, key=lambda each: each[1])
