"""plait.ddp with every kind of model, and its hooks."""

import copy
import io
import unittest

import torch
import torch.distributed as dist
from ranks import RanksTest, import_before_forking, is_shared, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from plait.ddp import DistributedDataParallel as DDP


class Layers(nn.ModuleList):
    """`use` says how they are applied."""

    def __init__(self, count=3):
        super().__init__(nn.Linear(4, 4) for _ in range(count))

    def forward(self, inputs, use=None):
        return use(self, inputs) if use else self.through(inputs, range(len(self)))

    def through(self, inputs, numbers):
        for number in numbers:
            inputs = self[number](inputs).tanh()
        return inputs


def inputs_of(rank, step=0):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(10 * step + rank))


class ModelTest(RanksTest):
    def prepare(self, rank):
        torch.manual_seed(rank)
        return {}

    def check_step(self, model, work, **tolerance):
        """`work(model, rank)` runs the passes of a step. One process does them for each rank."""
        size = model.process_group.size()
        model.zero_grad()
        alone = copy.deepcopy(model.module)
        for rank in range(size):
            work(alone, rank)
        work(model, model.process_group.rank())
        for (name, actual), expected in zip(
            model.named_parameters(), alone.parameters(), strict=True
        ):
            if expected.grad is None:
                self.assertIsNone(actual.grad, name)
                continue
            self.assertEqual(actual.grad.layout, expected.grad.layout, name)
            torch.testing.assert_close(
                actual.grad.to_dense(), expected.grad.to_dense() / size, **tolerance
            )

    def check_use(self, model, use, step=0, **tolerance):
        """`use(layers, inputs, rank)` is the forward pass."""

        def work(model, rank):
            inputs = inputs_of(rank, step).requires_grad_()
            model(inputs, lambda *given: use(*given, rank)).square().sum().backward()

        self.check_step(model, work, **tolerance)


def through_all(layers, inputs, rank):
    return layers.through(inputs, range(len(layers)))


