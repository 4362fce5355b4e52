"""Builds the one benchmark for each library, and launches it."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from racing import machine, peers
from racing.turns import Cell, Run, Sample

DRIVERS = Path("tools/benchmarks/drivers")
LOOP = [Path(f"tools/plait/bench/{each}.cc") for each in ("benchmark", "distance", "timing")]
COMPILE = ["g++", "-std=c++20", "-O3", "-I.", "-Icore/include", "-DMPICH_SKIP_MPICXX"]
# Short turns and many of them, since the machine changes from one second to the next.
BRIEFLY = ("--batches=5", "--batch-ms=2")
# Otherwise an MPI's large temporary buffer is mapped and faulted in again on every call.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
Command = Sequence[str | Path]
Settings = Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Job:
    """What one launch times."""

    sizes: Sequence[int]
    operations: Sequence[str] = ("allreduce",)
    ranks: int = 2
    flags: Sequence[str] = (*BRIEFLY, "--distance")

    def with_flags(self, *flags: str) -> "Job":
        return dataclasses.replace(self, flags=(*self.flags, *flags))

    def cells(self) -> list[Cell]:
        return [(op, n) for op in self.operations for n in ([0] if op == "barrier" else self.sizes)]

    def for_driver(self) -> list[str]:
        return [",".join(self.operations), *map(str, self.sizes), *self.flags]

    def for_plait(self) -> list[str]:
        sizes = ",".join(map(str, self.sizes))
        return ["--csv", f"--ops={','.join(self.operations)}", f"--sizes={sizes}", *self.flags]


def timed(command: Command, cells: Sequence[Cell]) -> Run:
    """The rows come in the order of the cells. Their bytes may be rounded to whole blocks."""

    def run() -> dict[Cell, Sample]:
        variables = {**os.environ, **KEEP_FREED_MEMORY}
        output = subprocess.check_output(
            command, text=True, stdin=subprocess.DEVNULL, env=variables
        )
        rows = [line.removeprefix("[0] ").split(",") for line in output.splitlines()]
        names = {name for name, _ in cells}
        samples = [Sample(float(row[2]), *map(float, row[5:])) for row in rows if row[0] in names]
        return dict(zip(cells, samples, strict=True))

    return run


def mca(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in ("--mca", name, str(value))]


class Libraries:
    def __init__(self, work: Path) -> None:
        self.work = work

    def has(self, peer: str) -> bool:
        return (self.work / peer).exists()

    def build(self, chosen: Sequence[str]) -> None:
        install = ["tools/bazel", "run", "--noshow_progress", "//tools:install", "--"]
        subprocess.run([*install, self.work], check=True, stdout=sys.stderr)
        prefixes = {name: peers.install(peers.PEERS[name]) for name in chosen}
        loop = [self.work / f"{source.stem}.o" for source in LOOP]
        _compile([["-c", source, "-o", self.work / f"{source.stem}.o"] for source in LOOP])
        programs: list[Command] = [
            self._program("bin/bare", self.work, "plait", DRIVERS / "bare_main.cc", *loop),
            self._program("bin/costs", self.work, "plait", DRIVERS / "costs_main.cc"),
            [DRIVERS / "relay_main.cc", "-o", self.work / "bin/relay"],
        ]
        for name, prefix in prefixes.items():
            peers.copy(peers.PEERS[name], prefix, self.work / name)
            driver = DRIVERS / "mpi_main.cc"
            programs.append(self._program(f"{name}/bin/driver", prefix, "mpi", driver, *loop))
        _compile(programs)
        for each in loop:
            each.unlink()

    def _program(self, name: str, prefix: Path, library: str, *sources: Path) -> Command:
        link = [
            f"{prefix}/lib/lib{library}.so",
            "-Wl,-rpath,$ORIGIN/../lib,--allow-shlib-undefined",
        ]
        return [*sources, f"-isystem{prefix}/include", *link, "-o", self.work / name]

    def plait(self, job: Job) -> Run:
        command: Command = [self.work / "bin/plait", "bench", "shm", f"--ranks={job.ranks}"]
        return timed([*command, *job.for_plait()], job.cells())

    def _under_plait_run(self, ranks: int, *arguments: str | Path) -> Command:
        return [self.work / "bin/plait", "run", "-n", str(ranks), *arguments]

    def bare_loop(self, job: Job) -> Run:
        job = dataclasses.replace(job, operations=["allreduce"])
        launch = self._under_plait_run(job.ranks, "--pin", "--", self.work / "bin/bare")
        return timed([*launch, *job.for_driver()], job.cells())

    def cost(self, name: str, ranks: int, *sizes: int) -> Run:
        launch = self._under_plait_run(ranks, "--", self.work / "bin/costs", *map(str, sizes))
        return timed(launch, [(name, size) for size in sizes or [0]])

    def _mpi(self, peer: str, launch: Command, job: Job) -> Command:
        driver = self.work / peer / "bin/driver"
        return ["env", "UCX_TLS=self,sm", *launch, "-n", str(job.ranks), driver, *job.for_driver()]

    def openmpi_command(self, job: Job, settings: Settings) -> Command:
        prefix = self.work / "openmpi"
        launch = [f"{part}_PREFIX={prefix}" for part in ("OPAL", "PMIX", "PRTE")]
        launch += [f"{prefix}/bin/mpirun", "--allow-run-as-root"]
        if job.ranks <= machine.count():
            launch += ["--use-hwthread-cpus", "--bind-to", "hwthread"]
        else:
            launch += ["--oversubscribe", "--bind-to", "none", *mca({"mpi_yield_when_idle": 1})]
        launch += mca({"pml": "ob1", "btl": "self,sm", **settings})
        return self._mpi("openmpi", launch, job)

    def openmpi(self, job: Job, settings: Settings) -> Run:
        return timed(self.openmpi_command(job, settings), job.cells())

    def mpich(self, job: Job) -> Run:
        launch: Command = [self.work / "mpich/bin/mpiexec", "-bind-to", f"user:{_processors()}"]
        return timed(self._mpi("mpich", launch, job), job.cells())

    def intel_command(self, job: Job, settings: Settings) -> Command:
        prefix = self.work / "intel"
        variables = {"ROOT": prefix, "FABRICS": "shm", "PIN_PROCESSOR_LIST": _processors()}
        launch = [f"I_MPI_{name}={value}" for name, value in {**variables, **settings}.items()]
        launch += [f"{prefix}/bin/mpiexec.hydra", "-hosts", "127.0.0.1", "-bootstrap", "fork"]
        return self._mpi("intel", launch, job)

    def intel(self, job: Job, settings: Settings) -> Run:
        return timed(self.intel_command(job, settings), job.cells())


def _processors() -> str:
    return ",".join(map(str, sorted(os.sched_getaffinity(0))))


def _compile(commands: Sequence[Command]) -> None:
    with ThreadPoolExecutor(machine.count()) as pool:
        list(pool.map(lambda each: subprocess.run([*COMPILE, *each], check=True), commands))
