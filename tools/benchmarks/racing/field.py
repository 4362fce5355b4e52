"""Who races on one host, and with which settings."""

import functools
import subprocess
import sys

from racing import intel
from racing.libraries import Command, Job, Libraries, Settings
from racing.tables import ratio_text, size_text, table, time_text
from racing.turns import Figures, Run, Times, fastest, ratios

PLAIN, BARE, TUNED = "Plait", "A bare loop", "Intel MPI, tuned"
# These have buffers that all ranks can map.
SHARED, BARE_SHARED, HEAP = "Plait, `plait_alloc`", "A bare loop, shared", "Intel MPI, shared heap"
COLL_SM = {"coll_sm_priority": 100}
UCC = {"coll_ucc_enable": 1, "coll_ucc_priority": 100}
SHARED_HEAP = {"SHM_HEAP": 1}
PROBE = Job([64], flags=["--batches=1", "--batch-ms=1"])


def _says(command: Command, text: str) -> bool:
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"race: {' '.join(map(str, command))} failed:\n{ran.stderr[-2000:]}")
    return text in ran.stdout + ran.stderr


class Field:
    def __init__(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self._tuned: dict[tuple[str, int], Settings] = {}  # By name and ranks.

    @functools.cached_property
    def _has_heap(self) -> bool:
        command = self._libraries.intel_command(PROBE.with_flags("--memory=shared"), SHARED_HEAP)
        return self._libraries.has("intel") and _says(command, "gives shared memory")

    @functools.cached_property
    def _coll_sm(self) -> Settings:
        """Open MPI falls back in silence, so its log must show coll/sm taking a call."""
        command = self._libraries.openmpi_command(PROBE, {**COLL_SM, "coll_base_verbose": 10})
        if not _says(command, "coll:sm:enable (0/MPI_COMM_WORLD): success"):
            sys.exit("race: Open MPI did not select coll/sm")
        return COLL_SM

    def tune(self, job: Job) -> None:
        """Later runs with that many ranks use the result."""
        if self._libraries.has("intel") and (TUNED, job.ranks) not in self._tuned:
            self._tuned[TUNED, job.ranks] = intel.tune(self._libraries, job, {})

    def tune_heap(self, job: Job) -> None:
        if self._has_heap:
            job = job.with_flags("--memory=shared")
            self._tuned[HEAP, job.ranks] = intel.tune(self._libraries, job, SHARED_HEAP)

    def notes(self) -> str:
        """What whoever would repeat a figure must know."""
        text = ""
        for (name, _), settings in self._tuned.items():
            variables = "".join(f"I_MPI_{key}='{value}'\n" for key, value in settings.items())
            text += f'The settings of "{name}":\n\n```text\n{variables}```\n\n'
        if self._libraries.has("intel") and not self._has_heap:
            text += "Intel MPI's shared heap has no row: here, `MPI_Alloc_mem` gave private memory"
            text += " even with `I_MPI_SHM_HEAP=1`.\n"
        return text

    def on_plain_buffers(self, job: Job) -> dict[str, Run]:
        libraries, runs = self._libraries, {}
        if libraries.has("openmpi"):
            runs["Open MPI"] = libraries.openmpi(job, {})
            runs["Open MPI, `coll/sm`"] = libraries.openmpi(job, self._coll_sm)
            runs["UCC"] = libraries.openmpi(job, UCC)
        if libraries.has("mpich"):
            runs["MPICH"] = libraries.mpich(job)
        if libraries.has("intel"):
            runs["Intel MPI"] = libraries.intel(job, {})
        if (TUNED, job.ranks) in self._tuned:
            runs[TUNED] = libraries.intel(job, self._tuned[TUNED, job.ranks])
        return runs | {PLAIN: libraries.plait(job), BARE: libraries.bare_loop(job)}

    def on_shared_buffers(self, job: Job) -> dict[str, Run]:
        libraries, runs = self._libraries, {}
        job = job.with_flags("--memory=shared")
        if self._has_heap:
            runs[HEAP] = libraries.intel(job, self._tuned.get((HEAP, job.ranks), SHARED_HEAP))
        return runs | {SHARED: libraries.plait(job), BARE_SHARED: libraries.bare_loop(job)}


def best_peer(times: Times, own: str) -> Figures:
    """A peer may use its own shared memory only against Plait's."""
    others = (PLAIN, SHARED, BARE, BARE_SHARED, HEAP if own == PLAIN else "")
    return fastest({name: each for name, each in times.items() if name not in others})


def speed_ups(times: Times, own: str = PLAIN) -> Figures:
    return ratios(best_peer(times, own), times[own])


def cell_table(title: str, times: Times) -> str:
    rows = []
    for name, figures in times.items():
        rows.append([name, *(time_text(figures[size]) for size in times[PLAIN])])
        if name in (PLAIN, SHARED):
            rows.append(["speed-up", *map(ratio_text, speed_ups(times, name).values())])
    return table([f"{title}, µs", *map(size_text, times[PLAIN])], rows)
