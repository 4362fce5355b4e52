#!/usr/bin/env python3
"""Measures the conformance suite's power: the share of random faults that each level catches.

For each level, the suite runs once with no fault, while the wrapper records in which tests each
mutant's trigger fires. Then each mutant is injected into those tests until one fails.

Exits with 0 if every level meets its target, 1 if one does not, and 2 if it cannot measure.
"""

import argparse
import json
import os
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import TypedDict

sys.dont_write_bytecode = True

from runs import CannotMeasure, Firings, Mutant, Suite, draw, require_witness  # noqa: E402

# In percent. Each level includes the ones before it.
TARGETS = {"quick": 90, "full": 99}
START_UP_SECONDS = 0.1
BLOCK = re.compile("(<!-- power -->\n).*?(<!-- end -->)", re.DOTALL)


class Level(TypedDict):
    firings: Firings
    # By mutant's name: the test that caught it, or None if it survived.
    verdicts: dict[str, str | None]


class State(TypedDict):
    settings: list[object]
    levels: dict[str, Level]
    mixed: bool  # Some verdicts may be from an earlier suite.


class Ranking:
    """Orders tests by their chance of a catch for each second, as earlier mutants suggest."""

    def __init__(self, firings: Firings) -> None:
        reached = Counter(test for tests in firings.values() for test in tests)
        self.breadth = {test: count / len(firings) for test, count in reached.items()}
        self.firings = firings
        self.tries: Counter[tuple[str, str]] = Counter()
        self.catches: Counter[tuple[str, str]] = Counter()

    def tests(self, mutant: Mutant) -> list[str]:
        def promise(test: str) -> float:
            def evidence(counts: Counter[tuple[str, str]]) -> int:
                return 3 * counts[mutant.effect, test] + counts[mutant.family, test]

            firing = self.firings[mutant.name][test]
            chance = (evidence(self.catches) + self.breadth[test]) / (evidence(self.tries) + 1)
            return chance * min(firing["marks"], 4) / (firing["seconds"] + START_UP_SECONDS)

        return sorted(self.firings[mutant.name], key=promise, reverse=True)

    def learn(self, mutant: Mutant, test: str, caught: bool) -> None:
        for kind in (mutant.effect, mutant.family):
            self.tries[kind, test] += 1
            self.catches[kind, test] += caught


def first_to_catch(suite: Suite, ranking: Ranking, mutant: Mutant) -> str | None:
    for test in ranking.tests(mutant):
        caught = suite.catches(mutant, test)
        ranking.learn(mutant, test, caught)
        if caught:
            return test
    return None


def measure(suite: Suite, mutants: list[Mutant], state: State, path: Path) -> list[Mutant]:
    """Returns the survivors of one level."""
    level = state["levels"].setdefault(suite.level, {"firings": {}, "verdicts": {}})
    waiting = [each for each in mutants if each.name not in level["verdicts"]]
    if any(each.name not in level["firings"] for each in waiting):
        print(f"{suite.level}: observing {len(waiting)} triggers, with no fault", flush=True)
        level["firings"] = suite.observe(waiting)
        save(state, path)
    ranking = Ranking(level["firings"])
    for done, mutant in enumerate(waiting, 1):
        start = time.monotonic()
        test = level["verdicts"][mutant.name] = first_to_catch(suite, ranking, mutant)
        if test is None:
            require_witness(mutant)
        save(state, path)
        print(
            f"{suite.level} {done}/{len(waiting)}: {mutant.name} {mutant.effect}",
            f"was caught by {test}" if test else "survived",
            f"({time.monotonic() - start:.1f} s)",
            flush=True,
        )
    return [each for each in mutants if level["verdicts"][each.name] is None]


def save(state: State, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(state))
    partial.replace(path)


def load(arguments: argparse.Namespace, path: Path) -> State:
    settings = [arguments.seed, arguments.mutants, arguments.flags]
    if not arguments.resume and not arguments.survivors:
        return {"settings": settings, "levels": {}, "mixed": False}
    state: State = json.loads(path.read_text())
    if state["settings"] != settings:
        raise CannotMeasure(f"{path} has another seed, count or flags: {state['settings']}")
    if arguments.survivors:
        state["mixed"] = True
        for level in state["levels"].values():
            level["firings"] = {}
            level["verdicts"] = {name: test for name, test in level["verdicts"].items() if test}
    return state


