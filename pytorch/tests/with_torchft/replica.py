"""replica.py NUMBER LIGHTHOUSE FOLDER: one replica of a torchft job, which training_test.py starts.

It logs each committed step in FOLDER, and stops at the step that FOLDER/last names.
"""

import hashlib
import json
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from torch import nn

import plait.torchft

TIMEOUT = timedelta(seconds=20)
number, lighthouse, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
# The checkpoint server advertises this name, and the job must stay on loopback.
socket.gethostname = lambda: "localhost"

# No two processes start with the same weights, so only torchft's recovery can make them equal.
torch.manual_seed(os.getpid())
module = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
adam = torch.optim.Adam(module.parameters(), lr=0.01)


def load_state(state):
    module.load_state_dict(state["module"])
    adam.load_state_dict(state["adam"])


store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    plait.torchft.ProcessGroupPlait(TIMEOUT),
    load_state,
    lambda: {"module": module.state_dict(), "adam": adam.state_dict()},
    min_replica_size=2,
    timeout=TIMEOUT,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    lighthouse_addr=lighthouse,
    replica_id=f"replica{number}",
    hostname="127.0.0.1",
)
optimizer = torchft.Optimizer(manager, adam)
last = folder / "last"
with open(folder / f"log {os.getpid()}", "w", buffering=1) as log:
    while not (last.exists() and manager.current_step() >= int(last.read_text())):
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(inputs), inputs.mean(1, keepdim=True) * 3)
        loss.backward()
        if (folder / f"kill {os.getpid()}").exists():
            # Within the quorum, so that the other replicas are left in their allreduce.
            manager.wait_quorum()
            os.kill(os.getpid(), signal.SIGKILL)
        # torchft's DistributedDataParallel does not survive a failed allreduce, on any backend.
        for work in [manager.allreduce(each.grad) for each in module.parameters()]:
            work.wait()
        optimizer.step()
        if error := manager.errored():
            record = {"error": str(error)}
        else:
            weights = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
            record = {
                "step": manager.current_step(),
                "replicas": manager.num_participants(),
                "loss": loss.item(),
                "weights": hashlib.sha256(weights.tobytes()).hexdigest(),
            }
        print(json.dumps(record), file=log)
manager.shutdown()
