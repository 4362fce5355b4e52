import os

import experiment
import torch
import torch.distributed as dist


def work(rank):
    dist.init_process_group(
        "gloo", f"file://{os.environ['EVIDENCE']}/store", rank=rank, world_size=2
    )
    profile = experiment.start_recording()
    model = torch.nn.parallel.DistributedDataParallel(experiment.Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in experiment.own_batches():
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    experiment.save_evidence(profile, experiment.weights(model))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
