"""Times Plait beside PyTorch's Gloo, in turns, within one job. tools/race starts it."""

import functools
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed import fake_pg  # noqa: F401
from turns import Step, seconds_each

import plait

Model = Callable[[], tuple[nn.Module, torch.Tensor]]


def all_reduce(size: int, group: dist.ProcessGroup | None) -> Step:
    tensor = torch.ones(size // 4)
    dist.all_reduce(tensor, group=group)
    assert (tensor == dist.get_world_size()).all()
    tensor.zero_()
    return lambda: dist.all_reduce(tensor, group=group)


def linear_layers() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))), torch.randn(32, 1024)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 4), torch.randn(4, 32, 512)


def training(make: Model, wrap: Callable[[nn.Module], nn.Module]) -> Step:
    module, inputs = make()
    model = wrap(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def with_work_pending(step: Step) -> Step:
    """Meanwhile each rank has futures for a collective and a receive, which wait for the other."""
    groups = [dist.new_group(), dist.new_group()]
    rank = dist.get_rank()

    def beside() -> None:
        summed = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True).get_future()
        received = dist.irecv(torch.ones(1), 1 - rank).get_future()
        step()
        dist.all_reduce(torch.ones(1), group=groups[1 - rank])
        dist.send(torch.ones(1), 1 - rank)
        torch.futures.wait_all([summed, received])

    return beside


def sending_nothing(module: nn.Module) -> nn.Module:
    model = nn.parallel.DistributedDataParallel(module)
    model.register_comm_hook(None, noop_hook)
    return model


def compare_steps(title: str, make: Model, gloo: dist.ProcessGroup, rounds: int) -> None:
    stock = nn.parallel.DistributedDataParallel
    own = plait.ddp.DistributedDataParallel
    with_views = functools.partial(own, gradient_as_bucket_view=True)
    plain = training(make, lambda model: model)
    steps = {
        "One process, with the other asleep": plain if dist.get_rank() == 0 else lambda: None,
        "Stock DDP on Gloo": training(make, lambda model: stock(model, process_group=gloo)),
        "Stock DDP on Plait": training(make, stock),
        "Stock DDP, sending nothing": training(make, sending_nothing),
        "`plait.ddp`": training(make, own),
        "`plait.ddp`, with bucket views": training(make, with_views),
        "No DDP, on both cores": plain,
        "Likewise, with work pending": with_work_pending(plain),
    }
    times = seconds_each(steps, rounds)
    alone, on_gloo, *_ = times.values()
    print(f"\n| {title} | ms a step | Over one process, ms | Over Gloo's |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        cost = seconds - alone
        share = cost / (on_gloo - alone)
        print(f"| {name} | {seconds * 1e3:.1f} | {cost * 1e3:.1f} | {share:.2f} |", flush=True)


def main() -> None:
    rounds = int(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("plait")
    gloo = dist.new_group(backend="gloo")
    idle = dist.new_group(backend="fake")
    if dist.get_rank() != 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    print("| `dist.all_reduce`, bytes | Gloo, µs | Plait, µs | speed-up | Doing nothing, µs |")
    print("|--:|--:|--:|--:|--:|")
    nothing = functools.partial(dist.all_reduce, torch.ones(1), group=idle)
    for size in (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20):
        steps = {"gloo": all_reduce(size, gloo), "plait": all_reduce(size, None), "idle": nothing}
        peer, own, floor = (1e6 * each for each in seconds_each(steps, rounds).values())
        print(f"| {size} | {peer:.1f} | {own:.1f} | {peer / own:.1f} | {floor:.1f} |", flush=True)

    compare_steps("Eight linear layers", linear_layers, gloo, rounds)
    compare_steps("A four-layer transformer", transformer, gloo, rounds)
    dist.destroy_process_group()


main()
