"""Seeded autograd programs that span workers, and can also run in one process as the judge."""

import contextlib
import dataclasses
import random

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from plait import autograd, rpc

WORKERS = 4


class State:
    """What one program keeps on one worker."""

    def __init__(self, seed, worker):
        generator = torch.Generator().manual_seed(seed * WORKERS + worker)
        plain, transposed, hooked, table = (
            torch.randn(2, 2, dtype=torch.double, generator=generator) for _ in range(4)
        )
        self.leaves = [each.requires_grad_() for each in (plain, transposed.t(), hooked, table)]
        self.log = {}
        self.fails = False
        hooked.register_hook(self.clamping("leaf"))

    def note(self, name, value):
        self.log.setdefault(name, []).append(value if value is None else value.detach().clone())

    def clamping(self, name):
        """A hook that gives another result if it sees a gradient in parts."""

        def hook(gradient):
            self.note(name, gradient)
            return None if gradient is None else gradient.clamp(-0.5, 0.5)

        return hook


states = {}


class Noted(torch.autograd.Function):
    """Notes each run of its backward, fails on demand, and gives `ignored` no gradient."""

    @staticmethod
    def forward(ctx, state, name, value, ignored):
        ctx.state, ctx.name = state, name
        return value + ignored

    @staticmethod
    def backward(ctx, gradient):
        if ctx.state.fails:
            raise ValueError("on purpose")
        ctx.state.note(ctx.name, gradient)
        return None, None, gradient, None


def copied(value, is_constant=False):
    """What a message makes of a tensor, in one process."""
    if not isinstance(value, torch.Tensor):
        return value
    if is_constant:
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.clone()


def copied_all(values, is_constant=False):
    if isinstance(values, torch.Tensor):
        return copied(values, is_constant)
    # A tensor that is there twice arrives as one.
    copies = {id(each): copied(each, is_constant) for each in values}
    return [copies[id(each)] for each in values]


def fetch(ref):
    return ref.to_here()


def times_dense(sparse, dense):
    return sparse.to_dense() @ dense


def look_up(rows, table):
    return functional.embedding(torch.tensor(rows), table, sparse=True)


