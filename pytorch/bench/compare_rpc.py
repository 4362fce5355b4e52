"""Times plait.rpc beside torch.distributed.rpc, in turns. tools/race starts it."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.autograd
import torch.distributed.rpc

import plait

Step = Callable[[], object]


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def echoing(rpc: Any, elements: int) -> Step:
    tensor = torch.rand(elements)
    assert torch.equal(rpc.rpc_sync("1", echo, (tensor,)), tensor)
    return lambda: rpc.rpc_sync("1", echo, (tensor,))


def multiplying(rpc: Any, autograd: Any) -> Step:
    left, right = (torch.rand(3, 3, requires_grad=True) for _ in range(2))

    def step() -> torch.Tensor:
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("1", torch.mul, (left, right)).sum()])
            return autograd.get_gradients(context)[left]

    assert torch.equal(step(), right)
    return step


def seconds_each(step: Step) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.3:
        step()
        calls += 1
    return elapsed / calls


def compare(rounds: int, in_cpp: float) -> None:
    theirs, ours = torch.distributed, plait
    print("| µs | torch.distributed.rpc | Plait | speed-up |\n|---|--:|--:|--:|")
    rows = {
        "One-element echo": [echoing(each.rpc, 1) for each in (theirs, ours)],
        "64 MiB echo": [echoing(each.rpc, 16 << 20) for each in (theirs, ours)],
        "Multiply, with its backward pass": [
            multiplying(each.rpc, each.autograd) for each in (theirs, ours)
        ],
    }
    times = {}
    for name, steps in rows.items():
        turns = [[seconds_each(step) * 1e6 for step in steps] for _ in range(rounds)]
        times[name] = [statistics.median(each) for each in zip(*turns, strict=True)]
    times["One-element echo, with Plait in C++"] = [times["One-element echo"][0], in_cpp]
    for name, (peer, own) in times.items():
        print(f"| {name} | {peer:.0f} | {own:.1f} | {peer / own:.1f} |", flush=True)
    print()


def resident_mib() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / (1 << 20)


def watch_growth() -> None:
    for name, step, count in (
        ("calls", echoing(plait.rpc, 1), 100_000),
        ("contexts", multiplying(plait.rpc, plait.autograd), 10_000),
    ):
        before = [plait.rpc.rpc_sync(each, resident_mib) for each in "01"]
        for _ in range(count):
            step()
        growth = [plait.rpc.rpc_sync(each, resident_mib) - before[int(each)] for each in "01"]
        print(f"{count} {name} grew the workers by {growth[0]:.2f} and {growth[1]:.2f} MiB.")
    before = [plait.rpc.rpc_sync(each, time.process_time) for each in "01"]
    time.sleep(5)
    idle = max(plait.rpc.rpc_sync(each, time.process_time) - before[int(each)] for each in "01")
    print(f"An idle worker used at most {idle / 5:.2%} of a core.")


def main() -> None:
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    plait.rpc.init_rpc(str(rank))
    torch.distributed.rpc.init_rpc(str(rank), rank=rank, world_size=2)
    if rank == 0:
        compare(int(sys.argv[1]), float(sys.argv[2]))
    torch.distributed.rpc.shutdown()
    if rank == 0:
        watch_growth()
    plait.rpc.shutdown()


main()
