"""Generated programs see the same under plait.ddp as under PyTorch's DDP on Gloo.

PLAIT_TEST_PROGRAMS is how many to run, and PLAIT_TEST_SEED is the first one's seed.
"""

import contextlib
import functools
import os
import pickle
import pprint
import signal
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from ddp_programs import TWO_PASSES, Model, generate
from ranks import RanksTest, import_before_forking, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join

import plait.ddp

COUNT = int(os.environ.get("PLAIT_TEST_PROGRAMS", 120))
FIRST_SEED = int(os.environ.get("PLAIT_TEST_SEED", 0))
OPTIMIZERS = {
    "plain": functools.partial(torch.optim.SGD, lr=0.05),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    # The usual epsilon would magnify the rounding of a gradient that is nearly zero.
    "adam": functools.partial(torch.optim.AdamW, lr=0.01, eps=0.01),
}


def in_threads(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        for result in [pool.submit(call) for call in calls]:
            result.result()


def values_of(tensor):
    return None if tensor is None else tensor.detach().to_dense().clone()


class Run:
    """One program under one wrapper. `seen` is all that it has observed."""

    def __init__(self, program, wrap, group):
        self.program, self.rank = program, group.rank()
        self.seen, self.kept, self.hooks_saw = [], [], {}
        torch.manual_seed(program.seed * 8 + self.rank)
        # Checkpoints save and restore the default generator, also on several threads at once.
        self.generator = torch.Generator().manual_seed(program.seed * 8 + self.rank)
        self.module = Model(program)
        self.trained = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        tables = [each.weight for each in self.module.modules() if isinstance(each, nn.Embedding)]
        self.dense = [p for p in self.trained.values() if not any(p is each for each in tables)]
        # Which memory a view has, and for how long, is the wrapper's choice.
        self.owns_gradients = not program.arguments["gradient_as_bucket_view"]
        self.preset()
        self.model = wrap(self.module, process_group=group, **program.arguments)
        if program.has_comm_hook:
            self.model.register_comm_hook(group, allreduce_hook)
        self.add_hooks()
        self.optimizer = OPTIMIZERS[program.optimizer](self.trained.values())
        for step in program.steps:
            self.step(step)
        if program.join:
            self.join()

    def preset(self):
        if self.program.preset == "flat":
            sizes = [each.numel() for each in self.dense]
            self.kept.append(torch.zeros(sum(sizes), dtype=self.program.dtype))
            for each, part in zip(self.dense, self.kept[0].split(sizes), strict=True):
                each.grad = part.view_as(each)
        for each in self.dense:
            if self.program.preset == "random":
                each.grad = torch.randn_like(each)
            elif self.program.preset == "strided":
                each.grad = torch.randn(*each.shape, 2, dtype=each.dtype)[..., 0]

    def add_hooks(self):
        hooks, self.accumulators = self.program.hooks, []
        for number, each in enumerate(self.dense[::2]):
            if "clamp incoming" in hooks:
                each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
            if "watch accumulated" in hooks:
                each.register_post_accumulate_grad_hook(functools.partial(self.watch, number))
            if "clamp accumulated" in hooks:
                each.register_post_accumulate_grad_hook(self.clamp)
            # It comes after the wrapper's own hook, when a view is already under way.
            if "scale at the accumulator" in hooks and self.owns_gradients:
                self.accumulators.append(torch.autograd.graph.get_gradient_edge(each).node)
                self.accumulators[-1].register_hook(functools.partial(self.scale, each))

    def watch(self, number, parameter):
        self.hooks_saw[number] = values_of(parameter.grad)

    def clamp(self, parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    def scale(self, parameter, *_):
        parameter.grad.mul_(0.5)

    def see(self, what, value):
        self.seen.append((what, value))

    def gradients(self):
        return {name: values_of(each.grad) for name, each in self.trained.items()}

    def see_gradients(self, when):
        self.see(f"gradients {when}", self.gradients())
        if not self.owns_gradients:
            return
        forms = {}
        for name, each in self.trained.items():
            if (grad := each.grad) is not None:
                is_kept = any(grad is held for held in self.kept)
                strides = () if grad.is_sparse else grad.stride()
                forms[name] = [grad.is_sparse, is_kept, *strides]
        self.see(f"the gradients' forms {when}", forms)
        self.see(f"kept gradients {when}", [values_of(each) for each in self.kept])

    def see_model(self):
        self.see("the model", {k: v.clone() for k, v in self.module.state_dict().items()})

    def batch(self, branches=True):
        inputs = torch.randn(3, self.program.width, generator=self.generator)
        rows = torch.randint(7, (3,), generator=self.generator)
        return inputs.to(self.program.dtype).requires_grad_(), rows, branches

    def losses(self, batch):
        results = self.module.unpack(self.model(*batch))
        self.see("outputs", [values_of(each) for each in results])
        return [each.sin().mean() for each in results]

    def evaluate(self, mode):
        context = contextlib.nullcontext if mode == "with a graph" else getattr(torch, mode)
        self.model.eval()
        with context():
            self.losses(self.batch())
        self.model.train()

    def accumulate(self, step):
        with self.model.no_sync():
            count, branches = step.micro_batches[self.rank], step.branches[-1 - self.rank]
            passes = [sum(self.losses(self.batch(branches))).backward for _ in range(count)]
            if step.in_threads:
                return in_threads(passes)
            for backward in passes:
                backward()

    def backward(self, style, branches):
        batch = self.batch(branches)
        first, second = self.losses(batch)
        if style == "two forwards":
            first = first + sum(self.losses(self.batch(branches)))
        elif style == "gradient penalty":
            (slope,) = torch.autograd.grad(first, batch[0], create_graph=True)
            first = first + slope.square().sum()

        if style == "each loss in a thread":
            in_threads([first.backward, second.backward])
        elif style == "inputs":
            for tower in self.module:
                chosen = [each for each in tower.parameters() if each.requires_grad]
                (first + second).backward(inputs=chosen, retain_graph=True)
        elif style in TWO_PASSES:
            first.backward()
            (second if style == "each loss" else self.module[1](*batch).mean()).backward()
        else:
            with self.model.no_sync() if style == "under no_sync" else contextlib.nullcontext():
                (first + second).backward()
        self.see("the input's gradient", values_of(batch[0].grad))

    def fork(self):
        """The child reads its gradients only once the parent has changed its own."""
        (to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.read(to_child, 1)
                with open(from_child, "wb") as pipe:
                    found = {k: v.numpy() for k, v in self.gradients().items() if v is not None}
                    pickle.dump(found, pipe)
                    self.module.zero_grad(set_to_none=False)
                    self.module[0](*self.batch()).sum().backward()
                os._exit(0)
            finally:
                os._exit(1)
        os.close(from_child)
        for each in self.dense:
            if each.grad is not None:
                each.grad.mul_(0.5)
        os.write(from_parent, b"!")
        with open(to_parent, "rb") as pipe:
            self.see("a child's gradients", pickle.load(pipe))
        self.see("a child's status", os.waitpid(child, 0)[1])
        os.close(to_child)
        os.close(from_parent)

    def afterwards(self, action):
        if action == "keep" and self.owns_gradients:
            self.kept += [each.grad for each in self.trained.values() if each.grad is not None]
        elif action == "clip":
            nn.utils.clip_grad_norm_(self.dense, 0.1)
        elif action == "weight penalty":
            sum(tower.first.weight.square().mean() for tower in self.module).backward()
        elif action == "pass on one rank" and self.rank == 0:
            self.module[0](*self.batch(False)).mean().backward()
        elif action == "fork":
            self.fork()

    def clear(self, how):
        if how == "to none":
            self.optimizer.zero_grad()
        for each in self.trained.values():
            if each.grad is not None and how == "in place":
                each.grad.zero_()

    def step(self, step):
        self.clear(step.clear)
        # After a forward pass with a graph, PyTorch's would average a first micro-batch's pass.
        accumulates = step.micro_batches[self.rank] != 0
        if step.evaluate and not (accumulates and step.evaluate == "with a graph"):
            self.evaluate(step.evaluate)
        if accumulates:
            self.accumulate(step)
            self.see_gradients("under no_sync")
        self.hooks_saw.clear()
        self.backward(step.backward, step.branches[self.rank])
        # In a second pass, a hook sees the average of whatever any rank had in the first.
        has_earlier = step.clear == "no" or accumulates or step.backward == "each loss in a thread"
        if not (has_earlier and step.backward in TWO_PASSES):
            self.see("hooks", dict(self.hooks_saw))
        self.see_gradients("after the backward pass")
        for action in step.afterwards:
            self.afterwards(action)
            self.see_gradients(f"after {action}")
        self.optimizer.step()
        self.see_model()

    def join(self):
        arguments = {"divide_by_initial_world_size": self.program.divides_by_size}
        is_method = self.program.join == "method"
        # PyTorch's follows a step for each forward pass, and Plait's under Join a pass for each.
        style = self.program.steps[0].backward
        style = style if is_method and style != "two forwards" else "sum"
        with self.model.join(**arguments) if is_method else Join([self.model], **arguments):
            for _ in range(self.program.uneven_batches[self.rank]):
                self.clear("to none")
                self.backward(style, True)
                self.optimizer.step()
        self.see_gradients("after joining")
        self.see_model()


class Differential(RanksTest):
    def check(self, program, gloo):
        expected = Run(program, nn.parallel.DistributedDataParallel, gloo).seen
        actual = Run(program, plait.ddp.DistributedDataParallel, dist.group.WORLD).seen
        tolerance = 1e-4 if program.dtype == torch.float32 else 1e-10
        for number, ((what, ours), (_, theirs)) in enumerate(zip(actual, expected, strict=True)):
            name = f"observation {number}, of {what}: {{}}"
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance, msg=name.format
            )

    def check_seeds(self, size):
        """Every third program runs on three ranks, and the others on two."""
        gloo = dist.new_group(backend="gloo")
        for seed in range(FIRST_SEED, FIRST_SEED + COUNT):
            if size != (3 if seed % 3 == 0 else 2):
                continue
            signal.alarm(100)
            # Each time, since PyTorch's Join resets it.
            warnings.simplefilter("ignore")
            program = generate(seed, size)
            try:
                self.check(program, gloo)
            except Exception as error:
                raise AssertionError(
                    f"PLAIT_TEST_SEED={seed}\n{pprint.pformat(program)}"
                ) from error
        dist.barrier()

    @on_ranks(2)
    def test_on_two_ranks(self, rank):
        self.check_seeds(2)

    @on_ranks(3)
    def test_on_three_ranks(self, rank):
        self.check_seeds(3)


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
