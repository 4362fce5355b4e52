"""Times Plait beside PyTorch's NCCL backend, in turns, for gpu_check."""

import copy
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from gpus import IS_SIMULATED, Gpu, find_gpus
from ranks import fork_ranks, import_before_forking
from torch import nn

import plait

# Few enough that no queue fills, so that the host is timed and not the network.
CALLS = 100
TURNS = 2 if IS_SIMULATED else 25
BACKENDS = ["plait"] if IS_SIMULATED else ["plait", "nccl"]


def compare(title, calls, repeats=CALLS, waits=False):
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, seen in zip(calls, times, strict=True):
            torch.accelerator.synchronize()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if waits:
                torch.accelerator.synchronize()
            seen.append((time.perf_counter() - start) / repeats * 1e6)
    medians = [statistics.median(each) for each in times]
    if dist.get_rank() == 0:
        print(f"{title:46}" + "".join(f"{each:10.1f}" for each in medians), flush=True)


def time_calls(groups, device):
    small = [torch.zeros(2).to(device) for _ in range(8)]

    def coalesced(group):
        with dist._coalescing_manager(group):
            for tensor in small:
                dist.all_reduce(tensor, group=group)

    for title, call in {
        "all_reduce": lambda group: dist.all_reduce(small[0], group=group),
        "all_reduce, async": lambda group: dist.all_reduce(
            small[0], group=group, async_op=True
        ).wait(),
        "8 all_reduce, coalesced": coalesced,
    }.items():
        compare(f"{title}: the host's time", [lambda g=each, c=call: c(g) for each in groups])


def time_steps(groups, device):
    width = 8 if IS_SIMULATED else 1024
    module = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    wrappers = [plait.ddp.DistributedDataParallel, nn.parallel.DistributedDataParallel]
    inputs = torch.ones(width, width).to(device)
    models = [
        wrap(copy.deepcopy(module).to(device), process_group=group)
        for wrap, group in zip(wrappers, groups, strict=False)
    ]
    steps = [lambda m=model: m(inputs).sum().backward() for model in models]
    compare("a step: plait.ddp; stock DDP on nccl", steps, repeats=5, waits=True)


def run(size, directory, rank):
    device = Gpu(rank).device
    dist.init_process_group("plait", f"file://{directory}/store", world_size=size, rank=rank)
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    if rank == 0:
        title = f"Microseconds at {size} ranks, PyTorch {torch.__version__}"
        print(f"\n{title:46}" + "".join(f"{backend:>10}" for backend in BACKENDS))
    time_calls(groups, device)
    time_steps(groups, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = find_gpus()
    import_before_forking()
    for size in (1, min(max(gpus, 2), 8)):
        with tempfile.TemporaryDirectory() as directory:
            if any(fork_ranks(size, lambda rank, s=size, d=directory: run(s, d, rank))):
                sys.exit("gpu_timings: a rank failed")
