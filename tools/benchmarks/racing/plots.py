"""Draws the two-rank results."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from racing.collectives import PLAIN, SHARED, SIZES, Results, Times
from racing.libraries import size_text

COLORS = {
    PLAIN: "#0072b2",
    SHARED: "#56b4e9",
    "Open MPI": "#d55e00",
    "MPICH": "#e69f00",
    "UCC": "#999999",
}


def _draw(axes: Axes, operation: str, times: Times) -> None:
    for name, figures in times.items():
        rates = [size / time / 1000 for size, time in figures.items()]
        label = "Plait, on plait_alloc buffers" if name == SHARED else name
        axes.plot(list(figures), rates, "o-", color=COLORS[name], label=label)
    axes.set(title=operation, ylabel="GB/s, higher is better", xscale="log", ylim=0)
    axes.minorticks_off()
    axes.set_xticks(SIZES, (size_text(n).replace(" ", "\n") for n in SIZES), fontsize="small")
    axes.grid(color="#e5e5e5")


def plot(results: Results, directory: Path) -> None:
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
