"""Random calls, on Plait and on PyTorch's Gloo backend. Both give the same values.

PLAIT_TEST_PROGRAMS in the environment is how many to try.
"""

import os
import random
import signal
import unittest

import torch
import torch.distributed as dist
from ranks import RanksTest, on_ranks

SIZE = 3
SEEDS = int(os.environ.get("PLAIT_TEST_PROGRAMS", "300"))
FLOATS = (torch.half, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
SHAPES = ((), (1,), (5,), (2, 3), (3, 1, 4), (70, 300))


def with_gaps(values):
    return torch.empty(*values.shape, 2, dtype=values.dtype)[..., 1].copy_(values)


def transposed(values):
    return values.transpose(0, -1).contiguous().transpose(0, -1) if values.dim() else values


def negated(values):
    return torch._neg_view(-values) if values.dtype != torch.bool else values


def guarded(values):
    return torch.nn.Parameter(values) if values.is_floating_point() else values


def lazily_cloned(values):
    return values._lazy_clone()


LAYOUTS = (torch.clone, with_gaps, transposed, negated, guarded, lazily_cloned)


class Call:
    """The same on every rank, but for the values and their layouts."""

    def __init__(self, seed, rank, group, layouts):
        self.common = random.Random(seed)
        self.own = random.Random(f"{seed} {rank}")
        self.values = torch.Generator().manual_seed(seed * SIZE + rank)
        self.rank, self.layouts = rank, layouts
        self.dtype = self.common.choice((*FLOATS, *INTEGERS, torch.bool, torch.complex64))
        self.shape = self.common.choice(SHAPES)
        self.root = self.common.randrange(SIZE)
        self.options = {"group": group, "async_op": self.common.random() < 0.5}
        names = ["SUM"]
        if not self.dtype.is_complex:
            names += ["PRODUCT", "MIN", "MAX"]
        if self.dtype in INTEGERS:
            names += ["BAND", "BOR", "BXOR"]
        self.op = getattr(dist.ReduceOp, self.common.choice(names))
        self.name = self.common.choice([name for name in dir(self) if name.startswith("do_")])

    def __str__(self):
        return f"{self.name} of {self.dtype} {self.shape}, {self.op}, root {self.root}"

    def tensor(self, *rows):
        """Small whole numbers, which every type reduces exactly in any order."""
        shape = (*rows, *self.shape) if rows else self.shape
        values = torch.randint(-3, 4, shape, generator=self.values).to(self.dtype)
        return self.own.choice(self.layouts)(values * (1 + 2j) if values.is_complex() else values)

    def tensors(self):
        return [self.tensor() for _ in range(SIZE)]

    def run(self, function, *arguments):
        work = function(*arguments, **self.options)
        if work is not None:
            work.wait()

    def do_all_reduce(self):
        self.run(dist.all_reduce, tensor := self.tensor(), self.op)
        return [tensor]

    def do_reduce(self):
        self.run(dist.reduce, tensor := self.tensor(), self.root, self.op)
        # Gloo uses the other ranks' tensors as scratch.
        return [tensor] if self.rank == self.root else []

    def do_broadcast(self):
        self.run(dist.broadcast, tensor := self.tensor(), self.root)
        return [tensor]

    def do_all_gather(self):
        self.run(dist.all_gather, outputs := self.tensors(), tensor := self.tensor())
        return [*outputs, tensor]

    def do_all_gather_single(self):
        self.run(dist.all_gather_single, whole := self.tensor(2 * SIZE), tensor := self.tensor(2))
        return [whole, tensor]

    def do_gather(self):
        if self.dtype.is_complex:
            return []  # Gloo cannot.
        outputs = self.tensors() if self.rank == self.root else []
        self.run(dist.gather, tensor := self.tensor(), outputs, self.root)
        return [*outputs, tensor]

    def do_scatter(self):
        inputs = self.tensors() if self.rank == self.root else []
        self.run(dist.scatter, tensor := self.tensor(), inputs, self.root)
        return [*inputs, tensor]

    def do_reduce_scatter_single(self):
        tensors = [self.tensor(2), self.tensor(2 * SIZE)]
        self.run(dist.reduce_scatter_single, *tensors, self.op)
        return tensors

    def do_all_to_all_single(self):
        rows = [[self.common.randrange(3) for _ in range(SIZE)] for _ in range(SIZE)]
        splits = [row[self.rank] for row in rows], rows[self.rank]
        tensors = [self.tensor(sum(each)) for each in splits]
        self.run(dist.all_to_all_single, *tensors, *splits)
        return tensors

    def do_exchange(self):
        group, tag = self.options["group"], self.common.randrange(9)
        sent, received = self.tensor(), self.tensor()
        work = dist.isend(sent, (self.rank + 1) % SIZE, group, tag)
        dist.recv(received, (self.rank - 1) % SIZE, group, tag)
        work.wait()
        return [sent, received]


class BesideGloo(RanksTest):
    @on_ranks(SIZE)
    def test_random_calls(self, rank):
        gloo = dist.new_group(backend="gloo")
        for seed in range(SEEDS):
            signal.alarm(100)
            # Gloo mistreats most layouts, so it gets the same values in plain tensors.
            judge = Call(seed, rank, gloo, [torch.clone])
            call = Call(seed, rank, None, LAYOUTS)
            results = [getattr(each, each.name)() for each in (call, judge)]
            for own, theirs in zip(*results, strict=True):
                self.assertTrue(torch.equal(own, theirs), f"seed {seed}, {call}: {own}, {theirs}")


if __name__ == "__main__":
    unittest.main()
