"""Trains with each stage of ZeRO."""

import deepspeed
import experiment
import torch


def train(stage):
    model = experiment.Model()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 500,
            "allgather_bucket_size": 500,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in experiment.own_batches():
        engine.backward(engine(**batch)["loss"])
        engine.step()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return experiment.weights(model)


deepspeed.init_distributed()
profile = experiment.start_recording()
experiment.save_evidence(profile, [train(stage) for stage in range(4)])
