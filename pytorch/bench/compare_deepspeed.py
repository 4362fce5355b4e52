"""Times allreduce beside DeepSpeed's shared-memory kernel, in turns. tools/race starts it."""

import functools
import os
import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401
from turns import Step, seconds_each, take_output

import plait  # noqa: F401

SIZES = {"64 B": 64, "4 KiB": 4 << 10, "64 KiB": 64 << 10}
SIZES |= {"1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
KERNEL, WRAPPER = (
    "`torch.ops.deepspeed.inference_all_reduce_`",
    "`deepspeed.comm.inference_all_reduce`",
)
METHOD, FUNCTION = "Plait's `group.allreduce([t]).wait()`", "Plait's `dist.all_reduce`"
# Each has Plait's call, the peer's, and a title. The first two are like for like.
RATIOS = (
    (METHOD, KERNEL, "`group.allreduce` over the kernel"),
    (FUNCTION, WRAPPER, "`dist.all_reduce` over `deepspeed.comm`"),
    (FUNCTION, KERNEL, "`dist.all_reduce` over the kernel"),
)
output = take_output()


def start_deepspeed() -> Callable[[torch.Tensor], object]:
    os.environ |= {"LOCAL_SIZE": os.environ["WORLD_SIZE"], "DS_ACCELERATOR": "cpu"}
    import deepspeed

    deepspeed.init_distributed()
    dist.barrier()
    # DeepSpeed never removes its segments.
    job = "{MASTER_ADDR}_{MASTER_PORT}_{RANK}".format_map(os.environ)
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{job}").unlink()
    return deepspeed.comm.inference_all_reduce


def checked_steps(t: torch.Tensor, wrapper: Callable[[torch.Tensor], object]) -> dict[str, Step]:
    kernel, group = torch.ops.deepspeed.inference_all_reduce_, dist.group.WORLD
    steps = {
        KERNEL: lambda: kernel(t),
        WRAPPER: lambda: wrapper(t),
        METHOD: lambda: group.allreduce([t]).wait(),
        FUNCTION: lambda: dist.all_reduce(t),
    }
    pattern = (torch.arange(len(t), dtype=torch.int32) % 61).to(t.dtype)
    for name, step in steps.items():
        t.copy_(pattern + dist.get_rank())
        step()
        if not torch.equal(t, 2 * pattern + 1):
            sys.exit(f"{name} gave a wrong result")
    t.zero_()  # Which a sum leaves as it is.
    return steps


def row(title: str, cells: Iterable[str]) -> None:
    print(f"| {title} |", " | ".join(cells), "|", file=output)


def compare(dtype: torch.dtype, time_size: Callable[[torch.Tensor], dict[str, float]]) -> None:
    columns = [time_size(torch.empty(n // dtype.itemsize, dtype=dtype)) for n in SIZES.values()]
    row(f"{str(dtype).removeprefix('torch.')}, µs", [*SIZES, "Mean; target 1"])
    row("---", ["--:"] * (len(SIZES) + 1))
    for name in columns[0]:
        row(name, [*(f"{each[name] * 1e6:.1f}" for each in columns), ""])
    for own, peer, title in RATIOS:
        cells = [each[peer] / each[own] for each in columns]
        cells.append(statistics.geometric_mean(cells))
        row(f"speed-up: {title}", (f"{x:.2f}" if x >= 1 else f"**{x:.2f}**" for x in cells))
    print(file=output)


def main() -> None:
    if "avx512bw" not in Path("/proc/cpuinfo").read_text():
        return print("Skipped: DeepSpeed's kernel needs AVX-512, which is not here.", file=output)
    torch.set_num_threads(1)
    dist.init_process_group("plait")
    wrapper = start_deepspeed()
    idle, one = dist.new_group(backend="fake"), torch.ones(1)
    nothing = {
        "`group.allreduce`, doing nothing": lambda: idle.allreduce([one]).wait(),
        "`dist.all_reduce`, doing nothing": functools.partial(dist.all_reduce, one, group=idle),
    }

    # The turns are so short that the host seldom moves the cores within a round.
    def time_size(tensor: torch.Tensor) -> dict[str, float]:
        steps = checked_steps(tensor, wrapper) | nothing
        return seconds_each(steps, int(sys.argv[1]), 0.003, statistics.geometric_mean)

    for dtype in (torch.float32, torch.bfloat16):
        compare(dtype, time_size)
    dist.destroy_process_group()


main()