def figures(seed: int, total: int, survivors: dict[str, list[Mutant]]) -> str:
    lines = [
        f"Of {total} mutants from seed {seed}. Each is shm with one fault, under a trigger of one"
        " to four random conditions.",
        "A mutant is caught only if a test fails with its fault on. For each survivor, a program"
        " was run that shows the fault.",
        "",
        "| Level | Caught | Share | Target |",
        "|---|---|---|---|",
    ]
    for level, left in survivors.items():
        caught = total - len(left)
        lines.append(f"| `{level}` | {caught} | {caught / total:.1%} | {TARGETS[level]}% |")
    last, left = list(survivors.items())[-1]
    if left:
        lines += ["", f"The `{last}` level misses these:", ""]
        lines += [f"- {each.words[0].upper()}{each.words[1:]}." for each in left]
    return "\n".join(lines) + "\n"


def publish(page: Path, text: str) -> None:
    page.write_text(BLOCK.sub(lambda match: match[1] + text + match[2], page.read_text()))


def parse_arguments() -> argparse.Namespace:
    def from_caller(path: str) -> Path:
        return Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."), path).absolute()

    parser = argparse.ArgumentParser(
        "power", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--mutants", type=int, default=200, help="how many to draw (200)")
    add("--seed", type=int, default=1, help="of the mutants, not of the suite (1)")
    add("--levels", choices=["quick", "full", "quick,full"], default="quick,full", metavar="LIST")
    add("--publish", type=from_caller, metavar="PAGE", help="rewrite its <!-- power --> block")
    add("--state", type=from_caller, metavar="FILE", help="keep the verdicts so far there")
    add("--suite", type=from_caller, help="measure another PREFIX/libexec/plait/conformance")
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on where the run of --state stopped")
    again("--survivors", action="store_true", help="try only the survivors of --state again")
    add("flags", nargs="*", help="after --, further flags of `plait conform`")
    arguments = parser.parse_args()
    if arguments.mutants < 1 or arguments.seed < 0:
        parser.error("--mutants must be positive, and --seed not negative")
    if (arguments.resume or arguments.survivors) and not arguments.state:
        parser.error("--resume and --survivors need --state")
    return arguments


def main(arguments: argparse.Namespace, scratch: Path) -> int:
    path = arguments.state or scratch / "state.json"
    state = load(arguments, path)
    if arguments.publish and state["mixed"]:
        raise CannotMeasure("--publish needs a measure of one suite, and --survivors mixes two")
    if arguments.publish and len(BLOCK.findall(arguments.publish.read_text())) != 1:
        raise CannotMeasure(f"{arguments.publish} needs one <!-- power --> and its <!-- end -->")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    program = (
        arguments.suite or Path("testing/harness/sdk.tree/libexec/plait/conformance").absolute()
    )
    left = draw(arguments.seed, arguments.mutants)
    survivors: dict[str, list[Mutant]] = {}
    for level in arguments.levels.split(","):
        suite = Suite(program, level, arguments.flags, scratch)
        left = survivors[level] = measure(suite, left, state, path)

    for level, left in survivors.items():
        print(f"\n{len(left)} survive the {level} level. MUTANT=NAME injects one into the wrapper.")
        for each in left:
            tests = len(state["levels"][level]["firings"].get(each.name, ()))
            print(f"  {each.name}  {each.words} (fires in {tests} tests)")
    text = figures(arguments.seed, arguments.mutants, survivors)
    if arguments.flags:
        text += f"\nThe suite ran with `{' '.join(arguments.flags)}`.\n"
    print(f"\n{text}", end="")
    if arguments.publish:
        publish(arguments.publish, text)
    short = [
        level
        for level, left in survivors.items()
        if 100 * (arguments.mutants - len(left)) < TARGETS[level] * arguments.mutants
    ]
    for level in short:
        print(f"power: the {level} level catches under {TARGETS[level]}%", file=sys.stderr)
    return 1 if short else 0


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="plait-power-") as directory:
            sys.exit(main(parse_arguments(), Path(directory)))
    except (CannotMeasure, OSError, json.JSONDecodeError) as error:
        print(f"power: {error}", file=sys.stderr)
        sys.exit(2)
