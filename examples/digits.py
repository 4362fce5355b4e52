"""Trains a classifier of handwritten digits, with each rank on its share of every batch.

    torchrun --nproc-per-node=2 examples/digits.py
    plait run -n 3 --restart=100 -- python examples/digits.py --epochs=1000

Under `plait run`, kill any rank: the others train on, and take in its replacement.

The data comes with scikit-learn: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
Digits", UCI Machine Learning Repository, 1998.
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from plait.ddp import DistributedDataParallel, heal

BATCH = 48
HELD_OUT = 357


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--min-size", type=int, default=1, help="pause with fewer ranks than this")
    options = parser.parse_args()

    dist.init_process_group("plait")
    # The same on every rank, so that they shuffle alike.
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    held_out, training = torch.randperm(len(labels)).tensor_split([HELD_OUT])

    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    epochs = [training[torch.randperm(len(training))].split(BATCH) for _ in range(options.epochs)]
    per_epoch = len(epochs[0])
    for step in heal(model, optimizer, steps=len(epochs) * per_epoch, min_size=options.min_size):
        with step:
            epoch, index = divmod(step.number, per_epoch)
            batch = epochs[epoch][index]
            share = batch[step.rank :: step.size]
            optimizer.zero_grad()
            # So that the average over the ranks is the batch's mean, even of unequal shares.
            loss = nn.functional.cross_entropy(model(images[share]), labels[share], reduction="sum")
            (loss * step.size / len(batch)).backward()
            optimizer.step()
            if step.rank == 0 and index == per_epoch - 1:
                with torch.no_grad():
                    right = model.module(images[held_out]).argmax(1) == labels[held_out]
                result = f"held-out accuracy {right.float().mean():.1%} on {step.size} ranks"
                print(f"epoch {epoch + 1}: {result}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
