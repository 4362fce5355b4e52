"""Finds Intel MPI's fastest algorithm for each operation and size, on this machine."""

import dataclasses
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping

from racing.libraries import Job, Libraries, Settings
from racing.tables import MIB
from racing.turns import Cell, Turns

# Each operation's variable, and how many algorithms `impi_info -v` lists for it.
ALGORITHMS = {
    "allreduce": ("ALLREDUCE", 32),
    "reduce_scatter": ("REDUCE_SCATTER_BLOCK", 4),
    "broadcast": ("BCAST", 22),
    "allgather": ("ALLGATHER", 6),
    "alltoall": ("ALLTOALL", 18),
    "barrier": ("BARRIER", 11),
}
# For these, a range of sizes is of one rank's block.
BY_BLOCK = ("reduce_scatter", "allgather", "alltoall")
# Larger sizes take this one's algorithm.
LARGEST_TRIED = 16 * MIB
FINALISTS = 4
FINAL_ROUNDS = 4


def _variables(choices: Mapping[Cell, int], ranks: int) -> Settings:
    ranges: dict[str, list[str]] = defaultdict(list)
    for operation in dict.fromkeys(operation for operation, _ in choices):
        sizes = sorted(size for each, size in choices if each == operation)
        blocks = ranks if operation in BY_BLOCK else 1
        start = 0
        for size in sizes:
            end = 2**31 - 1 if size == sizes[-1] else max(4, size // blocks) * 3
            ranges[operation].append(f"{choices[operation, size]}:{start}-{end}")
            start = end + 1
    return {f"ADJUST_{ALGORITHMS[op][0]}": ";".join(each) for op, each in ranges.items()}


def tune(libraries: Libraries, job: Job, base: Settings) -> Settings:
    """Tries every algorithm once, and then races each cell's best few."""
    print("race: tuning Intel MPI", file=sys.stderr)
    operations = [each for each in job.operations if each in ALGORITHMS]
    sizes = sorted({min(size, LARGEST_TRIED) for size in job.sizes})
    job = dataclasses.replace(job, operations=operations, sizes=sizes)
    job = job.with_flags("--batches=3", "--batch-ms=1")
    heats = Turns()
    for algorithm in range(1, 1 + max(ALGORITHMS[each][1] for each in operations)):
        having = [each for each in operations if algorithm <= ALGORITHMS[each][1]]
        forced = {f"ADJUST_{ALGORITHMS[each][0]}": algorithm for each in having}
        run = libraries.intel(dataclasses.replace(job, operations=having), {**base, **forced})
        try:
            heats.take({str(algorithm): run}, 1)
        except subprocess.CalledProcessError:
            print(f"race: Intel MPI's algorithm {algorithm} failed here", file=sys.stderr)
    finalists = {
        str(place): {
            cell: int(order[place % len(order)]) for cell, order in heats.standings().items()
        }
        for place in range(FINALISTS)
    }
    runs = {
        place: libraries.intel(job, {**base, **_variables(choices, job.ranks)})
        for place, choices in finalists.items()
    }
    final = Turns().take(runs, FINAL_ROUNDS).cells()
    best = {cell: finalists[min(each, key=each.__getitem__)][cell] for cell, each in final.items()}
    return {**base, **_variables(best, job.ranks)}
