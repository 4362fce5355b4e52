"""Has the libraries take turns, and compares turns in which the cores were equally far apart."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from racing.quiet import quietly

TRIES = 8
# Distances that differ by less than this are one placement of the cores.
LEAST_SPREAD = 1.6


class Sample(NamedTuple):
    figure: float
    distance: float = 0  # In nanoseconds, or 0 if it was not measured.


Cell = tuple[str, int]  # An operation and its bytes.
Run = Callable[[], dict[Cell, Sample]]
Figures = dict[int, float]  # By bytes.
Times = dict[str, Figures]  # By library.


class Turns:
    def __init__(self) -> None:
        self._samples: dict[Cell, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))

    def take(self, runs: Mapping[str, Run], rounds: int) -> "Turns":
        for _ in range(rounds):
            for name, run in runs.items():
                for cell, sample in quietly(run, TRIES)[0].items():
                    self._samples[cell][name].append(sample)
        return self

    def _distances(self) -> list[float]:
        by_library = (each for cell in self._samples.values() for each in cell.values())
        return sorted(sample.distance for samples in by_library for sample in samples)

    def _boundary(self) -> float:
        """The distance between near and far, or infinity if the cores stayed where they were."""
        distances = self._distances()
        margin = len(distances) // 50
        near, far = distances[margin], distances[-1 - margin]
        return math.sqrt(near * far) if far > LEAST_SPREAD * near else math.inf

    def cells(self) -> dict[Cell, dict[str, float]]:
        boundary = self._boundary()
        return {cell: _weigh(samples, boundary) for cell, samples in self._samples.items()}

    def standings(self) -> dict[Cell, list[str]]:
        """Best first, by how close a turn came to the fastest turn at the same distance."""
        boundary, standings = self._boundary(), {}
        for cell, samples in self._samples.items():
            turns = [
                (x.figure, x.distance >= boundary, name) for name in samples for x in samples[name]
            ]
            least = {far: figure for figure, far, _ in sorted(turns, reverse=True)}
            order = sorted((figure / least[far], name) for figure, far, name in turns)
            standings[cell] = list(dict.fromkeys(name for _, name in order))
        return standings

    def times(self, operation: str = "allreduce") -> Times:
        times: Times = defaultdict(dict)
        for (each, size), figures in self.cells().items():
            for name, figure in figures.items() if each == operation else ():
                times[name][size] = figure
        return dict(times)

    def placement(self) -> str:
        """A sentence on where the cores were."""
        distances, boundary = self._distances(), self._boundary()
        near = [each for each in distances if each < boundary]
        far = distances[len(near) :]
        text = f"A cache line took {statistics.median(near):.0f} ns between the cores"
        if not far:
            return f"{text}."
        share = len(near) / len(distances)
        text += f" in {share:.0%} of the turns, and {statistics.median(far):.0f} ns in the rest."
        counts = [len(_shared_placements(each, boundary)) for each in self._samples.values()]
        text += f" Every library met both distances in {counts.count(2)} of {len(counts)} cells"
        text += (
            f", and **no distance was common to all in {counts.count(0)}**." if 0 in counts else "."
        )
        return text


def _shared_placements(samples: Mapping[str, list[Sample]], boundary: float) -> set[bool]:
    seen = ({each.distance >= boundary for each in turns} for turns in samples.values())
    return {False, True}.intersection(*seen)


def _mean(samples: Iterable[Sample]) -> float:
    return statistics.geometric_mean(each.figure for each in samples)


def _weigh(samples: Mapping[str, list[Sample]], boundary: float) -> dict[str, float]:
    """Geometric means, in which near and far turns have the same weights for every library."""
    placements = _shared_placements(samples, boundary)
    if not placements:
        return {name: _mean(turns) for name, turns in samples.items()}
    seen = [each.distance >= boundary for turns in samples.values() for each in turns]
    total = sum(seen.count(far) for far in placements)
    return {
        name: math.prod(
            _mean(each for each in turns if (each.distance >= boundary) == far)
            ** (seen.count(far) / total)
            for far in placements
        )
        for name, turns in samples.items()
    }


def fastest(times: Mapping[str, Figures]) -> Figures:
    """The least figure at each size."""
    sizes = dict.fromkeys(size for figures in times.values() for size in figures)
    return {size: min(each[size] for each in times.values() if size in each) for size in sizes}


def ratios(over: Figures, under: Figures) -> Figures:
    return {size: over[size] / figure for size, figure in under.items()}
