"""Allreduce across namespace hosts, against the best of Open MPI's settings in each cell."""

import dataclasses
import statistics
import sys
from collections.abc import Sequence

from racing import machine
from racing.libraries import Job, Libraries, mca, timed
from racing.tables import MIB, ratio_text, size_text, table, target_row, target_table, time_text
from racing.turns import Figures, Run, Times, Turns, fastest, ratios

LARGEST = 16 * MIB
LEAST_IN_A_CELL = 0.9
# "Eager" sends a long message at once, where the default first waits for a round trip.
EAGER = mca(
    {
        f"btl_tcp_{each}": LARGEST + 4096
        for each in ("eager_limit", "rndv_eager_limit", "max_send_size")
    }
)
TCP = mca({"pml": "ob1", "btl": "self,sm,tcp", "btl_tcp_if_include": "eth0"})
TCP += mca({"btl_tcp_disable_family": 6})
UCX = mca({"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"})
UCX += ["-x", "UCX_NET_DEVICES=eth0"]
UCX_EAGER = [*UCX, "-x", "UCX_RNDV_THRESH=inf"]
FLAT = mca({"coll": "^han"})
FORCED = [*FLAT, *mca({"coll_tuned_use_dynamic_rules": 1})]
DOUBLING = [*FORCED, *mca({"coll_tuned_allreduce_algorithm": "recursive_doubling"})]
HALVING = [*FORCED, *mca({"coll_tuned_allreduce_algorithm": "rabenseifner"})]
SETTINGS = {
    "TCP": TCP,
    "TCP, flat": TCP + FLAT,
    "TCP, doubling": TCP + EAGER + DOUBLING,
    "TCP, halving": TCP + EAGER + HALVING,
    "UCX, flat": UCX + FLAT,
    "UCX, doubling": UCX_EAGER + DOUBLING,
    "UCX, halving": UCX_EAGER + HALVING,
}


@dataclasses.dataclass(frozen=True)
class Network:
    hosts: int
    ranks_each: int
    delay_microseconds: int

    @staticmethod
    def parse(text: str) -> "Network":
        """From HOSTSxRANKS, or HOSTSxRANKS+MICROSECONDS."""
        layout, _, delay = text.partition("+")
        hosts, ranks_each = map(int, layout.split("x"))
        if hosts < 2 or ranks_each < 1 or int(delay or 0) < 0:
            raise ValueError(text)
        return Network(hosts, ranks_each, int(delay or 0))

    def __str__(self) -> str:
        delay = f", {self.delay_microseconds / 1000:g} ms apart" if self.delay_microseconds else ""
        return f"{self.hosts} hosts of {self.ranks_each}{delay}"


NETWORKS = "2x1,2x2,4x1,2x1+1000,2x2+1000,4x1+1000"


def _runs(libraries: Libraries, network: Network, sizes: Sequence[int]) -> dict[str, Run]:
    job = Job(sizes, flags=("--batches=3", "--batch-ms=8"))
    work = libraries.work
    across = ["tools/benchmarks/across_hosts", str(work), *map(str, dataclasses.astuple(network))]
    plait = [*across, "plait", f"{work}/bin/plait", "bench", "auto", *job.for_plait()]
    runs = {"Plait": timed(plait, job.cells())}
    shares_cores = network.hosts * network.ranks_each > machine.count()
    common = mca({"mpi_yield_when_idle": int(shares_cores)})
    for name, settings in SETTINGS.items():
        launch = [*across, "mpirun", *common, *settings]
        driver = [f"{work}/openmpi/bin/driver", *job.for_driver()]
        runs[name] = timed([*launch, "--", *driver], job.cells())
    return runs


def _winner(times: Times, size: int) -> str:
    return min(times, key=lambda name: times[name][size])


def measure(
    libraries: Libraries, network: Network, sizes: Sequence[int], rounds: int
) -> tuple[Figures, Times]:
    """One turn of every setting, which does not count, picks those that race."""
    print(f"race: {network}", file=sys.stderr)
    runs = _runs(libraries, network, sizes)
    trial = Turns().take({name: runs[name] for name in SETTINGS}, 1).times()
    chosen = ["Plait", *(_winner(trial, size) for size in sizes)]
    times = Turns().take({name: runs[name] for name in chosen}, rounds).times()
    return times.pop("Plait"), times


def report(
    libraries: Libraries, networks: Sequence[Network], sizes: Sequence[int], rounds: int
) -> str:
    sizes = [size for size in sizes if size <= LARGEST] or [LARGEST]
    targets, details = [], ""
    for network in networks:
        own, peers = measure(libraries, network, sizes, rounds)
        best = fastest(peers)
        cells = ratios(best, own)
        met = statistics.geometric_mean(cells.values()) >= 1
        met &= min(cells.values()) >= LEAST_IN_A_CELL
        targets.append(target_row(str(network), cells, f"1, no cell under {LEAST_IN_A_CELL}", met))
        rows = [
            ["Open MPI", *map(time_text, best.values())],
            ["its setting", *(_winner(peers, size) for size in sizes)],
            ["Plait", *map(time_text, own.values())],
            ["speed-up", *map(ratio_text, cells.values())],
        ]
        details += table([f"{network}, µs", *map(size_text, sizes)], rows)
    return target_table("Network", targets) + details
