"""Runs the chosen comparisons, and puts each result in its place in the manual."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from racing import collectives, hosts, late, machine, scaling, threads
from racing.field import Field
from racing.libraries import Libraries
from racing.peers import PEERS
from racing.quiet import quietly

PAGE = Path("docs/performance.md")
# Each part's rounds. The first five run what --build makes, and the rest are scripts.
ROUNDS = {
    "collectives": 11,
    "late": 4,
    "scaling": scaling.ROUNDS,
    "threads": 5,
    "hosts": 3,
    "engines": 3,
    "pytorch": 15,
    "deepspeed": 21,
    "models": 4,
    "python": 5,
    "rpc": 3,
}
SCRIPTS = {
    "engines": ["compare_engines"],
    "python": ["compare_python"],
    **{part: ["compare_pytorch", part] for part in ("pytorch", "deepspeed", "models", "rpc")},
}


class Race:
    def __init__(self, libraries: Libraries, arguments: argparse.Namespace) -> None:
        self._libraries = libraries
        self._field = Field(libraries)
        self._arguments = arguments

    def _publish(self, name: str, text: str) -> None:
        print(text, flush=True)
        if self._arguments.print:
            return
        place = re.compile(f"(<!-- race: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        page, found = place.subn(
            lambda match: f"{match[1]}{text.strip()}\n{match[2]}", PAGE.read_text()
        )
        if found != 1:
            sys.exit(f"race: {PAGE} has no place for {name}")
        PAGE.write_text(page)

    def _collectives(self, method: str, rounds: int) -> None:
        sizes = self._arguments.sizes
        results = collectives.measure(self._field, sizes, rounds)
        self._publish("targets", f"{method} {collectives.targets(results)}")
        text = collectives.tables(results) + collectives.on_fewer_ranks(self._field, sizes, rounds)
        self._publish("cells", text + self._field.notes())
        if not self._arguments.print:
            # Imported here, since a machine that only prints may lack matplotlib.
            from racing.plots import plot

            plot(results.by_operation, PAGE.parent)

    def run(self, part: str) -> None:
        rounds, sizes = self._arguments.rounds or ROUNDS[part], self._arguments.sizes
        method = f"{machine.description()} From {rounds} round{'s' * (rounds > 1)}."
        if part == "collectives":
            return self._collectives(method, rounds)
        if part == "late":
            text = late.report(self._field, sizes, rounds)
        elif part == "scaling":
            self._publish("round trips", scaling.round_trips(self._libraries))
            method, text = machine.description(), scaling.report(self._libraries)
        elif part == "threads":
            text = threads.report(self._libraries, rounds)
        elif part == "hosts":
            text = hosts.report(self._libraries, self._arguments.networks, sizes, rounds)
        else:
            script, *words = SCRIPTS[part]
            command = [f"tools/benchmarks/{script}", *words, str(rounds)]
            text, stolen = quietly(lambda: subprocess.check_output(command, text=True), tries=1)
            method += f" The host took {stolen:.0%} of the time."
        self._publish(part, f"{method}\n\n{text}")


def sizes(text: str) -> list[int]:
    return sorted({int(each) for each in text.split(",")})


def networks(text: str) -> list[hosts.Network]:
    return [hosts.Network.parse(each) for each in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/race")
    add = parser.add_argument
    add("--rounds", type=int, help="by default, each part has its own number")
    add("--build", type=Path, metavar="DIR", help="only build the programs there")
    add("--built", type=Path, metavar="DIR", help="run the programs that are there")
    add("--peers", default=",".join(PEERS), help="the MPIs to build for")
    add("--print", action="store_true", help=f"leave {PAGE} as it is")
    add("--sizes", type=sizes, default=collectives.SIZES, help="for collectives, late and hosts")
    add("--networks", type=networks, default=hosts.NETWORKS, help="each is HOSTSxRANKS[+DELAY_US]")
    add("parts", nargs="*", metavar="|".join(ROUNDS))
    arguments = parser.parse_args()
    arguments.peers = [each.strip() for each in arguments.peers.split(",")]
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not set(arguments.parts) <= set(ROUNDS):
        parser.error(f"the parts are {', '.join(ROUNDS)}")
    if not set(arguments.peers) <= set(PEERS):
        parser.error(f"--peers takes some of {','.join(PEERS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # In this order, since `late` uses the wider tuning of `collectives` if there is one.
    parts = [part for part in ROUNDS if part in (arguments.parts or ROUNDS)]
    with tempfile.TemporaryDirectory() as scratch:
        libraries = Libraries((arguments.build or arguments.built or Path(scratch)).absolute())
        if arguments.build or (not arguments.built and set(parts) - set(SCRIPTS)):
            libraries.build(arguments.peers)
        race = Race(libraries, arguments)
        for part in parts if not arguments.build else ():
            start = time.monotonic()
            race.run(part)
            print(f"race: {part} took {time.monotonic() - start:.0f} s", file=sys.stderr)


try:
    main()
except subprocess.CalledProcessError as error:
    sys.exit(f"race: {error}")
