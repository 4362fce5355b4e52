"""Names this machine, and chooses among its processors."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

# A virtual machine's model name often leaves out the generation. By family, then range of models.
DESIGNS = {
    "AuthenticAMD": (
        (23, range(0x00, 0x30), "Zen 1"),
        (23, range(0x30, 0x100), "Zen 2"),
        (25, (*range(0x00, 0x10), *range(0x20, 0x60)), "Zen 3"),
        (25, (*range(0x10, 0x20), *range(0x60, 0xB0)), "Zen 4"),
        (26, (*range(0x00, 0x50), *range(0x60, 0x80)), "Zen 5"),
    ),
    "GenuineIntel": (
        (6, (85,), "Skylake or Cascade Lake"),
        (6, (106, 108), "Ice Lake"),
        (6, (143,), "Sapphire Rapids"),
        (6, (207,), "Emerald Rapids"),
        (6, (173, 174), "Granite Rapids"),
    ),
}


def description() -> str:
    listing = subprocess.check_output(["lscpu"], text=True, env={"LC_ALL": "C", "PATH": "/usr/bin"})
    facts = dict(re.findall(r"^\s*(.+?):\s+(.*)$", listing, re.MULTILINE))
    name = facts.get("Model name", "unnamed processor")
    if facts.get("Vendor ID") in DESIGNS:
        family, model = int(facts["CPU family"]), int(facts["Model"])
        known = DESIGNS[facts["Vendor ID"]]
        design = "".join(
            f"{each}: " for of, models, each in known if of == family and model in models
        )
        name += f" ({design}family {family}, model {model})"
    kind = "virtual machine" if "Hypervisor vendor" in facts else "machine"
    return f"On a {kind} with {count()} processors of an {name}."


def count() -> int:
    return len(os.sched_getaffinity(0))


def _topology(processor: int, fact: str) -> int:
    return int(Path(f"/sys/devices/system/cpu/cpu{processor}/topology/{fact}").read_text())


def processors(ranks: int) -> list[int]:
    """Two threads of one core are taken only once every core has a rank."""
    seen: list[tuple[int, int]] = []
    thread_numbers = {}
    for processor in sorted(os.sched_getaffinity(0)):
        core = _topology(processor, "physical_package_id"), _topology(processor, "core_id")
        thread_numbers[processor] = seen.count(core)
        seen.append(core)
    return sorted(sorted(thread_numbers, key=thread_numbers.__getitem__)[:ranks])


@contextlib.contextmanager
def on_processors(chosen: Sequence[int]) -> Iterator[None]:
    """Keeps whatever is started meanwhile on those."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, chosen)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
