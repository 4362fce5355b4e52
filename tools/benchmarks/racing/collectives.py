"""Back-to-back calls, with a pinned rank on each processor, against the best peer in each cell."""

import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

from racing import machine
from racing.field import BARE, BARE_SHARED, PLAIN, SHARED, Field, cell_table, speed_ups
from racing.libraries import Job
from racing.tables import KIB, MIB, ratio_text, size_text, table, target_row, target_table
from racing.turns import Times, Turns, ratios

SIZES = (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
# Geometric means of the speed-up.
TARGETS = {
    "allreduce": 2,
    "reduce_scatter": 1.8,
    "broadcast": 1.3,
    "allgather": 1.3,
    "alltoall": 1.3,
    "sendrecv": 1.2,
    "barrier": 0.9,
}
SHARED_TARGET, NEAR_THE_LIMIT = 3, 1.15


class Results(NamedTuple):
    by_operation: dict[str, Times]
    placement: str


def most_ranks() -> int:
    return max(2, machine.count())


def _measure(field: Field, job: Job, rounds: int) -> Turns:
    print(f"race: collectives on {job.ranks} ranks", file=sys.stderr)
    # `plait bench` and the launchers pin their ranks to these, in order.
    with machine.on_processors(machine.processors(job.ranks)):
        shared = field.on_shared_buffers(Job(job.sizes, ranks=job.ranks))
        return Turns().take(field.on_plain_buffers(job) | shared, rounds)


def measure(field: Field, sizes: Sequence[int], rounds: int) -> Results:
    job = Job(sizes, list(TARGETS), most_ranks())
    field.tune(job)
    field.tune_heap(Job(sizes, ranks=most_ranks()))
    turns = _measure(field, job, rounds)
    return Results({each: turns.times(each) for each in TARGETS}, turns.placement())


def _over_bare_loop(times: Times, own: str, bare: str) -> float:
    return statistics.geometric_mean(ratios(times[own], times[bare]).values())


def targets(results: Results) -> str:
    rows = []
    for operation, target in TARGETS.items():
        cells = speed_ups(results.by_operation[operation])
        met = statistics.geometric_mean(cells.values()) >= target
        rows.append(target_row(operation, cells, str(target), met))
    times = results.by_operation["allreduce"]
    plain, shared = _over_bare_loop(times, PLAIN, BARE), _over_bare_loop(times, SHARED, BARE_SHARED)
    cells = speed_ups(times, SHARED)
    met = statistics.geometric_mean(cells.values()) >= SHARED_TARGET or shared <= NEAR_THE_LIMIT
    either = f"{SHARED_TARGET}, or within {NEAR_THE_LIMIT - 1:.0%} of the bare loop"
    rows.insert(1, target_row("allreduce, on `plait_alloc` buffers", cells, either, met))
    return (
        f"{results.placement}\n\n{target_table('Operation', rows)}"
        f"Allreduce takes {plain:.2f} times as long as the bare loop, and {shared:.2f} times on"
        " shared buffers.\n\n"
    )


def tables(results: Results) -> str:
    return "".join(cell_table(*each) for each in results.by_operation.items())


def on_fewer_ranks(field: Field, sizes: Sequence[int], rounds: int) -> str:
    """Allreduce on 2, 4, 8 and so on, where the machine has more processors than that."""
    rows = []
    for ranks in (2**power for power in range(1, (most_ranks() - 1).bit_length())):
        times = _measure(field, Job(sizes, ranks=ranks), rounds).times()
        for own in (PLAIN, SHARED):
            cells = list(speed_ups(times, own).values())
            shown = map(ratio_text, [statistics.geometric_mean(cells), *cells])
            rows.append([f"{own}, {ranks} ranks", *shown])
    return table(["allreduce's speed-up", "Mean", *map(size_text, sizes)], rows) if rows else ""
