"""Gradient views are computed in their buckets, and no tensor that was taken for one is harmed."""

import functools
import unittest

import torch
from ddp_test import Layers, ModelTest
from ranks import import_before_forking, on_ranks
from torch import nn

from plait.ddp import DistributedDataParallel

DDP = functools.partial(DistributedDataParallel, gradient_as_bucket_view=True)
WIDTH = 128


def wide_layers():
    """Its last layer's sizes are odd, and one bucket has them all."""
    layers = [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)]
    return Layers(0).extend(layers)


def batch(rank, rows=4):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rank))


class Product(torch.autograd.Function):
    """`backward(gradient, inputs, weight)` is the test's."""

    @staticmethod
    def forward(context, inputs, weight, backward):
        context.saved = backward, inputs.detach(), weight.detach()
        return inputs * weight

    @staticmethod
    def backward(context, gradient):
        backward, inputs, weight = context.saved
        return *backward(gradient, inputs, weight), None


class BucketAllocator(ModelTest):
    def step(self, model, rows=(4, 4), use=None):
        """Returns whether the middle layer's gradient was computed where its average now is."""
        weight, computed_at = model.module[1].weight, []

        def work(model, rank):
            model(batch(rank, rows[rank]), use).square().mean().backward()

        def note(gradient):
            computed_at.append(None if gradient is None else gradient.data_ptr())

        with weight.register_hook(note):
            self.check_step(model, work)
        return weight.grad is not None and computed_at == [weight.grad.data_ptr()]

    def settle(self, model, **arguments):
        self.assertFalse(self.step(model, **arguments))
        self.assertTrue(self.step(model, **arguments))

    @on_ranks(2)
    def test_from_the_second_step_even_beside_an_activation_of_its_size(self, rank):
        for rows in (4, WIDTH):
            model = DDP(wide_layers())
            self.settle(model, rows=(rows, rows))
            self.assertTrue(all(self.step(model, (rows, rows)) for _ in range(3)))

    @on_ranks(2)
    def test_an_activation_takes_its_place_on_one_rank(self, rank):
        model = DDP(wide_layers(), bucket_cap_mb=0)
        self.settle(model)
        self.assertEqual(self.step(model, (WIDTH, 4)), rank == 1)
        lent = [self.step(model) for _ in range(10)]
        self.assertEqual([lent[0], lent[-1]], [rank == 1, True])

    @on_ranks(2)
    def test_a_hook_keeps_the_local_gradient(self, rank):
        for alias in (lambda gradient: gradient, torch.Tensor.detach, lambda each: each._base):
            model = DDP(wide_layers())
            self.settle(model)
            kept = []

            def keep(gradient, alias=alias, kept=kept):
                kept.append((alias(gradient), alias(gradient).clone()))

            model.module[1].weight.register_hook(keep)
            for _ in range(3):
                self.assertFalse(self.step(model))
            self.assertEqual(len(kept), 3)
            for held, copied in kept:
                self.same(held, copied)
            # The first keeps a model's old buckets, and no second set may join them.
            other = DDP(wide_layers())
            self.assertFalse(any(self.step(other) for _ in range(2)))
            kept.clear()
            self.assertTrue(self.step(other))

    @on_ranks(2)
    def test_a_hook_reads_the_last_steps_gradient(self, rank):
        model = DDP(wide_layers())
        self.settle(model)
        weight, seen = model.module[1].weight, []
        for alias in (lambda gradient: gradient, torch.Tensor.detach):
            last, copied = alias(weight.grad), weight.grad.clone()
            with weight.register_hook(lambda _, a=last, b=copied: seen.append(a.equal(b))):
                self.step(model)
        self.assertEqual(seen, [True, True])

    @on_ranks(1)
    def test_a_parameter_that_has_grown_is_not_allocated_in_its_bucket(self, rank):
        model = DDP(Layers(0).append(nn.Linear(WIDTH, WIDTH, bias=False)))
        weight, computed_at = model.module[0].weight, []

        def noting(gradient, inputs, weight):
            computed_at.append((result := torch.empty_like(weight)).data_ptr())
            return None, result

        def backward(rows):
            model.zero_grad()
            model(batch(rank))
            weight.data = torch.ones(rows, WIDTH)
            Product.apply(torch.ones(1), weight, noting).sum().backward()

        for _ in range(2):
            backward(WIDTH)
        self.assertEqual(computed_at[1], weight.grad.data_ptr())
        self.assertRaises(RuntimeError, backward, 2 * WIDTH)
        self.assertNotEqual(computed_at[2], computed_at[1])

    def check_product(self, odd_backward):
        def through(backward):
            return lambda layers, x: Product.apply(layers[0](x), layers[1].weight, backward)

        def plain(gradient, inputs, weight):
            of_weight = gradient * inputs
            return gradient * weight, of_weight

        model = DDP(wide_layers(), bucket_cap_mb=0, find_unused_parameters=True)
        self.settle(model, rows=(WIDTH, WIDTH), use=through(plain))
        self.assertFalse(self.step(model, (WIDTH, WIDTH), through(odd_backward)))

    @on_ranks(2)
    def test_the_rest_of_the_pass_shares_it(self, rank):
        def shared(gradient, inputs, weight):
            both = gradient * inputs
            return both.detach(), both.detach()

        self.check_product(shared)

    @on_ranks(2)
    def test_a_parameter_gets_no_gradient_after_all(self, rank):
        kept = []

        def keeping(gradient, inputs, weight):
            kept.append(torch.full_like(weight, 7))
            return gradient * weight, None

        self.check_product(keeping)
        self.assertTrue(kept and all((each == 7).all() for each in kept))

    @on_ranks(2)
    def test_a_gradient_that_is_asked_for_is_the_callers(self, rank):
        model = DDP(wide_layers())
        self.settle(model)
        weight = model.module[1].weight
        place = weight.grad.data_ptr()
        model.zero_grad()
        (gradient,) = torch.autograd.grad(model.module(batch(rank)).sum(), weight)
        self.assertNotEqual(gradient.data_ptr(), place)

    @on_ranks(2)
    def test_accumulation(self, rank):
        ddp = DDP(wide_layers())

        def work(model, rank):
            with ddp.no_sync():
                model(batch(rank)).sum().backward()
            model(batch(rank + 2)).sum().backward()

        for _ in range(3):
            self.check_step(ddp, work)
        self.settle(ddp)


if __name__ == "__main__":
    import_before_forking()
    unittest.main(defaultTest="BucketAllocator")
