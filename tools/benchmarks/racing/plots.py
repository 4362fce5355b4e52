"""Draws the two-rank results."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from racing.field import BARE, BARE_SHARED, PLAIN, SHARED, best_peer
from racing.tables import size_text
from racing.turns import Times


def _draw(axes: Axes, operation: str, times: Times) -> None:
    lines = {
        "Plait": (times[PLAIN], "#0072b2", "o-"),
        "Plait, on plait_alloc buffers": (times.get(SHARED), "#56b4e9", "o-"),
        "The best MPI at each size": (best_peer(times, PLAIN), "#d55e00", "o-"),
        "A bare loop": (times.get(BARE), "#555555", ":"),
        "A bare loop, on shared buffers": (times.get(BARE_SHARED), "#999999", "--"),
    }
    for label, (figures, color, style) in lines.items():
        if figures:
            rates = [size / time / 1000 for size, time in figures.items()]
            axes.plot(list(figures), rates, style, color=color, label=label)
    axes.set(title=operation, ylabel="GB/s, higher is better", xscale="log", ylim=0)
    axes.minorticks_off()
    sizes = list(times[PLAIN])
    axes.set_xticks(sizes, (size_text(n).replace(" ", "\n") for n in sizes), fontsize="small")
    axes.grid(color="#e5e5e5")


def plot(results: dict[str, Times], directory: Path) -> None:
    # So that the files change only where the figures do.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plait"})
    sized = [operation for operation in results if operation != "barrier"]
    for name, operations, rows, inches in (
        ("allreduce", sized[:1], 1, (7.0, 3.6)),
        ("collectives", sized, 2, (13.0, 7.0)),
    ):
        figure = Figure(figsize=inches, layout="constrained")
        for number, operation in enumerate(operations, 1):
            axes = figure.add_subplot(rows, len(operations) // rows, number)
            _draw(axes, operation, results[operation])
        figure.axes[0].legend(fontsize="small")
        figure.savefig(directory / f"{name}.svg", metadata={"Date": None, "Creator": None})
