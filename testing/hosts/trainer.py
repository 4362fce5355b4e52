"""Trains with plait.ddp.heal until the file `enough` exists, and compares with one process."""

import hashlib
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import plait
from plait.ddp import DistributedDataParallel, heal


def optimizer_for(module):
    # So slow a rate that a step that is lost or made twice still shows at the end.
    return torch.optim.AdamW(module.parameters(), lr=1e-5)


def train(model, optimizer, number, rank=0, size=1):
    generator = torch.Generator().manual_seed(number)
    share = torch.randn(12, 256, dtype=torch.float64, generator=generator)[rank::size]
    optimizer.zero_grad()
    model(share).square().mean().backward()
    optimizer.step()


def new_module():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 256, dtype=torch.float64)


dist.init_process_group("plait", timeout=timedelta(seconds=10))
module = new_module()
model, optimizer = DistributedDataParallel(module), optimizer_for(module)
for step in heal(model, optimizer, steps=10**6):
    with step:
        is_enough = torch.tensor(Path("enough").exists())
        dist.broadcast(is_enough, 0)
        if is_enough:
            break
        train(model, optimizer, step.number, step.rank, step.size)
        if step.regrouped:
            print(f"rank {step.rank} of {step.size} trains with {plait.plugin()}.", flush=True)
        time.sleep(0.01)  # Leaves the cores to a replacement that is importing.
dist.destroy_process_group()

single = new_module()
optimizer = optimizer_for(single)
for number in range(step.number):
    train(single, optimizer, number)
torch.testing.assert_close(module.state_dict(), single.state_dict(), rtol=0, atol=1e-10)
print("matches one process:", hashlib.sha256(module.weight.detach().numpy()).hexdigest())
