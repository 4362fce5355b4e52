"""Times what a kill costs a job that heals, beside torchrun's restart of the same job.

tools/benchmarks/compare_healing starts it. It then runs itself as the ranks of each job.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WIDTHS = (128, 1024)
LAYERS = 8
STEPS_BETWEEN_KILLS = 12

Event = dict[str, Any]


def make_module(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))


def record(folder: Path, **event: object) -> None:
    with open(folder / "events", "a") as file:
        file.write(json.dumps({"time": time.monotonic(), **event}) + "\n")


def train(model: nn.Module, optimizer: torch.optim.Optimizer, width: int, folder: Path) -> None:
    optimizer.zero_grad()
    model(torch.rand(8, width)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        record(folder, size=dist.get_world_size())


def kill_last_rank(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        record(folder, size=None)
        os.kill(os.getpid(), signal.SIGKILL)


def heal(width: int, kills: int, folder: Path) -> None:
    import plait.ddp

    dist.init_process_group("plait")
    ranks = dist.get_world_size()
    model = plait.ddp.DistributedDataParallel(make_module(width))
    optimizer = torch.optim.AdamW(model.parameters())
    counts = {"kills": 0, "steps": 0}
    for step in plait.ddp.heal(model, optimizer, counts, steps=sys.maxsize):
        with step:
            if counts["steps"] == STEPS_BETWEEN_KILLS:
                if counts["kills"] == kills:
                    break
                counts.update(kills=counts["kills"] + 1, steps=0)
                kill_last_rank(folder)
            train(model, optimizer, width, folder)
            counts["steps"] += step.size == ranks


def restart(width: int, kills: int, folder: Path) -> None:
    """The checkpoint is saved just before each kill, so that no step is lost with it."""
    life = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # The agent's store outlives a restart, with the addresses of the dead in it.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(life), store), rank=rank, world_size=size
    )
    module = make_module(width)
    optimizer = torch.optim.AdamW(module.parameters())
    if life != 0:
        saved = torch.load(folder / "checkpoint")
        module.load_state_dict(saved["module"])
        optimizer.load_state_dict(saved["optimizer"])
    model = nn.parallel.DistributedDataParallel(module)
    for _ in range(STEPS_BETWEEN_KILLS):
        train(model, optimizer, width, folder)
    if life == kills:
        return dist.destroy_process_group()
    if rank == 0:
        saved = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, folder / "checkpoint")
    kill_last_rank(folder)
    train(model, optimizer, width, folder)


def run_job(launcher: list[str], role: str, width: int, kills: int) -> list[Event]:
    with tempfile.TemporaryDirectory() as folder:
        job = [__file__, f"--role={role}", f"--width={width}", f"--kills={kills}"]
        ended = subprocess.run(
            [*launcher, *job, f"--folder={folder}"], capture_output=True, text=True, check=False
        )
        if ended.returncode != 0:
            sys.exit(f"the job that should {role} failed:\n{ended.stderr}")
        return [json.loads(line) for line in Path(folder, "events").read_text().splitlines()]


def costs(events: list[Event], ranks: int, kills: int) -> dict[str, float]:
    """Medians over the kills. A pause is what a step took beyond the usual one on as many ranks."""
    events.sort(key=lambda each: each["time"])
    gaps: dict[tuple[int | None, int | None], list[float]] = {}
    for before, after in itertools.pairwise(events):
        gaps.setdefault((before["size"], after["size"]), []).append(after["time"] - before["time"])

    def pause(before: int | None, after: int) -> float:
        if (before, after) not in gaps:
            return 0.0
        return statistics.median(gaps[before, after]) - statistics.median(gaps[after, after])

    whole = [each["time"] for each in events if each["size"] == ranks]
    killed = [each["time"] for each in events if each["size"] is None]
    assert len(killed) == kills, events
    return {
        "step": statistics.median(gaps[ranks, ranks]),
        "shrink": pause(None, ranks - 1),
        "admit": pause(ranks - 1, ranks),
        "restart": pause(None, ranks),
        "whole": statistics.median(min(t for t in whole if t > at) - at for at in killed),
    }


def compare(plait: str, ranks: int, kills: int) -> None:
    ours = [plait, "run", "-n", str(ranks), f"--restart={kills}", "--", sys.executable]
    theirs = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    theirs += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    theirs += [f"--max-restarts={kills}"]
    print(f"{ranks} ranks, PyTorch {torch.__version__}, medians of {kills} kills.\n")
    print(
        "| Weights and AdamW's state | Job | A step | Shrink | Admission and state "
        "| Survivors lose | Full size again after |\n|--:|---|--:|--:|--:|--:|--:|"
    )
    for width in WIDTHS:
        state = 3 * sum(each.nbytes for each in make_module(width).parameters())
        for name, launcher, role in [
            ("`plait.ddp.heal`", ours, "heal"),
            ("torchrun, Gloo and a checkpoint", theirs, "restart"),
        ]:
            cost = costs(run_job(launcher, role, width, kills), ranks, kills)
            lost = cost["shrink"] + cost["admit"] + cost["restart"]
            times = [cost["step"], cost["shrink"], cost["admit"], lost, cost["whole"]]
            cells = " | ".join(f"{each * 1e3:,.1f} ms" if each else "" for each in times)
            print(f"| {state / 2**20:.1f} MiB | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--plait", help="the path of the command")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kills", type=int, default=7)
    parser.add_argument("--role", choices=["heal", "restart"], help=argparse.SUPPRESS)
    parser.add_argument("--width", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ranks < 2 or options.kills < 1:
        parser.error("it takes at least 2 ranks and 1 kill")
    if options.role is None:
        compare(options.plait, options.ranks, options.kills)
    else:
        {"heal": heal, "restart": restart}[options.role](
            options.width, options.kills, options.folder
        )
