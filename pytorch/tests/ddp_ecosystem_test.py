"""Other parts of PyTorch take plait.ddp for their own DDP."""

import copy
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from ddp_test import DDP, Layers, ModelTest, inputs_of, through_all
from ranks import import_before_forking, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

Stock = nn.parallel.DistributedDataParallel


class Ecosystem(ModelTest):
    @on_ranks(2)
    def test_a_wrapped_model_that_an_earlier_release_saved_trains_on(self, rank):
        path = Path(__file__).with_name("ddp_saved_at_1518c1d.pt")
        model = torch.load(path, weights_only=False)
        self.assertEqual(vars(DDP(nn.Linear(2, 1))).keys() - vars(model).keys(), set())
        model(torch.full((2,), 2.0 * rank)).backward()
        self.assertEqual((model.module.weight.grad.tolist(), model.steps), ([[1, 1]], 1))

    @on_ranks(2)
    def test_checkpoints_have_the_bare_models_keys(self, rank):
        model, bare = DDP(Layers()), Layers()
        self.assertIsInstance(model, Stock)
        bare.load_state_dict(get_model_state_dict(model))
        self.same(bare(inputs_of(0)), model(inputs_of(0)))
        other = Layers()
        set_model_state_dict(model, other.state_dict())
        self.same(other(inputs_of(0)), model(inputs_of(0)))

    @on_ranks(3)
    def test_it_joins_beside_a_sharded_optimizer(self, rank):
        def train(wrap, as_views, divides_by_size):
            torch.manual_seed(0)
            module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
            model = wrap(module, gradient_as_bucket_view=as_views)
            zero = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
            )
            for batches in ((0, 3, 2), (2, 1, 2)):
                with Join([model, zero], divide_by_initial_world_size=divides_by_size):
                    for step in range(batches[rank]):
                        zero.zero_grad()
                        model(inputs_of(rank, step)).square().mean().backward()
                        zero.step()
            return module.double().state_dict()

        for arguments in ((False, True), (True, False)):
            ours, stock = train(DDP, *arguments), train(Stock, *arguments)
            torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)

    @on_ranks(2)
    def test_pytorchs_join_updates_optimizers_and_can_throw(self, rank):
        model = DDP(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)

        def train():
            for _ in range(2 * rank):
                optimizer.zero_grad()
                with model.no_sync():
                    model(torch.ones(1)).backward()
                model(torch.ones(1)).backward()
                optimizer.step()

        with Join([model]):
            train()
        self.assertEqual(optimizer.state[model.module.bias]["momentum_buffer"], 1.5)
        throwing = Join([model], throw_on_early_termination=True)
        with self.assertRaisesRegex(RuntimeError, "exhausted"), throwing:
            train()

    @on_ranks(2)
    def test_the_profiler_shows_its_communication(self, rank):
        model = DDP(nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)))
        with torch.profiler.profile(record_shapes=True) as profile:
            model(inputs_of(rank)).sum().backward()
        events = [each for each in profile.events() if each.name.startswith(("plait", "Distrib"))]
        self.assertEqual(
            [(each.name, each.input_shapes) for each in events],
            [
                ("DistributedDataParallel.forward", []),
                ("plait:broadcast", [[32]]),
                ("plait:all_reduce", [[18]]),
            ],
        )
        self.assertGreater(events[-1].time_range.elapsed_us(), 0)

    @on_ranks(2)
    def test_a_pipeline_stage_averages_its_last_micro_batch(self, rank):
        alone = [dist.new_group([each]) for each in range(2)][rank]
        model = DDP(nn.Linear(1, 1))
        stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=alone)
        schedule = ScheduleGPipe(stage, 2, lambda outputs, _: outputs.sum(), scale_grads=False)
        for _ in range(2):
            model.zero_grad()
            before = model.steps
            schedule.step(torch.tensor([[1.0], [2.0 + 2 * rank]]), target=torch.zeros(2))
        self.assertEqual((model.module.weight.grad, model.steps - before), (4, 1))

    @on_ranks(2)
    def test_it_can_be_compiled(self, rank):
        def work(model, rank):
            compiled = torch.compile(model, backend="aot_eager") if model is ddp else model
            compiled(inputs_of(rank)).square().sum().backward()

        ddp = DDP(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
        for _ in range(2):
            self.check_step(ddp, work)

    @on_ranks(1)
    def test_compiled_autograd_is_refused_by_name(self, rank):
        model = DDP(Layers())
        loss = model(inputs_of(rank)).sum()
        compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
        with self.assertRaisesRegex(RuntimeError, "Plait's .* compiled autograd"), compiling:
            loss.backward()
        self.check_use(model, through_all)

    @on_ranks(1)
    def test_what_would_bypass_its_reducer_is_refused(self, rank):
        model = DDP(Layers())
        with self.assertRaisesRegex(NotImplementedError, "hook for buffers"):
            model._register_buffer_comm_hook(None, print)
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {})
        self.assertRaisesRegex(NotImplementedError, "runs in the backward", model, inputs_of(0))

    @on_ranks(1)
    def test_a_copy_keeps_the_count_of_steps(self, rank):
        model = DDP(Layers())
        model(inputs_of(0)).sum().backward()
        self.assertEqual(copy.deepcopy(model).steps, 1)


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
