"""Markdown for the results."""

import statistics
from collections.abc import Sequence

KIB, MIB = 1 << 10, 1 << 20


def size_text(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def time_text(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def ratio_text(ratio: float, least: float = 1) -> str:
    """In bold if it falls short."""
    return f"{ratio:.2f}" if ratio >= least else f"**{ratio:.2f}**"


def verdict(target: str, met: bool) -> str:
    return target if met else f"{target}: **missed**"


def target_row(title: str, speed_ups: dict[int, float], target: str, met: bool) -> list[str]:
    lost = ", ".join(f"{size_text(size)}: {x:.2f}" for size, x in speed_ups.items() if x < 1)
    mean = statistics.geometric_mean(speed_ups.values())
    return [title, f"{mean:.2f}", verdict(target, met), lost]


def target_table(subject: str, rows: Sequence[Sequence[str]]) -> str:
    return table([subject, "Speed-up", "Target", "Cells that Plait loses"], rows)


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(heading) - 1)
    return "".join("| " + " | ".join(row) + " |\n" for row in [heading, rule, *rows]) + "\n"
