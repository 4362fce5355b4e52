"""Runs the conformance suite on the wrapper, and the mutants' own program."""

import json
import os
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

WRAPPER = Path("testing/mutants/libplait_mutant.so").absolute()
MUTANTS = Path("testing/mutants/mutants").absolute()

# Seconds without progress after which the suite gives up on a test. Other faults hang only by
# accident, so they seldom pay for the longer wait.
TIMEOUT_FOR_HANGS = 2
TIMEOUT_FOR_OTHERS = 15


class CannotMeasure(Exception):
    pass


@dataclass(frozen=True)
class Mutant:
    name: str
    family: str
    effect: str
    words: str


class Firing(TypedDict):
    """Of one mutant's trigger in one test."""

    seconds: float  # That the test takes, up to the first group size at which it fires.
    marks: int  # Grows with the ranks and calls in which it fires.


# By mutant's name, then by test.
Firings = dict[str, dict[str, Firing]]


def draw(seed: int, count: int) -> list[Mutant]:
    listing = subprocess.check_output([MUTANTS, "list", str(seed), str(count)], text=True)
    return [Mutant(*line.split(" ", 3)) for line in listing.splitlines()]


def require_witness(mutant: Mutant) -> None:
    if subprocess.run([MUTANTS, "witness", WRAPPER, mutant.name]).returncode != 0:
        raise CannotMeasure(f"no witness shows {mutant.name} ({mutant.words}); mend its draw")


@dataclass(frozen=True)
class Suite:
    program: Path
    level: str
    flags: list[str]
    scratch: Path

    @property
    def log(self) -> Path:
        return self.scratch / "fired.log"

    def run(self, flags: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
        """Its exit code is 0 or 1."""
        self.log.write_text("")
        command = [str(self.program), str(WRAPPER), f"--level={self.level}"]
        result = subprocess.run(
            command + self.flags + flags,
            env=os.environ | {"MUTANT": "", "MUTANTS": "", "MUTANT_LOG": str(self.log)} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode not in (0, 1):
            raise CannotMeasure(f"the suite exited with {result.returncode}:\n{result.stdout}")
        return result

    def observe(self, mutants: list[Mutant]) -> Firings:
        """Runs the whole level with no fault, which must pass."""
        report = self.scratch / "report.json"
        result = self.run([f"--report={report}"], MUTANTS=",".join(each.name for each in mutants))
        if result.returncode != 0:
            raise CannotMeasure(f"the wrapper fails with no fault:\n{result.stdout}")
        entries: dict[str, list[tuple[int, float]]] = {}
        for entry in json.loads(report.read_text())["tests"]:
            entries.setdefault(entry["test"], []).append((entry["ranks"], entry["seconds"]))

        marks: Counter[tuple[int, str]] = Counter()
        fewest_ranks: dict[tuple[int, str], int] = {}
        for line in self.log.read_text().splitlines():
            test, ranks, *positions = line.split()
            if test not in entries:
                raise CannotMeasure("the suite does not name its tests in PLAIT_CONFORM_TEST")
            for key in ((int(position), test) for position in positions):
                marks[key] += 1
                fewest_ranks[key] = min(fewest_ranks.get(key, int(ranks)), int(ranks))

        firings: Firings = {each.name: {} for each in mutants}
        for (position, test), count in marks.items():
            last = max(fewest_ranks[position, test], min(entries[test])[0])
            seconds = sum(seconds for size, seconds in entries[test] if size <= last)
            firings[mutants[position].name][test] = {"seconds": seconds, "marks": count}
        return firings

    def catches(self, mutant: Mutant, test: str) -> bool:
        """Whether the test fails with the fault on, and because of it."""
        flags = [f"--filter={test}", "--fail-fast", "--shrink=false"]
        timeout = TIMEOUT_FOR_HANGS if mutant.effect == "hang" else TIMEOUT_FOR_OTHERS
        hurried = [*flags, f"--timeout={timeout}"]
        start = time.monotonic()
        if not self.fails_after_firing(mutant, hurried):
            return False
        # A slow machine could have run into that timeout too. Then only the suite's own counts.
        if time.monotonic() - start < timeout or self.run(hurried).returncode == 0:
            return True
        return self.fails_after_firing(mutant, flags)

    def fails_after_firing(self, mutant: Mutant, flags: list[str]) -> bool:
        failed = self.run(flags, MUTANT=mutant.name).returncode == 1
        return failed and self.log.stat().st_size > 0
