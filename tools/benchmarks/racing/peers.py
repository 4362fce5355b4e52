"""Installs the MPIs, and copies the part of each that the race runs, for use on any machine."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Peer:
    packages: str  # The arguments of need_conda_prefix.
    # Globs. The libraries that these link come with them.
    programs: tuple[str, ...]
    data: tuple[str, ...] = ()


_UCX = ("lib/ucx/libuct_cma.so.0",)
PEERS = {
    "openmpi": Peer(
        "openmpi-5.0.11 openmpi=5.0.11",
        ("bin/mpirun", "bin/prte*", "lib/libmpi.so.40", "lib/pmix/*.so", *_UCX)
        + tuple(f"lib/ucc/libucc_{each}.so" for each in ("cl_*", "?c_cpu", "tl_self", "tl_ucp")),
        ("etc/*.conf", "share/openmpi/*.txt", "share/pmix/*.txt", "share/prte/*.txt"),
    ),
    "mpich": Peer(
        "mpich-5.0.2 mpich=5.0.2", ("bin/mpiexec", "bin/hydra_pmi_proxy", "lib/libmpi.so.12", *_UCX)
    ),
    "intel": Peer(
        "impi-2021.18.1 python=3.13 pip pip:impi-devel==2021.18.1",
        ("bin/mpiexec.hydra", "bin/hydra_*_proxy", "lib/libmpi.so.12", "lib/libfabric.so.1"),
        ("opt/mpi/etc/tuning_*shm*.dat",),
    ),
}


def install(peer: Peer) -> Path:
    script = 'source tools/build/setup.sh && need_conda_prefix "$0" "$@"'
    command = ["bash", "-c", script, *peer.packages.split()]
    return Path(subprocess.check_output(command, text=True).strip()).resolve()


def copy(peer: Peer, prefix: Path, target: Path) -> None:
    programs = [path for pattern in peer.programs for path in prefix.glob(pattern)]
    files = {*programs, *(path for pattern in peer.data for path in prefix.glob(pattern))}
    for program in programs:
        listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for library in map(Path, re.findall(r"=> (/.*) \(", listing)):
            files.add(library.parent.resolve() / library.name)
    for file in files:
        if file.is_relative_to(prefix):
            (target / file.relative_to(prefix)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target / file.relative_to(prefix))
