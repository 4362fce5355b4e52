"""Training programs, drawn from a seed. Each one works under PyTorch's own DDP."""

import collections
import dataclasses
import random
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: torch.Tensor
    second: torch.Tensor


# How a model returns its two results, and how the program gets them back.
VISIBLE_OUTPUTS = {
    "tuple": (lambda a, b: (a, b), list),
    "nested": (lambda a, b: {"a": [a, None], "b": (3, b)}, lambda r: [r["a"][0], r["b"][1]]),
    "named": (Pair, list),
    "dataclass": (Record, lambda r: [r.first, r.second]),
}
HIDDEN_OUTPUTS = {
    "object": (lambda a, b: types.SimpleNamespace(a=a, b=b), lambda r: [r.a, r.b]),
    "closure": (lambda a, b: lambda: [a, b], lambda r: r()),
    "distribution": (
        lambda a, b: (a, torch.distributions.Categorical(logits=b)),
        lambda r: [r[0], r[1].logits],
    ),
}
OUTPUTS = VISIBLE_OUTPUTS | HIDDEN_OUTPUTS

LAYERS = ("linear", "norm", "convolution", "sparse", "tied", "frozen", "checkpoint", "reentrant")
ONE_PASS = ("sum", "two forwards", "gradient penalty", "under no_sync")
TWO_PASSES = ("each loss", "each loss in a thread", "inputs", "second without the wrapper")
HOOKS = ("clamp incoming", "watch accumulated", "clamp accumulated", "scale at the accumulator")


@dataclasses.dataclass(frozen=True)
class Step:
    clear: str
    evaluate: str
    micro_batches: tuple  # Under no_sync, for each rank.
    in_threads: bool
    backward: str
    branches: tuple  # For each rank: whether it uses the optional layer.
    afterwards: tuple


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    dtype: torch.dtype
    width: int
    towers: tuple
    output: str
    arguments: dict
    has_comm_hook: bool
    hooks: tuple
    preset: str
    optimizer: str
    steps: tuple
    join: str
    uneven_batches: tuple
    divides_by_size: bool


def some(draw, choices, chance):
    return tuple(each for each in choices if draw.random() < chance)


def generate_step(draw, size, finds_unused, layers, hooks):
    styles = list(ONE_PASS if finds_unused else ONE_PASS + TWO_PASSES)
    if "reentrant" in layers:
        styles = [each for each in styles if each in ("sum", "each loss", "under no_sync")]
    if "sparse" in layers:
        styles = [each for each in styles if each != "gradient penalty"]
    # There, PyTorch's second broadcast of buffers spoils what the first forward pass has saved.
    if "norm" in layers and torch.__version__ < "2.14":
        styles = [each for each in styles if each != "two forwards"]
    # Such a hook's effect depends on the order in which gradients are added and averaged.
    is_order_free = "clamp accumulated" not in hooks and "scale at the accumulator" not in hooks
    if not is_order_free:
        styles = [each for each in styles if each != "each loss in a thread"]
    backward = draw.choice(styles)
    # The first of two passes averages all that has accumulated. PyTorch's waits for the second.
    may_carry = is_order_free or backward in ONE_PASS
    accumulates = may_carry and draw.random() < 0.5
    return Step(
        clear=draw.choice(["to none", "to none", "in place"] + ["no"] * may_carry),
        evaluate=draw.choice(["", "", "", "no_grad", "inference_mode", "with a graph"]),
        micro_batches=tuple(draw.randint(1, 3) * accumulates for _ in range(size)),
        in_threads=is_order_free and draw.random() < 0.4,
        backward=backward,
        branches=tuple(not finds_unused or draw.random() < 0.5 for _ in range(size)),
        afterwards=some(draw, ("keep", "clip", "weight penalty", "pass on one rank"), 0.2)
        + some(draw, ["fork"], 0.03),
    )


def generate(seed, size):
    draw = random.Random(seed)
    finds_unused = draw.random() < 0.3
    # PyTorch's search for unused parameters cannot see into a reentrant checkpoint.
    kinds = [each for each in LAYERS if not (finds_unused and each == "reentrant")]
    towers = tuple(tuple(draw.choices(kinds, k=draw.randint(0, 2))) for _ in range(2))
    layers = towers[0] + towers[1]
    hooks = some(draw, HOOKS, 0.2)
    is_sparse = "sparse" in layers
    return Program(
        seed=seed,
        dtype=draw.choice([torch.float32, torch.float64, torch.float64]),
        # The widest has gradients that are computed in their buckets.
        width=draw.choice([4, 4, 6, 6, 128]),
        towers=towers,
        output=draw.choice(list(VISIBLE_OUTPUTS if finds_unused else OUTPUTS)),
        arguments={
            "find_unused_parameters": finds_unused,
            "gradient_as_bucket_view": draw.random() < 0.3,
            "broadcast_buffers": draw.choice([True, True, False]),
            "bucket_cap_mb": draw.choice([None, 1e-5, 1e-3]),
        },
        has_comm_hook=not is_sparse and draw.random() < 0.15,
        hooks=hooks,
        preset=draw.choice(["", "", "flat", "random", "strided"]),
        optimizer=draw.choice(["plain", "momentum"] + ["adam"] * (not is_sparse)),
        steps=tuple(
            generate_step(draw, size, finds_unused, layers, hooks)
            for _ in range(draw.randint(2, 4))
        ),
        join="" if is_sparse else draw.choice([""] * 8 + ["method", "class"]),
        uneven_batches=tuple(draw.randint(0, 2) for _ in range(size)),
        divides_by_size=draw.random() < 0.5,
    )


class Layer(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.kind = kind
        if kind == "norm":
            self.inner = nn.BatchNorm1d(width, eps=0.1)
        elif kind == "convolution":
            self.inner = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        elif kind == "sparse":
            self.inner = nn.Embedding(7, width, sparse=True)
        else:
            self.inner = nn.Linear(width, width).requires_grad_(kind != "frozen")
        if kind == "tied":
            self.twin = nn.Linear(width, width)
            self.twin.weight = self.inner.weight

    def forward(self, inputs, rows):
        if self.kind == "convolution":
            return self.inner(inputs.view(len(inputs), 2, 1, -1)).reshape(inputs.shape)
        if self.kind == "sparse":
            return inputs * self.inner(rows)
        if self.kind == "tied":
            return self.twin(self.inner(inputs).tanh())
        if self.kind in ("checkpoint", "reentrant"):
            return checkpoint(self.inner, inputs, use_reentrant=self.kind == "reentrant")
        return self.inner(inputs)


class Tower(nn.Module):
    def __init__(self, kinds, width):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.layers = nn.ModuleList(Layer(kind, width) for kind in kinds)
        self.optional = nn.Linear(width, width)

    def forward(self, inputs, rows, branches):
        inputs = self.first(inputs)
        for layer in self.layers:
            inputs = layer(inputs.tanh(), rows)
        return self.optional(inputs) if branches else inputs


class Model(nn.ModuleList):
    """Two towers that share nothing, so that each can have a backward pass of its own."""

    def __init__(self, program):
        super().__init__(Tower(kinds, program.width) for kinds in program.towers)
        self.pack, self.unpack = OUTPUTS[program.output]
        self.to(program.dtype)

    def forward(self, *batch):
        return self.pack(*(tower(*batch) for tower in self))
