"""Large collectives with one thread a rank, and with every core that a rank can have."""

from racing import machine
from racing.libraries import Job, Libraries
from racing.tables import MIB, ratio_text, size_text, table, time_text
from racing.turns import Turns, ratios

SIZES = (MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)


def report(libraries: Libraries, rounds: int) -> str:
    ranks = 2 if machine.count() >= 4 else 1
    cores = machine.count() // ranks
    if cores == 1:
        return "Skipped: this machine has one processor.\n"
    # In a group of one, an allreduce in place has nothing to do.
    operations = ["allreduce"] * (ranks - 1) + ["reduce_scatter", "allgather"]
    job = Job(SIZES, operations, ranks).with_flags(f"--cores-per-rank={cores}")
    names = {1: "1 thread", cores: f"{cores} threads"}
    runs = {names[n]: libraries.plait(job.with_flags(f"--options=threads={n}")) for n in names}
    turns = Turns().take(runs, rounds)
    rows = []
    for operation in operations:
        times = turns.times(operation)
        rows += [[f"{operation}, {n}", *map(time_text, each.values())] for n, each in times.items()]
        rows.append(["speed-up", *map(ratio_text, ratios(*times.values()).values())])
    title = f"{'Two ranks' if ranks == 2 else 'One rank'} of {cores} cores, µs"
    return table([title, *map(size_text, SIZES)], rows)
