"""Runs the chosen comparisons, and puts each result in its place in the manual."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from racing import collectives, cores, scaling
from racing.libraries import Libraries
from racing.peers import PEERS
from racing.quiet import quietly

PAGE = Path("docs/performance.md")
PARTS = ("collectives", "cores", "pytorch", "rpc", "python", "engines")


def publish(name: str, text: str) -> None:
    print(text, flush=True)
    place = re.compile(f"(<!-- race: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, found = place.subn(
        lambda match: f"{match[1]}{text.strip()}\n{match[2]}", PAGE.read_text()
    )
    if found != 1:
        sys.exit(f"race: {PAGE} has no place for {name}")
    PAGE.write_text(page)


def machine() -> str:
    listing = subprocess.check_output(["lscpu"], text=True, env={"LC_ALL": "C", "PATH": "/usr/bin"})
    facts = dict(re.findall(r"^\s*(.+?):\s+(.*)$", listing, re.MULTILINE))
    kind = "virtual machine" if "Hypervisor vendor" in facts else "machine"
    return f"On a {kind} with {facts['CPU(s)']} processors of an {facts['Model name']}."


def compare(part: str, rounds: int) -> str:
    script = ["compare_pytorch", part] if part in ("pytorch", "rpc") else [f"compare_{part}"]
    command = [f"tools/benchmarks/{script[0]}", *script[1:], str(rounds)]
    text, stolen = quietly(lambda: subprocess.check_output(command, text=True), tries=1)
    return f"{machine()} From {rounds} rounds, of whose time the host took {stolen:.0%}.\n\n{text}"


def race(libraries: Libraries, part: str, rounds: int) -> None:
    method = f"{machine()} From {rounds} rounds.\n\n"
    if part == "cores":
        publish("cores", method + cores.report(libraries, rounds))
    elif part == "collectives":
        results = collectives.measure(libraries, rounds)
        publish("targets", method + collectives.targets(results))
        publish("cells", collectives.tables(results))
        # Imported here, since a machine that only runs `cores` may lack matplotlib.
        from racing.plots import plot

        plot(results, PAGE.parent)
        publish("scaling", scaling.report(libraries))
    else:
        publish(part, compare(part, rounds))


def sizes_of(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser("tools/race")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--build", type=Path, metavar="DIR", help="only build the programs there")
    parser.add_argument("--built", type=Path, metavar="DIR", help="run the programs that are there")
    parser.add_argument("--peers", default=",".join(PEERS), help="the MPIs that --build takes")
    parser.add_argument("--print", action="store_true", help="only print the results of `cores`")
    parser.add_argument("--sizes", type=sizes_of, default=collectives.SIZES, help="for --print")
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="|".join(PARTS))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    has_cores = len(os.sched_getaffinity(0)) >= cores.FEWEST_PROCESSORS
    parts = arguments.parts or [part for part in PARTS if part != "cores" or has_cores]
    if arguments.print and parts != ["cores"]:
        parser.error("--print goes with `cores` alone")
    if "cores" in parts and not (has_cores or arguments.build or arguments.print):
        parser.error(f"cores takes a machine with {cores.FEWEST_PROCESSORS} processors or more")
    peers = [each.strip() for each in arguments.peers.split(",")]
    if not set(peers) <= set(PEERS):
        parser.error(f"--peers takes some of {','.join(PEERS)}")
    with tempfile.TemporaryDirectory() as scratch:
        libraries = Libraries((arguments.build or arguments.built or Path(scratch)).absolute())
        if not arguments.built and {"collectives", "cores"} & set(parts):
            libraries.build(peers)
        if arguments.print:
            results = cores.report(libraries, arguments.rounds, arguments.sizes)
            return print(f"{machine()} From {arguments.rounds} rounds.\n\n{results}")
        for part in parts if not arguments.build else ():
            race(libraries, part, arguments.rounds)


try:
    main()
except subprocess.CalledProcessError as error:
    sys.exit(f"race: {error}")