class Construction(ModelTest):
    @on_ranks(3)
    def test_takes_rank_0s_model(self, rank):
        module = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(3), nn.Linear(2, 2))
        module[2].requires_grad_(False)
        module.register_buffer("strided", torch.randn(4, 4)[:, ::2])
        module[1].num_batches_tracked += rank
        first = [copy.deepcopy(module.state_dict())]
        dist.broadcast_object_list(first)
        torch.testing.assert_close(DDP(module).module.state_dict(), first[0], rtol=0, atol=0)

    @on_ranks(2)
    def test_names_the_first_difference(self, rank):
        for module, words in (
            (
                nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank)),
                r'"1.weight".*\[3, 2\].*\[4, 2\]',
            ),
            (nn.Linear(2, 2, dtype=[torch.float, torch.half][rank]), "float32.*float16"),
            (nn.Linear(2, 2, bias=rank == 0), '"bias".*rank 1 has nothing'),
        ):
            with self.assertRaisesRegex(dist.DistBackendError, words):
                DDP(module)
        dist.barrier()

    @on_ranks(1)
    def test_bad_arguments(self, rank):
        for arguments, words in (
            ({"bucket_cap_mb": -1}, "bucket_cap_mb is -1"),
            ({"compression": torch.int8}, "not to Char"),
            ({"mixed_precision": 1}, "does not take mixed_precision"),
            ({"process_group": dist.new_group(backend="gloo")}, 'on gloo; ask for "plait"'),
        ):
            with self.assertRaisesRegex((ValueError, NotImplementedError), words):
                DDP(Layers(), **arguments)
        self.assertRaisesRegex(ValueError, "no parameters", DDP, nn.ReLU())
        self.assertRaisesRegex(ValueError, "no shape yet", DDP, nn.LazyLinear(3))
        self.assertRaisesRegex(ValueError, "is on meta", DDP, Layers().to("meta"))

    @on_ranks(1)
    def test_a_model_that_changes_afterwards_is_refused(self, rank):
        with self.assertRaisesRegex(RuntimeError, '"0.weight" changed its type'):
            DDP(Layers()).double()(inputs_of(0).double())
        model = DDP(Layers())
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        self.assertRaisesRegex(RuntimeError, '"0.weight" was replaced', model, inputs_of(0))

    @on_ranks(2)
    def test_checkpoints_load_both_ways_and_copies_train(self, rank):
        ours, stock = DDP(Layers()), nn.parallel.DistributedDataParallel(Layers())
        stock.load_state_dict(ours.state_dict())
        ours.load_state_dict(stock.state_dict())
        self.same(ours(inputs_of(0)), stock(inputs_of(0)))
        file = io.BytesIO()
        torch.save(ours, file)
        file.seek(0)
        for again in (torch.load(file, weights_only=False), copy.deepcopy(ours)):
            again(inputs_of(0))
            self.check_use(again, through_all)

    @on_ranks(3)
    def test_subgroup(self, rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            self.assertRaisesRegex(ValueError, "a member", DDP, Layers(), process_group=group)
        else:
            self.check_use(DDP(Layers(), process_group=group), through_all)

    @on_ranks(2)
    def test_buffers_follow_rank_0_unless_turned_off(self, rank):
        for follows in (True, False):
            module = nn.BatchNorm1d(4)
            model = DDP(module, broadcast_buffers=follows)
            module.register_buffer("mark", torch.tensor(0))
            for step in range(2):
                module.mark = torch.tensor(rank + step)
                # Neither broadcast may spoil what the other pass has saved.
                (model(inputs_of(rank)) + model(inputs_of(rank, 1))).sum().backward()
                self.assertEqual(module.mark, step if follows else rank + step)
            with torch.no_grad():
                for _ in range(1 + rank):
                    model(inputs_of(rank))
            dist.barrier()


class Gradients(ModelTest):
    wrap = DDP

    @on_ranks(3)
    def test_unused_on_some_ranks_or_all(self, rank):
        model = self.wrap(Layers(4), bucket_cap_mb=0)
        for step, uses in enumerate(
            ([[0], [1, 0], [2]], [[2, 1], [], [1]], [[], [], []], [[3]] * 3)
        ):
            self.check_use(model, lambda layers, x, rank, u=uses: layers.through(x, u[rank]), step)
        self.assertEqual(model.steps, 4)

    @on_ranks(2)
    def test_no_sync_covers_a_parameter_of_an_earlier_batch_alone(self, rank):
        ddp = self.wrap(Layers(), bucket_cap_mb=0)

        def work(model, rank):
            with ddp.no_sync():
                for _ in range(rank + 1):
                    model(inputs_of(rank), lambda layers, x: layers[rank](x)).sum().backward()
            model(inputs_of(rank, 1), lambda layers, x: layers[2](x)).sum().backward()

        for _ in range(2):
            self.check_step(ddp, work)
        self.assertEqual(ddp.steps, 2)

    @on_ranks(2)
    def test_checkpointing_with_a_layer_used_again(self, rank):
        for reentrant in (True, False):
            model = self.wrap(Layers(), bucket_cap_mb=0)
            for step, counts in enumerate([(2, 2), (2, 2), (3, 1), (1, 4)]):

                def use(layers, inputs, rank, counts=counts, reentrant=reentrant):
                    for number in [0] + [1, 2] * counts[rank]:
                        inputs = checkpoint(
                            layers.through, inputs, [number], use_reentrant=reentrant
                        )
                    return inputs

                self.check_use(model, use, step)
            self.assertEqual(model.steps, 4)

    @on_ranks(2)
    def test_several_passes(self, rank):
        def twice(model, rank):
            outputs = model(inputs_of(rank))
            outputs.sum().backward(retain_graph=True)
            outputs.square().sum().backward()

        def in_parts(model, rank):
            loss, parameters = model(inputs_of(rank)).sum(), list(model.parameters())
            loss.backward(inputs=parameters[:2], retain_graph=True)
            loss.backward(inputs=parameters[2:])

        def with_penalty(model, rank):
            inputs = inputs_of(rank).requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            slope.square().sum().backward()

        def checkpointed(model, rank):
            inputs = inputs_of(rank).requires_grad_()
            checkpoint(model, inputs, use_reentrant=True).sum().backward()

        model = self.wrap(Layers(), bucket_cap_mb=0)
        for work in (twice, in_parts, with_penalty, checkpointed):
            self.check_step(model, work)
        self.assertEqual(model.steps, 6)
        if rank == 0:
            model.module(inputs_of(0)).sum().backward()
        dist.barrier()

    @on_ranks(2)
    def test_frozen_and_thawed(self, rank):
        module = Layers()
        module[0].requires_grad_(False)
        model = self.wrap(module)
        for step, frozen in enumerate([0, 0, 1, 1, None]):
            for number, layer in enumerate(module):
                layer.requires_grad_(number != frozen)
            self.check_use(model, through_all, step)

    @on_ranks(2)
    def test_a_gradient_of_several_pieces(self, rank):
        model = self.wrap(Layers(0).append(nn.Linear(4, 40_001)))
        for step in range(2):
            self.check_use(model, through_all, step)

    @on_ranks(2)
    def test_mixed_types(self, rank):
        types = (torch.bfloat16, torch.float64, torch.complex64, torch.float16, torch.float32)
        module = Layers(0).extend(nn.Linear(4, 3, dtype=each) for each in types)

        def use(layers, inputs, rank):
            return sum(layer(inputs.to(layer.bias.dtype)).abs().float() for layer in layers)

        model = self.wrap(module)
        for step in range(2):
            self.check_use(model, use, step, rtol=0.02, atol=0.1)
            self.assertEqual([each.grad.data_ptr() % 8 for each in module[2].parameters()], [0, 0])

    @on_ranks(3)
    def test_sparse_embeddings(self, rank):
        tables = [nn.Embedding(9, 4, sparse=True) for _ in range(3)]
        module = Layers(0).extend([*tables, nn.Linear(4, 9)])
        module[3].weight = module[1].weight

        def use(layers, inputs, rank):
            rows = layers[1](torch.tensor([rank, 5]))
            return layers[3](rows if rank == 1 else rows * layers[0](torch.tensor([7, rank])))

        model = self.wrap(module)
        for step in range(2):
            self.check_use(model, use, step)
        self.assertEqual(module[0].weight.grad.indices().tolist(), [[0, 2, 7]])


class GradientViews(Gradients):
    def wrap(self, module, **arguments):
        return DDP(module, gradient_as_bucket_view=True, **arguments)

    @on_ranks(2)
    def test_one_copy_that_stays_in_place(self, rank):
        module = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        model = self.wrap(module)
        places = set()
        for step in range(5):
            model.zero_grad(set_to_none=step % 2 == 0)
            model(torch.ones(1, 3, 3, 3) * rank).sum().backward()
            self.same(module.weight.grad, torch.full((4, 3, 3, 3), 0.5))
            self.assertEqual(module.weight.grad.stride(), module.weight.stride())
            places.add(module.weight.grad.data_ptr())
            module.weight.grad.data = module.weight.grad.clamp(0, 1)
        self.assertEqual(len(places), 1)
        self.assertTrue(is_shared(min(places)))


class Hooks(ModelTest):
    @on_ranks(3)
    def test_compression(self, rank):
        for narrow in (torch.bfloat16, torch.float16):
            model = DDP(Layers(), compression=narrow, bucket_cap_mb=0)
            for step in range(3):
                self.check_use(model, through_all, step, rtol=0.02, atol=0.01)
                gradient = model.module[0].weight.grad
                self.same(gradient, gradient.to(narrow).float())

    @on_ranks(2)
    def test_pytorchs_own(self, rank):
        power = powerSGD_hook.PowerSGDState(None, 4, 2, min_compression_rate=0.1)
        for state, hook in (
            (None, default_hooks.allreduce_hook),
            (None, default_hooks.fp16_compress_hook),
            (power, powerSGD_hook.powerSGD_hook),
        ):
            model = DDP(Layers())
            model.register_comm_hook(state, hook)
            for step in range(4):
                self.check_use(model, through_all, step, rtol=0.01, atol=0.01)
        self.assertEqual(power.iter, 4)

    @on_ranks(2)
    def test_power_sgd_gives_pytorchs_gradients(self, rank):
        gloo = dist.new_group(backend="gloo")
        results = []
        for wrap, group in ((DDP, None), (nn.parallel.DistributedDataParallel, gloo)):
            torch.manual_seed(0)
            # Two buckets, with gradients of odd sizes among them.
            widths = (3, 400, 500, 603, 3)
            module = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
            model = wrap(module, process_group=group)
            state = powerSGD_hook.PowerSGDState(group, 1, 2, min_compression_rate=0.5)
            buckets = []

            def hook(state, bucket, buckets=buckets):
                buckets.append([each.shape for each in bucket.gradients()])
                # On Gloo, the collectives of two buckets would cross.
                future = powerSGD_hook.powerSGD_hook(state, bucket)
                future.wait()
                return future

            model.register_comm_hook(state, hook)
            for step in range(4):
                buckets.clear()
                model.zero_grad()
                model(torch.arange(3.0) + rank + step).square().sum().backward()
            results.append((buckets, [each.grad for each in module.parameters()]))
        self.assertEqual(results[0][0], results[1][0])
        torch.testing.assert_close(results[0][1], results[1][1])

    @on_ranks(2)
    def test_buckets_start_during_backward_in_the_order_of_arrival(self, rank):
        events = []

        def hook(state, bucket):
            self.assertLess(model.steps, 2)
            events.append((bucket.index(), bucket.is_last(), id(bucket.parameters()[0])))
            return default_hooks.allreduce_hook(None, bucket)

        module = Layers(0).extend(nn.Linear(4, 4, bias=False) for _ in range(3))
        model = DDP(module, bucket_cap_mb=0)
        model.register_comm_hook(None, hook)
        module[2].weight.register_hook(lambda _: events.append("last gradient"))
        for _ in range(2):
            events.clear()
            model(inputs_of(rank), lambda layers, x: layers.through(x, [2, 0, 1])).sum().backward()
        ids = [id(layer.weight) for layer in module]
        expected = [(0, False, ids[1]), (1, False, ids[0]), "last gradient", (2, True, ids[2])]
        self.assertEqual(events, expected)
        self.assertTrue(0 < model.timings.overlap <= model.timings.compute)

    @on_ranks(2)
    def test_one_that_fails_tells_the_others(self, rank):
        model = DDP(Layers())
        if rank == 0:
            model.register_comm_hook(None, lambda state, bucket: 1 / 0)
        with self.assertRaisesRegex([ZeroDivisionError, dist.DistBackendError][rank], "by zero"):
            model(inputs_of(rank)).sum().backward()
        self.assertIsNone(model.module[0].weight.grad)


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
