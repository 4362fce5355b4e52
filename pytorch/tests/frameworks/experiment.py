"""What each framework's program trains, and the evidence that it leaves for check.py."""

import collections
import os

import torch
import torch.distributed as dist
from torch import nn

_rows = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
SAMPLES = [{"inputs": row[:37], "labels": row[37:]} for row in _rows]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(37, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def own_batches():
    return torch.utils.data.DataLoader(SAMPLES[dist.get_rank() :: 2], batch_size=8)


def start_recording():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profile.start()
    return profile


def save_evidence(profile, result):
    profile.stop()
    # PyTorch records each call as c10d::NAME, and the backend that runs it as BACKEND:NAME.
    events = collections.Counter(event.name.split(":")[0] for event in profile.events())
    evidence = {"events": dict(events), "result": result, "backend": dist.get_backend()}
    torch.save(evidence, f"{os.environ['EVIDENCE']}/{dist.get_rank()}.pt")


def weights(model):
    flat = torch.cat([each.detach().flatten() for each in model.parameters()])
    assert not torch.equal(flat, nn.utils.parameters_to_vector(Model().parameters()))
    return flat
