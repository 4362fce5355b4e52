"""Under torchrun: each of PyTorch's parallelisms must train as one process does.

parallelisms.py CHECKPOINT_DIRECTORY [DEVICE]
"""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import plait

STEPS = 5
DEVICE = torch.device(sys.argv[2] if len(sys.argv) > 2 else "cpu")
loss_of = nn.functional.mse_loss


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6)).to(DEVICE, torch.double)


def train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        batch = torch.randn(12, 14, generator=generator, dtype=torch.double).to(DEVICE)
        backward(*(part.contiguous() for part in batch.split([8, 6], 1)))
        optimizer.step()
    return model


def on_whole(model):
    return lambda inputs, targets: loss_of(model(inputs), targets).backward()


def on_slice(model):
    return lambda *batch: on_whole(model)(*(each.chunk(size)[rank] for each in batch))


def expect_same(name, model, reference):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if isinstance(actual, DTensor) else actual
        torch.testing.assert_close(whole, expected, rtol=0, atol=1e-12)
    print(f"{name} matches on {dist.get_backend()}, over {plait.plugin()}", flush=True)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(DEVICE.type, (size,))
alone = new_model()
train(alone, on_whole(alone))

ddp = nn.parallel.DistributedDataParallel(new_model(seed=rank), bucket_cap_mb=0.0005)
expect_same("DDP", train(ddp, on_slice(ddp)), alone)

sharded = new_model()
for module in (sharded[0], sharded[2], sharded):
    # A factor that is not the size takes PREMUL_SUM.
    fully_shard(module, mesh=mesh).set_gradient_divide_factor(4 * size)
train(
    sharded,
    lambda x, y: (4 * loss_of(sharded(x.chunk(size)[rank]), y.chunk(size)[rank])).backward(),
)
expect_same("FSDP2", sharded, alone)

split = parallelize_module(new_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
expect_same("tensor parallelism", train(split, on_whole(split)), alone)

part = slice(0, 2) if rank == 0 else slice(2, 3)
stage = copy.deepcopy(new_model()[part])
schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, DEVICE), 3, loss_fn=loss_of)
train(stage, lambda x, y: schedule.step(x) if rank == 0 else schedule.step(target=y))
expect_same("pipelining", stage, alone[part])

checkpoint.save(get_model_state_dict(sharded), checkpoint_id=sys.argv[1])
restored = new_model(seed=7)
checkpoint.load(restored.state_dict(), checkpoint_id=sys.argv[1])
expect_same("checkpoint", restored, alone)
dist.destroy_process_group()
