"""More ranks than cores, 16-bit floats, very large buffers, and making a subgroup."""

from racing import machine
from racing.collectives import SIZES
from racing.libraries import Job, Libraries
from racing.tables import MIB, ratio_text, size_text, table, time_text
from racing.turns import Turns, ratios

ROUNDS = 3
# For variants that may differ by less than one of them does from round to round.
MANY_ROUNDS = 15


def _oversubscribed(libraries: Libraries) -> str:
    rows = []
    for ranks in (4, 8):
        # A batch must span several time slices.
        job = Job(SIZES, ranks=ranks, flags=("--batches=5", "--batch-ms=10"))
        with machine.on_processors(machine.processors(2)):
            runs = {"Open MPI": libraries.openmpi(job, {}), "Plait": libraries.plait(job)}
            times = Turns().take(runs, ROUNDS).times()
        for name, figures in times.items():
            rows.append([f"{name}, {ranks} ranks", *map(time_text, figures.values())])
        rows.append(["speed-up; target 1", *map(ratio_text, ratios(*times.values()).values())])
    return table(["allreduce on two cores, µs", *map(size_text, SIZES)], rows)


def _sixteen_bits(libraries: Libraries) -> str:
    job = Job(SIZES[2:])
    types = ("float32", "bfloat16", "float16")
    runs = {each: libraries.plait(job.with_flags(f"--type={each}")) for each in types}
    times = Turns().take(runs, MANY_ROUNDS).times()
    rows = [
        [each, *(ratio_text(x, 0.7) for x in ratios(times["float32"], times[each]).values())]
        for each in types[1:]
    ]
    return table(["Bytes a second, over float32's; target 0.7", *map(size_text, job.sizes)], rows)


def _large(libraries: Libraries) -> str:
    sizes = (64 * MIB, 640 * MIB)
    times = Turns().take({"": libraries.plait(Job(sizes))}, ROUNDS).times()[""]
    growth = [
        max(libraries.cost("staging", 2, n)()["staging", n].figure for _ in range(ROUNDS))
        for n in sizes
    ]
    rows = [
        ["Nanoseconds a byte", *(f"{times[size] * 1000 / size:.3f}" for size in sizes)],
        ["Added to a rank's peak memory, KiB", *(f"{each:.0f}" for each in growth)],
    ]
    return table(["Large allreduces", *map(size_text, sizes)], rows)


def _subgroups(libraries: Libraries) -> str:
    runs = {f"{n} ranks": libraries.cost("subgroup", n) for n in (2, 4, 8)}
    times = Turns().take(runs, ROUNDS).times("subgroup")
    row = ["Milliseconds; target under 5", *(f"{each[0]:.2f}" for each in times.values())]
    return table(["Creating a subgroup", *times], [row])


def round_trips(libraries: Libraries) -> str:
    job = Job(SIZES[2:5], ["sendrecv"])
    runs = {"Streamed, the default": libraries.plait(job)}
    attach = "--options=cma=on,cma_bytes=1"
    runs[f"`{attach}`"] = libraries.plait(job.with_flags(attach))
    times = Turns().take(runs, MANY_ROUNDS).times("sendrecv")
    rows = [[name, *map(time_text, figures.values())] for name, figures in times.items()]
    return table(["A round trip on shm, µs", *map(size_text, job.sizes)], rows)


def report(libraries: Libraries) -> str:
    return "".join(part(libraries) for part in (_oversubscribed, _sixteen_bits, _large, _subgroups))
