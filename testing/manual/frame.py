"""Runs the manual's Python fragments, on two ranks."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

import plait.autograd
import plait.ddp
from plait import rpc

rank = int(os.environ["RANK"])
scope = {"dist": dist, "plait": plait, "rpc": rpc, "torch": torch, "rank": rank}
unread = {path.name for path in Path().glob("*.md.*")}
count = len(unread)


def run(name, **variables):
    unread.remove(name)
    scope.update(variables)
    exec(Path(name).read_text(), scope)


def dying_loss(outputs, labels):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.functional.mse_loss(outputs, labels)


run("pytorch.md.1")
run("rpc.md.1", x=torch.ones(2, requires_grad=True), y=torch.tensor([2.0, 3.0]))
assert scope["gradient"].tolist() == [2, 3]

module = torch.nn.Linear(1, 1)
batch = torch.ones(1, 1), torch.zeros(1, 1)
optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
loss_of = torch.nn.functional.mse_loss
run("ddp.md.1", module=module, optimizer=optimizer, loss_of=loss_of, batches=[batch] * 2)
run("ddp.md.2", batches=[batch] * (3 * rank))
assert scope["model"].steps == 5
if rank == 0:
    saved = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "steps": 98}
    torch.save(saved, "checkpoint.pt")
dist.barrier()
# Its first 98 batches cannot be read.
run("ddp.md.3", batches=[None] * 98 + [batch] * 3, loss_of=dying_loss)
assert (scope["model"].steps, torch.load("checkpoint.pt")["steps"]) == (101, 100)
assert not unread
print(f"ran all {count} fragments")
