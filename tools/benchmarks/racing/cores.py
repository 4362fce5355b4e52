"""A pinned rank on each processor, up to all that the machine has."""

import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from racing.collectives import PLAIN, SHARED, SIZES, Times, speed_ups, tables, title
from racing.libraries import Libraries, in_turns, on_processors, size_text, table

FEWEST_PROCESSORS = 4
# Beside allreduce, these are timed on all of the processors.
OPERATIONS = ("reduce_scatter", "broadcast", "allgather", "alltoall", "barrier")


def _topology(processor: int, fact: str) -> int:
    return int(Path(f"/sys/devices/system/cpu/cpu{processor}/topology/{fact}").read_text())


def processors(ranks: int) -> list[int]:
    """Two threads of one core are taken only once every core has a rank."""
    seen: list[tuple[int, int]] = []
    thread_numbers = {}
    for processor in sorted(os.sched_getaffinity(0)):
        core = _topology(processor, "physical_package_id"), _topology(processor, "core_id")
        thread_numbers[processor] = seen.count(core)
        seen.append(core)
    return sorted(sorted(thread_numbers, key=thread_numbers.__getitem__)[:ranks])


def measure(
    libraries: Libraries, operation: str, ranks: int, sizes: Sequence[int], rounds: int
) -> Times:
    print(f"race: {operation} on {ranks} ranks", file=sys.stderr)
    chosen = processors(ranks)
    listed = ",".join(map(str, chosen))
    openmpi = f"-n {ranks} --use-hwthread-cpus --bind-to hwthread"
    runs = {}
    if libraries.has("openmpi"):
        runs["Open MPI"] = libraries.openmpi(operation, sizes, openmpi)
        runs["UCC"] = libraries.openmpi(operation, sizes, openmpi, ucc=True)
    if libraries.has("mpich"):
        runs["MPICH"] = libraries.mpich(operation, sizes, f"-n {ranks} -bind-to user:{listed}")
    if libraries.has("intel"):
        pinned = f"-genv I_MPI_PIN_PROCESSOR_LIST {listed} -n {ranks}"
        runs["Intel MPI"] = libraries.intel(operation, sizes, pinned)
    runs[PLAIN] = libraries.plait(operation, sizes, f"--ranks={ranks}")
    if operation == "allreduce":
        runs[SHARED] = libraries.plait(operation, sizes, f"--ranks={ranks}", "--memory=shared")
    # `plait bench` and Open MPI pin their ranks to these, in order.
    with on_processors(chosen):
        return in_turns(runs, rounds)


def report(libraries: Libraries, rounds: int, sizes: Sequence[int] = SIZES) -> str:
    most = len(os.sched_getaffinity(0))
    counts = [2**power for power in range(1, (most - 1).bit_length())] + [most]
    cases = [("allreduce", ranks) for ranks in counts] + [(each, most) for each in OPERATIONS]
    results = {case: measure(libraries, *case, sizes, rounds) for case in cases}
    rows = []
    for own in (SHARED, PLAIN):
        for (operation, ranks), times in results.items():
            if own not in times:
                continue
            cells = list(speed_ups(times, own).values())
            shown = [f"{x:.2f}" if x >= 1 else f"**{x:.2f}**" for x in cells]
            shown += [""] * (len(sizes) - len(cells))
            mean = f"{statistics.geometric_mean(cells):.2f}"
            rows.append([title(operation, own), str(ranks), mean, *shown])
    heading = ["Speed-up over the best peer", "Ranks", "Mean", *map(size_text, sizes)]
    on_all = {f"{each}, {most} ranks": results[each, most] for each in ("allreduce", *OPERATIONS)}
    return table(heading, rows) + tables(on_all)
