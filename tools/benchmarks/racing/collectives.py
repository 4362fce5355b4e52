"""Two pinned ranks, against the best peer in each cell."""

import statistics
import sys
from collections.abc import Sequence

from racing.libraries import KIB, MIB, Figures, Libraries, Run, in_turns, size_text, table

SIZES = (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
PLAIN, SHARED = "Plait", "plait_alloc"
# Geometric means of the speed-up.
TARGETS = {
    ("allreduce", PLAIN): 2.0,
    ("allreduce", SHARED): 3.5,
    ("reduce_scatter", PLAIN): 1.5,
    ("broadcast", PLAIN): 1.2,
    ("allgather", PLAIN): 1.2,
    ("alltoall", PLAIN): 1.2,
    ("sendrecv", PLAIN): 1.2,
    ("barrier", PLAIN): 0.9,
}
LEAST_IN_A_CELL = 0.9
# For the two smallest sizes, whose times depend most on where the host has put the cores.
MORE_ROUNDS = 4

Times = dict[str, Figures]  # By library.
Results = dict[str, Times]  # By operation.


def _runs(libraries: Libraries, operation: str, sizes: Sequence[int]) -> dict[str, Run]:
    pinned = "-n 2 --bind-to core"
    runs = {
        "Open MPI": libraries.openmpi(operation, sizes, pinned),
        "MPICH": libraries.mpich(operation, sizes, "-n 2 -bind-to core"),
        "UCC": libraries.openmpi(operation, sizes, pinned, ucc=True),
        PLAIN: libraries.plait(operation, sizes),
    }
    if (operation, SHARED) in TARGETS:
        runs[SHARED] = libraries.plait(operation, sizes, "--memory=shared")
    return runs


def measure(libraries: Libraries, rounds: int) -> Results:
    results = {}
    for operation in dict.fromkeys(operation for operation, _ in TARGETS):
        print(f"race: {operation}", file=sys.stderr)
        times = in_turns(_runs(libraries, operation, SIZES[:2]), rounds * MORE_ROUNDS)
        if operation != "barrier":
            for name, figures in in_turns(_runs(libraries, operation, SIZES[2:]), rounds).items():
                times[name] |= figures
        results[operation] = times
    return results


def speed_ups(times: Times, own: str) -> Figures:
    """Over the best peer at each size."""
    peers = [figures for name, figures in times.items() if name not in (PLAIN, SHARED)]
    return {size: min(peer[size] for peer in peers) / time for size, time in times[own].items()}


def title(operation: str, own: str) -> str:
    return operation + (", on `plait_alloc` buffers" if own == SHARED else "")


def targets(results: Results) -> str:
    rows = []
    for (operation, own), target in TARGETS.items():
        cells = speed_ups(results[operation], own)
        mean = statistics.geometric_mean(cells.values())
        lost = [
            f"{size_text(size)}: "
            + (f"{cell:.2f}" if cell >= LEAST_IN_A_CELL else f"**{cell:.2f}**")
            for size, cell in cells.items()
            if cell < 1
        ]
        verdict = f"{target}" if mean >= target else f"{target}, **missed**"
        rows.append([title(operation, own), f"{mean:.2f}", verdict, ", ".join(lost)])
    return table(["Operation", "Speed-up", "Target", "Cells that Plait loses"], rows)


def tables(results: Results) -> str:
    text = ""
    for operation, times in results.items():
        sizes = list(times[PLAIN])
        rows = []
        for name, figures in times.items():
            label = f"`{name}`" if name == SHARED else name
            rows.append([label, *(f"{figures[size]:.2f}" for size in sizes)])
            if name in (PLAIN, SHARED):
                rows.append(
                    ["speed-up", *(f"**{x:.2f}**" for x in speed_ups(times, name).values())]
                )
        text += table([f"{operation}, µs", *map(size_text, sizes)], rows)
    return text