def with_padding(_padding, function, *args):
    return function(*args)


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    is_remote: bool

    def state(self, worker):
        if (self, worker) not in states:
            states.setdefault((self, worker), State(self.seed, worker))
        return states[self, worker]

    def call(self, choices, here, there, function, *args):
        """In a random way, under a random grad mode."""
        way = choices.choice(["sync", "async", "remote", "relayed"])
        third = choices.randrange(WORKERS)
        modes = [torch.no_grad, torch.inference_mode] + [contextlib.nullcontext] * 10
        mode = choices.choice(modes)
        # Small messages overtake a large one.
        padding = choices.choice([0] * 9 + [100_000])
        if there in (here, third):
            way = choices.choice(["sync", "async"])  # An owner's to_here makes no copy.
        if mode is not contextlib.nullcontext and way == "relayed":
            way = "remote"
        if not self.is_remote:
            if mode is contextlib.nullcontext:
                return copied_all(function(*copied_all(args)))
            return copied_all(function(*copied_all(copied_all(args, True))), True)
        call = (there, with_padding, (torch.zeros(padding), function, *args))
        with mode():
            if way == "sync":
                return rpc.rpc_sync(*call)
            if way == "remote":
                return rpc.remote(*call).to_here()
            if way == "relayed":
                return rpc.rpc_sync(third, fetch, (rpc.remote(*call),))
            future = rpc.rpc_async(*call)
        return future.wait()

    def block(self, path, depth, here, *values):
        """A few random steps on 2 x 2 matrices. Many of their results reach no loss."""
        choices, state = random.Random(f"{self.seed} {path}"), self.state(here)
        values = [*values, *state.leaves[:3]]
        for step in range(choices.randint(2, 6)):
            # The latest values are the likeliest, which makes graphs deep.
            a, b = choices.choices(values, range(1, len(values) + 1), k=2)
            if depth and choices.random() < 0.5:
                values += self.remote_step(choices, f"{path}.{step}", depth, here, a, b)
            else:
                values += self.local_step(choices, f"{path}.{step}", state, a, b)
        return [choices.choice(values), values[-1], sum(values[-3:]).tanh()]

    def local_step(self, choices, name, state, a, b):
        def hooked():
            result = a + b
            if result.requires_grad:
                result.register_hook(state.clamping(name))
            return [result]

        def recomputed(a, b):
            state.note(name, None)
            return [a.sin(), (a * b).cos()]

        steps = [
            hooked,
            lambda: [(a @ b).tanh()],
            lambda: [a.sin() + b.detach()],
            lambda: [a.t(), b[:1].expand(2, 2)],
            lambda: list(torch.stack([a, b]).unbind()),
            lambda: [Noted.apply(state, name, a, b)],
            lambda: checkpoint(recomputed, a, b, use_reentrant=False, preserve_rng_state=False),
        ]
        return choices.choice(steps)()

    def remote_step(self, choices, name, depth, here, a, b):
        there = choices.randrange(WORKERS)

        def call(*call):
            return self.call(choices, here, there, *call)

        def in_place():
            result = call(torch.relu_, a * 1)
            return [result if result.is_leaf else result.mul_(2)]

        def sparse():
            layout = choices.choice([torch.sparse_coo, torch.sparse_csr])
            return [call(times_dense, a.exp().to_sparse(layout=layout), b).tanh()]

        steps = [
            in_place,
            sparse,
            lambda: [call(look_up, choices.choices([0, 1], k=2), self.state(here).leaves[3])],
            *[lambda: call(self.block, name, depth - 1, there, a, b)] * 5,
        ]
        return choices.choice(steps)()

    def gradients(self, worker, context):
        leaves = self.state(worker).leaves
        if not self.is_remote:
            return [each.grad for each in leaves]
        return list(map(autograd.get_gradients(context).get, leaves))

    def prepare(self, worker, context, fails):
        """Also forgets the passes so far, since one that failed leaves any part of its work."""
        self.state(worker).fails = fails
        self.state(worker).log.clear()
        for gradient in self.gradients(worker, context):
            if gradient is not None:
                gradient.zero_()

    def report(self, worker, context):
        gradients = self.gradients(worker, context)
        log = states.pop((self, worker)).log
        forms = [
            each if each is None else -1 if each.is_sparse else each.stride() for each in gradients
        ]
        values = [each if each is None else each.to_dense() for each in gradients]
        return {"gradients": values, "forms": forms, "log": log}

    def everywhere(self, method, *args):
        if not self.is_remote:
            return [method(worker, *args) for worker in range(WORKERS)]
        futures = [rpc.rpc_async(worker, method, (worker, *args)) for worker in range(WORKERS)]
        return torch.futures.wait_all(futures)

    def has_failed(self, context, losses, retain_graph):
        try:
            if self.is_remote:
                autograd.backward(context, losses, retain_graph)
            else:
                torch.autograd.backward(losses, retain_graph=retain_graph)
        except (RuntimeError, ValueError) as error:
            if "on purpose" not in str(error):
                raise
            return True
        finally:
            if not self.is_remote:
                self.everywhere(self.separate_gradients)
        return False

    def separate_gradients(self, worker):
        """PyTorch can leave two leaves' `.grad` on one memory, and its next pass adds to both."""
        for leaf in self.state(worker).leaves:
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def observe(self):
        """Runs the program from worker 0, and returns all that it can see."""
        choices = random.Random(self.seed)
        with autograd.context() if self.is_remote else contextlib.nullcontext() as context:
            outputs = self.block("", choices.randint(1, 3), 0)
            losses = [(each * self.state(0).leaves[0]).sum() for each in outputs]
            seen = {"outputs": [each.detach() for each in outputs]}
            seen["requires_grad"] = [each.requires_grad for each in outputs]
            if choices.random() < 0.2:
                self.everywhere(self.prepare, context, True)
                seen["failed"] = self.has_failed(context, losses, True)
                self.everywhere(self.prepare, context, False)
                seen["failed again"] = self.has_failed(context, losses, True)
            for left in reversed(range(choices.choice([1, 1, 2, 3]))):
                chosen = choices.sample(losses, choices.randint(1, 3))
                seen[f"pass {left} failed"] = self.has_failed(context, chosen, left != 0)
            seen["workers"] = self.everywhere(self.report, context)
        return seen
