"""Single allreduces as a program that computes makes them: late, or with its caches emptied."""

import statistics
import sys
from collections.abc import Sequence

from racing import collectives, machine
from racing.field import Field, cell_table, speed_ups
from racing.libraries import Job
from racing.tables import MIB, target_row, target_table
from racing.turns import Turns

CASES = {
    "A rank is 0.1 ms late": "--late-us=100",
    "A rank is 1 ms late": "--late-us=1000",
    "A rank is 10 ms late": "--late-us=10000",
    "The caches are empty": "--cold",
}


def report(field: Field, sizes: Sequence[int], rounds: int) -> str:
    job = Job([size for size in sizes if size <= MIB] or [MIB], ranks=collectives.most_ranks())
    field.tune(job)
    targets, details = [], ""
    for title, flag in CASES.items():
        print(f"race: {flag}", file=sys.stderr)
        with machine.on_processors(machine.processors(job.ranks)):
            turns = Turns().take(
                field.on_plain_buffers(job.with_flags(flag, "--batches=3")), rounds
            )
        cells = speed_ups(turns.times())
        targets.append(
            target_row(title, cells, "1", statistics.geometric_mean(cells.values()) >= 1)
        )
        details += f"{cell_table(title, turns.times())}{turns.placement()}\n\n"
    return target_table("allreduce", targets) + details
