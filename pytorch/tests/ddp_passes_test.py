"""Which backward passes plait.ddp averages, on which threads, and into whose tensors."""

import functools
import os
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from ddp_test import DDP, Layers, ModelTest, inputs_of
from ranks import import_before_forking, is_shared, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint


def in_threads(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        for result in [pool.submit(call) for call in calls]:
            result.result()


def in_child(body):
    """Returns whether a forked child found `body()` true."""
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if body() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


class Passes(ModelTest):
    wrap = DDP

    @on_ranks(2)
    def test_a_further_pass_under_no_sync_stays_on_its_rank(self, rank):
        model = self.wrap(nn.Linear(1, 1, bias=False))
        weight = nn.init.ones_(model.module.weight)
        hidden = model(torch.tensor([1.0 + rank]))
        with model.no_sync():
            # As in PyTorch, the first is a step all the same.
            hidden.backward(retain_graph=True)
            self.assertEqual(weight.grad, 1.5)
            model.zero_grad()
            if rank == 1:
                hidden.backward(retain_graph=True)
            model(hidden).backward()
        self.assertEqual((weight.grad, model.steps), ((2, 6)[rank], 1))

    @on_ranks(2)
    def test_a_second_loss_that_the_output_does_not_show(self, rank):
        model = self.wrap(Layers(), bucket_cap_mb=0)
        for second in (
            lambda layers, x: layers[0](x).square().sum(),
            lambda layers, x: checkpoint(layers[1], x, use_reentrant=True).sum(),
            # The only node of the forward pass is the root of the backward pass.
            lambda layers, x: layers[2].bias.dot(x[0].detach()),
        ):

            def work(model, rank, second=second):
                kept = []

                def use(layers, inputs):
                    kept.append(second(layers, inputs))
                    return layers(inputs)

                model(inputs_of(rank).requires_grad_(), use).sum().backward()
                kept[0].backward()

            self.check_step(model, work)
        self.assertEqual(model.steps, 6)

    @on_ranks(2)
    def test_a_layer_that_the_first_pass_left_out(self, rank):
        def work(model, rank):
            model(inputs_of(rank), lambda layers, x: layers[0](x)).sum().backward()
            getattr(model, "module", model)[1](inputs_of(rank)).sum().backward()

        model = self.wrap(Layers())
        self.check_step(model, work)
        torch.optim.SGD(model.parameters()).step()
        if rank == 0:
            model.module[2](inputs_of(0)).sum().backward()
        self.assertEqual(model.steps, 2)

    @on_ranks(2)
    def test_a_hook_is_not_applied_again_by_a_second_pass(self, rank):
        def summing(state, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future()

        model = self.wrap(Layers(2))
        model.register_comm_hook(None, summing)
        for loss in model(None, lambda layers, _: [each.bias.sum() for each in layers]):
            loss.backward()
        self.assertEqual([each.bias.grad.tolist() for each in model.module], [[2] * 4] * 2)

    @on_ranks(2)
    def test_a_later_forward_pass_under_no_sync_does_not_cancel_the_step(self, rank):
        ddp = self.wrap(Layers())

        def work(model, rank):
            first = model(inputs_of(rank))
            with ddp.no_sync():
                second = model(inputs_of(rank, 1))
            (first + second).sum().backward()

        self.check_step(ddp, work)

    @on_ranks(2)
    def test_a_pass_too_many_is_not_averaged_with_the_next_batch(self, rank):
        model = self.wrap(Layers())
        loss = model(inputs_of(rank)).sum()
        loss.backward(retain_graph=True)
        loss = loss if rank == 1 else model(inputs_of(rank, 1)).sum()
        self.assertRaisesRegex(dist.DistBackendError, "rank 1 is in a further", loss.backward)

    @on_ranks(2)
    def test_micro_batches_on_several_threads(self, rank):
        model = self.wrap(nn.Linear(512, 512, bias=False))
        weight, together = model.module.weight, threading.Barrier(3)
        inputs = torch.full((1, 512), 1.0 + 2 * rank)
        for _ in range(40):
            model.zero_grad()
            with model.no_sync(), weight.register_hook(lambda _: (together.wait(), None)[1]):
                in_threads([model(inputs).sum().backward for _ in range(3)])
            model(inputs).sum().backward()
            self.same(weight.grad, torch.full((512, 512), 8.0))

    @on_ranks(2)
    def test_forward_passes_that_overlap_on_one_rank(self, rank):
        module = Layers()
        module.register_buffer("mark", torch.tensor(rank))
        ddp, together = self.wrap(module), threading.Barrier(2)

        def work(model, rank):
            overlaps = model is ddp and rank == 0

            def use(layers, inputs):
                if overlaps:
                    together.wait()
                return layers(inputs)

            with ddp.no_sync(), ThreadPoolExecutor(2 if overlaps else 1) as pool:
                outputs = list(pool.map(model, [inputs_of(rank)] * 2, [use] * 2))
            (sum(outputs) + model(inputs_of(rank, 1))).sum().backward()

        self.check_step(ddp, work)

    @on_ranks(2)
    def test_steps_on_several_threads_take_turns(self, rank):
        model = self.wrap(nn.Linear(256, 256))

        def batch(value):
            model(torch.full((1, 256), value + 2.0 * rank)).sum().backward()

        for _ in range(20):
            model.zero_grad()
            in_threads([functools.partial(batch, value) for value in (1, 2, 4)])
            self.same(model.module.weight.grad, torch.full((256, 256), 10.0))
        self.assertEqual(model.steps, 60)

    @on_ranks(2)
    def test_a_parameter_that_is_reached_with_no_gradient(self, rank):
        class Blocking(torch.autograd.Function):
            forward = staticmethod(lambda context, tensor: tensor.clone())
            backward = staticmethod(lambda context, gradient: None)

        for finds_unused, expected in ((False, [0.0] * 4), (True, None)):
            model = self.wrap(Layers(1), find_unused_parameters=finds_unused)
            model(None, lambda layers, _: Blocking.apply(layers[0].bias)).sum().backward()
            gradient = model.module[0].bias.grad
            self.assertEqual(None if gradient is None else gradient.tolist(), expected)

    @on_ranks(2)
    def test_an_average_has_no_graph(self, rank):
        model = self.wrap(nn.Linear(1, 1, bias=False))
        nn.init.ones_(model.module.weight)
        with self.assertWarnsRegex(UserWarning, "create_graph"):
            model(torch.tensor([1.0 + rank])).square().backward(create_graph=True)
        self.assertEqual(model.module.weight.grad, 5)
        self.assertFalse(model.module.weight.grad.requires_grad)

    @on_ranks(2)
    def test_a_forked_child_has_its_own_gradients(self, rank):
        model = self.wrap(nn.Linear(1, 1))
        model(torch.tensor([1.0 + 2 * rank])).backward()
        weight = model.module.weight

        def child():
            model.module(torch.tensor([5.0])).backward()
            with self.assertRaisesRegex(RuntimeError, "forked child"):
                model(torch.ones(1)).backward()
            return weight.grad == 7

        self.assertTrue(in_child(child))
        self.assertEqual(weight.grad, 2)


class PassesWithViews(Passes):
    wrap = staticmethod(functools.partial(DDP, gradient_as_bucket_view=True))


class TheProgramsGradients(ModelTest):
    @on_ranks(2)
    def test_a_flat_buffer_gets_the_averages(self, rank):
        module, flat = nn.Linear(2, 1), torch.zeros(3)
        module.weight.grad, module.bias.grad = flat[:2].view(1, 2), flat[2:]
        model = DDP(module)
        for step in range(3):
            flat.zero_()
            model(torch.tensor([2.0 * rank, step])).backward()
            self.assertEqual(flat.tolist(), [1, step, 1])

    @on_ranks(2)
    def test_a_kept_gradient_stays_as_it_was(self, rank):
        model, kept = DDP(nn.Linear(256, 256)), []
        for step in range(3):
            model.zero_grad()
            model(torch.full((256,), 2.0 * rank + step)).sum().backward()
            kept.append(model.module.weight.grad)
        self.assertEqual([each.unique().tolist() for each in kept], [[1], [2], [3]])
        for each in kept:
            self.assertFalse(is_shared(each.data_ptr()))
            self.assertEqual(each.untyped_storage().nbytes(), each.nbytes)

    @on_ranks(2)
    def test_a_hook_reads_a_gradient_that_is_under_way(self, rank):
        model, seen = DDP(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), bucket_cap_mb=0), []
        first, last = model.module
        first.bias.register_hook(lambda _: seen.append(last.bias.grad.item()))
        model(torch.ones(1)).backward(torch.tensor([1.0 + 2 * rank]))
        self.assertEqual((seen, last.bias.grad), ([1 + 2 * rank], 2))

    @on_ranks(2)
    def test_one_that_no_rank_used_is_left_alone(self, rank):
        model = DDP(Layers(2))
        unused = model.module[1].bias
        unused.grad = torch.full((4,), float(rank))
        model(inputs_of(rank), lambda layers, x: layers[0](x)).sum().backward()
        self.assertEqual(unused.grad.tolist(), [rank] * 4)


if __name__ == "__main__":
    import_before_forking()
    unittest.main(warnings="ignore")
