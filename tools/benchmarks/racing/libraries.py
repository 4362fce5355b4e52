"""Builds the one benchmark for each library, and runs it with that library's best settings."""

import contextlib
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from racing import peers
from racing.quiet import quietly

DRIVERS = Path("tools/benchmarks/drivers")
TRIES = 8
KIB, MIB = 1 << 10, 1 << 20
Command = list[str | Path]
Figures = dict[int, float]  # By bytes.
Run = Callable[[], Figures]


def size_text(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(heading) - 1)
    return "".join("| " + " | ".join(row) + " |\n" for row in [heading, rule, *rows]) + "\n"


def _figures(command: Command, name: str) -> Figures:
    output = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL)
    rows = [line.removeprefix("[0] ").split(",") for line in output.splitlines()]
    return {int(row[1]): float(row[2]) for row in rows if row[0] == name}


def in_turns(runs: Mapping[str, Run], rounds: int) -> dict[str, Figures]:
    """Each one's geometric means. A median would jump between a virtual machine's two speeds."""
    seen: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            for size, figure in quietly(run, TRIES)[0].items():
                seen[name][size].append(figure)
    return {
        name: {size: statistics.geometric_mean(figures) for size, figures in by_size.items()}
        for name, by_size in seen.items()
    }


@contextlib.contextmanager
def on_processors(processors: Sequence[int]) -> Iterator[None]:
    """Keeps whatever is started meanwhile on those."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, processors)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class Libraries:
    def __init__(self, work: Path) -> None:
        self._work = work

    def has(self, peer: str) -> bool:
        return (self._work / peer).exists()

    def build(self, chosen: Sequence[str]) -> None:
        install: Command = ["tools/bazel", "run", "--noshow_progress", "//tools:install", "--"]
        subprocess.run([*install, self._work], check=True, stdout=sys.stderr)
        loop = "tools/plait/bench/benchmark.cc"
        for name in chosen:
            prefix = peers.install(peers.PEERS[name])
            peers.copy(peers.PEERS[name], prefix, self._work / name)
            self._compile(f"{name}/bin/driver", prefix, "mpi", loop, DRIVERS / "mpi_main.cc")
        self._compile("bin/costs", self._work, "plait", DRIVERS / "costs_main.cc")

    def _compile(self, program: str, prefix: Path, library: str, *sources: str | Path) -> None:
        command: Command = ["g++", "-std=c++20", "-O2", "-I.", "-Icore/include", *sources]
        command += ["-DMPICH_SKIP_MPICXX", f"-isystem{prefix}/include"]
        command += [prefix / f"lib/lib{library}.so", "-Wl,-rpath,$ORIGIN/../lib"]
        subprocess.run(
            [*command, "-Wl,--allow-shlib-undefined", "-o", self._work / program], check=True
        )

    def plait(self, operation: str, sizes: Sequence[int], *flags: str) -> Run:
        command: Command = [self._work / "bin/plait", "bench", "shm", "--csv", f"--ops={operation}"]
        command += ["--sizes=" + ",".join(map(str, sizes)), *flags]
        return lambda: _figures(command, operation)

    def cost(self, name: str, ranks: int, *sizes: int) -> Run:
        command: Command = [self._work / "bin/plait", "run", "-n", str(ranks), "--"]
        return lambda: _figures([*command, self._work / "bin/costs", *map(str, sizes)], name)

    def _mpi(self, prefix: Path, launch: Command, operation: str, sizes: Sequence[int]) -> Run:
        command = ["env", "UCX_TLS=self,sm", *launch, prefix / "bin/driver", operation]
        return lambda: _figures([*command, *map(str, sizes)], operation)

    def openmpi(self, operation: str, sizes: Sequence[int], flags: str, ucc: bool = False) -> Run:
        settings = {"pml": "ob1", "btl": "self,sm"}
        if ucc:
            settings |= {"coll_ucc_enable": "1", "coll_ucc_priority": "100"}
        prefix = self._work / "openmpi"
        launch: Command = [f"{part}_PREFIX={prefix}" for part in ("OPAL", "PMIX", "PRTE")]
        launch += [prefix / "bin/mpirun", "--allow-run-as-root", *flags.split()]
        for name, value in settings.items():
            launch += ["--mca", name, value]
        return self._mpi(prefix, launch, operation, sizes)

    def mpich(self, operation: str, sizes: Sequence[int], flags: str) -> Run:
        prefix = self._work / "mpich"
        return self._mpi(prefix, [prefix / "bin/mpiexec", *flags.split()], operation, sizes)

    def intel(self, operation: str, sizes: Sequence[int], flags: str) -> Run:
        prefix = self._work / "intel"
        launch: Command = [f"I_MPI_ROOT={prefix}", "I_MPI_FABRICS=shm"]
        launch += [prefix / "bin/mpiexec.hydra", "-hosts", "127.0.0.1"]
        launch += ["-bootstrap", "fork"]
        return self._mpi(prefix, [*launch, *flags.split()], operation, sizes)
