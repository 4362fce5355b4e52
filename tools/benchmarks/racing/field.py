"""Who races on one host, and with which settings."""

import subprocess
import sys
from collections.abc import Sequence

from racing import intel
from racing.libraries import Job, Libraries, Settings
from racing.tables import ratio_text, size_text, table, time_text
from racing.turns import Figures, Run, Times, fastest, ratios

PLAIN, BARE = "Plait", "A bare loop"
# These have buffers that all ranks can map.
SHARED, BARE_SHARED, HEAP = "Plait, `plait_alloc`", "A bare loop, shared", "Intel MPI, shared heap"
COLL_SM = {"coll_sm_priority": 100}
UCC = {"coll_ucc_enable": 1, "coll_ucc_priority": 100}
SHARED_HEAP = {"SHM_HEAP": 1}


class Field:
    def __init__(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self._tuned: dict[tuple[int, bool], Settings] = {}  # By ranks, and whether on the heap.
        self._checked = False

    def tune(self, job: Job, shared: bool = False) -> None:
        """Later runs with that many ranks use the result."""
        if self._libraries.has("intel") and (job.ranks, shared) not in self._tuned:
            job = job.with_flags("--memory=shared") if shared else job
            base = SHARED_HEAP if shared else {}
            self._tuned[job.ranks, shared] = intel.tune(self._libraries, job, base)

    def tuning(self, ranks: int) -> str:
        """The settings that were found, for whoever would repeat a figure."""
        found = [self._tuned[key] for key in ((ranks, False), (ranks, True)) if key in self._tuned]
        text = "\n\n".join("\n".join(f"I_MPI_{k}='{v}'" for k, v in s.items()) for s in found)
        return f"Intel MPI's settings, then its heap's:\n\n```text\n{text}\n```\n" if found else ""

    def _check_coll_sm(self) -> None:
        """Open MPI falls back in silence, so its log must show coll/sm taking a call."""
        job = Job([64], flags=["--batches=1", "--batch-ms=1"])
        command = self._libraries.openmpi_command(job, {**COLL_SM, "coll_base_verbose": 10})
        log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if "coll:sm:enable (0/MPI_COMM_WORLD): success" not in log.stdout + log.stderr:
            sys.exit(f"race: Open MPI did not select coll/sm:\n{log.stderr[-2000:]}")
        self._checked = True

    def on_plain_buffers(self, job: Job) -> dict[str, Run]:
        libraries, runs = self._libraries, {}
        if libraries.has("openmpi"):
            if not self._checked:
                self._check_coll_sm()
            runs["Open MPI"] = libraries.openmpi(job, {})
            runs["Open MPI, `coll/sm`"] = libraries.openmpi(job, COLL_SM)
            runs["UCC"] = libraries.openmpi(job, UCC)
        if libraries.has("mpich"):
            runs["MPICH"] = libraries.mpich(job)
        if libraries.has("intel"):
            runs["Intel MPI"] = libraries.intel(job, {})
        if (job.ranks, False) in self._tuned:
            runs["Intel MPI, tuned"] = libraries.intel(job, self._tuned[job.ranks, False])
        return runs | {PLAIN: libraries.plait(job), BARE: libraries.bare_loop(job)}

    def on_shared_buffers(self, job: Job) -> dict[str, Run]:
        libraries, runs = self._libraries, {}
        job = job.with_flags("--memory=shared")
        if libraries.has("intel"):
            runs[HEAP] = libraries.intel(job, self._tuned.get((job.ranks, True), SHARED_HEAP))
        return runs | {SHARED: libraries.plait(job), BARE_SHARED: libraries.bare_loop(job)}


def best_peer(times: Times, own: str) -> Figures:
    """A peer may use its own shared memory only against Plait's."""
    others = (PLAIN, SHARED, BARE, BARE_SHARED, HEAP if own == PLAIN else "")
    return fastest({name: each for name, each in times.items() if name not in others})


def speed_ups(times: Times, own: str = PLAIN) -> Figures:
    return ratios(best_peer(times, own), times[own])


def cell_table(title: str, times: Times) -> str:
    sizes: Sequence[int] = list(times[PLAIN])
    rows = []
    for name, figures in times.items():
        rows.append([name, *(time_text(figures[size]) for size in sizes)])
        if name in (PLAIN, SHARED):
            rows.append(["speed-up", *map(ratio_text, speed_ups(times, name).values())])
    return table([f"{title}, µs", *map(size_text, sizes)], rows)
