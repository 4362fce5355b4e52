"""More ranks than cores, 16-bit floats, very large buffers, and making a subgroup."""

import os
from collections.abc import Iterable

from racing.collectives import SIZES
from racing.libraries import MIB, Libraries, in_turns, on_processors, size_text, table

ROUNDS = 3
# The types differ by less than one of them does from round to round.
TYPE_ROUNDS = 15


def _ratios(name: str, ratios: Iterable[float], least: float) -> list[str]:
    return [name, *(f"{x:.2f}" if x >= least else f"**{x:.2f}**, missed" for x in ratios)]


def _oversubscribed(libraries: Libraries) -> str:
    rows = []
    for ranks in (4, 8):
        flags = f"-n {ranks} --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        runs = {
            "Open MPI": libraries.openmpi("allreduce", SIZES, flags),
            "Plait": libraries.plait("allreduce", SIZES, f"--ranks={ranks}"),
        }
        with on_processors(sorted(os.sched_getaffinity(0))[:2]):
            peer, own = (times := in_turns(runs, ROUNDS)).values()
        for name, figures in times.items():
            rows.append([f"{name}, {ranks} ranks", *(f"{figures[size]:.1f}" for size in SIZES)])
        rows.append(_ratios("speed-up; target 1", (peer[size] / own[size] for size in SIZES), 1))
    return table(["allreduce on two cores, µs", *map(size_text, SIZES)], rows)


def _sixteen_bits(libraries: Libraries) -> str:
    sizes = SIZES[2:]
    types = ("float32", "bfloat16", "float16")
    times = in_turns(
        {each: libraries.plait("allreduce", sizes, f"--type={each}") for each in types}, TYPE_ROUNDS
    )
    rows = [
        _ratios(each, (times["float32"][size] / times[each][size] for size in sizes), 0.7)
        for each in types[1:]
    ]
    return table(["Bytes a second, over float32's; target 0.7", *map(size_text, sizes)], rows)


def _large(libraries: Libraries) -> str:
    sizes = (64 * MIB, 640 * MIB)
    times = in_turns({"": libraries.plait("allreduce", sizes)}, ROUNDS)[""]
    growth = in_turns({str(size): libraries.cost("staging", 2, size) for size in sizes}, ROUNDS)
    rows = [
        ["Nanoseconds a byte", *(f"{times[size] * 1000 / size:.3f}" for size in sizes)],
        ["Added to a rank's peak memory, KiB", *(f"{growth[str(n)][n]:.0f}" for n in sizes)],
    ]
    return table(["Large allreduces", *map(size_text, sizes)], rows)


def _subgroups(libraries: Libraries) -> str:
    times = in_turns({f"{n} ranks": libraries.cost("subgroup", n) for n in (2, 4, 8)}, ROUNDS)
    row = ["Milliseconds; target under 5", *(f"{each[0]:.2f}" for each in times.values())]
    return table(["Creating a subgroup", *times], [row])


def report(libraries: Libraries) -> str:
    return "".join(part(libraries) for part in (_oversubscribed, _sixteen_bits, _large, _subgroups))
