"""plait.ddp when ranks finish early, fail or die."""

import gc
import os
import signal
import socket
import threading
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from ranks import (
    RanksTest,
    fork_ranks,
    import_before_forking,
    listening_addresses,
    on_ranks,
    reserved_port,
)
from torch import nn
from torch.optim import lr_scheduler

from plait._optimizers import _Broadcaster
from plait.ddp import DistributedDataParallel as DDP


def make(**arguments):
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model = DDP(layers, bucket_cap_mb=0, **arguments)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def backward(model, midway=None):
    """Calls `midway` once some buckets have started."""
    model.zero_grad()
    hook = model.module[0].weight.register_hook(lambda _: midway and midway())
    try:
        model(torch.randn(3, 4)).square().mean().backward()
    finally:
        hook.remove()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Uneven(RanksTest):
    def prepare(self, rank):
        torch.manual_seed(rank)
        return {}

    def check_alike(self, tensors):
        own = torch.cat([each.detach().flatten().float() for each in tensors])
        everyone = torch.empty(dist.get_world_size(), len(own))
        dist.all_gather_single(everyone, own)
        self.same(everyone, own.expand_as(everyone))

    @on_ranks(3)
    def test_join_with_any_number_of_batches(self, rank):
        model, optimizer = make()
        for batches, step in (((0, 3, 1), optimizer.step), ((2, 2, 2), None), ((1, 0, 2), None)):
            with model.join(step=step):
                for _ in range(batches[rank]):
                    backward(model)
                    optimizer.step()
            self.check_alike(model.state_dict().values())
            self.check_alike(each["momentum_buffer"] for each in optimizer.state.values())
        self.assertEqual(model.steps, 7)

    @on_ranks(3)
    def test_optimizers_and_schedulers_catch_up_by_themselves(self, rank):
        for freezes in (False, True):
            model = DDP(nn.Linear(1, 1))
            of_weight = torch.optim.Adam([model.module.weight], lr=1.0, betas=(0.5, 0.5))
            of_bias = torch.optim.SGD([model.module.bias], lr=1.0, momentum=0.5)
            # Neither of these can be pickled.
            halving = lr_scheduler.LambdaLR(of_bias, lambda epoch: 0.5**epoch)
            of_bias.param_groups[0]["note"] = lambda: None
            schedule = lr_scheduler.ChainedScheduler([halving])
            if freezes:
                gc.freeze()
            with model.join():
                for _ in range((0, 2, 1)[rank]):
                    model.zero_grad()
                    model(torch.ones(1)).backward(torch.tensor([3.0]))
                    for each in (of_weight, of_bias, schedule):
                        each.step()
            # The averages were 2, and then 1.
            adam = of_weight.state[model.module.weight]
            self.assertEqual((adam["step"], adam["exp_avg"]), (2, 1))
            self.assertEqual(of_bias.state[model.module.bias]["momentum_buffer"], 2)
            self.assertEqual((of_bias.param_groups[0]["lr"], halving.last_epoch), (0.25, 2))

    @on_ranks(2)
    def test_what_an_optimizer_adds_to_its_state_dict_catches_up_too(self, rank):
        class Counting(torch.optim.SGD):
            count = 0

            def state_dict(self):
                return super().state_dict() | {"count": self.count}

            def load_state_dict(self, state):
                self.count = state["count"]
                super().load_state_dict(state)

        model = DDP(nn.Linear(1, 1))
        optimizer = Counting(model.parameters(), momentum=0.5)
        with model.join():
            for _ in range(2 * rank):
                model.zero_grad()
                model(torch.ones(1)).backward(torch.tensor([4.0]))
                optimizer.step()
                optimizer.count += 1
        self.assertEqual(optimizer.count, 2)
        self.assertEqual(optimizer.state[model.module.bias]["momentum_buffer"], 3)

    @on_ranks(2)
    def test_optimizers_that_look_the_same_are_reported(self, rank):
        model = DDP(nn.Linear(1, 1))
        optimizers = [torch.optim.Adam(model.parameters()) for _ in range(2 - rank)]
        with self.assertRaisesRegex(RuntimeError, "rank 0 has two Adam objects"), model.join():
            for _ in range(rank):
                model(torch.ones(1)).backward()
                optimizers[0].step()

    @on_ranks(2)
    def test_a_second_pass_does_not_shrink_the_first_ones_average(self, rank):
        for as_views in (False, True):
            model = DDP(nn.Linear(1, 1), gradient_as_bucket_view=as_views)
            with model.join():
                if rank == 1:
                    outputs = model(torch.ones(1))
                    outputs.backward(torch.tensor([4.0]), retain_graph=True)
                    outputs.backward(torch.tensor([2.0]), retain_graph=True)
                    self.assertEqual(model.module.bias.grad, 3)
                    model.zero_grad(set_to_none=False)
                    outputs.backward(torch.tensor([2.0]))
                    self.assertEqual(model.module.bias.grad, 1)

    @on_ranks(3)
    def test_join_divides_by_either_count(self, rank):
        for by_size, compression in ((True, None), (False, None), (False, torch.bfloat16)):
            model = DDP(nn.Linear(1, 1), compression=compression)
            seen = []

            def step(bias=model.module.bias, seen=seen):
                seen.append(round(bias.grad.item(), 5))

            with model.join(divide_by_initial_world_size=by_size, step=step):
                if rank != 1:
                    model(torch.ones(1)).backward(torch.tensor([3.0]))
                    step()
                    model.zero_grad()
            self.assertEqual(seen, [2 if by_size else 3])
            self.assertIsNone(model.module.bias.grad)

    @on_ranks(2)
    def test_join_can_throw_and_leave_the_group_usable(self, rank):
        model, _ = make(broadcast_buffers=False)
        with (
            self.assertRaisesRegex(dist.DistBackendError, "rank 0 finished .* step 2"),
            model.join(throw_on_early_termination=True),
        ):
            for _ in range(1 + rank):
                backward(model)
        backward(model)
        self.assertEqual(model.steps, 2)

    def check_finishing_early(self, rank, then):
        model, _ = make(broadcast_buffers=False)
        backward(model)
        if rank == 1:
            then()
        else:
            with self.assertRaisesRegex(dist.DistBackendError, "step 2.*rank 1.*finished its"):
                backward(model)
        self.meet("told")

    @on_ranks(3)
    def test_without_join_a_rank_that_leaves_is_named(self, rank):
        self.check_finishing_early(rank, dist.destroy_process_group)

    @on_ranks(3)
    def test_without_join_a_rank_that_goes_on_is_named(self, rank):
        self.check_finishing_early(rank, lambda: self.assertRaises(RuntimeError, dist.barrier))

    @on_ranks(2)
    def test_a_failed_backward_pass_tells_the_others_and_can_be_recovered(self, rank):
        model, _ = make()
        with self.assertRaisesRegex(Exception, ["by zero", "rank 0.*backward pass failed"][rank]):
            backward(model, lambda: 1 / rank and None)
        self.meet("told")
        self.assertFalse(model.recover())
        backward(model)
        self.check_alike(each.grad for each in model.parameters())

    @on_ranks(4, killed=[0, 2])
    def test_survivors_train_on(self, rank):
        model, optimizer = make()
        recoveries = 0
        while model.steps < 8:
            dies = (rank, model.steps) in ((0, 2), (2, 5))
            try:
                backward(model, die if dies else None)
            except dist.DistBackendError:
                recoveries += 1
                if not model.recover():
                    continue
            optimizer.step()
        self.assertEqual((recoveries, dist.get_rank(), dist.get_world_size()), (2, rank // 2, 2))
        self.check_alike(model.parameters())

    @on_ranks(2, killed=[1])
    def test_a_run_that_was_resumed_counts_on(self, rank):
        model, optimizer = make()
        self.assertRaisesRegex(ValueError, "steps is -1", setattr, model, "steps", -1)
        model.steps, trained = 5, []
        while (batch := model.steps) < 8:
            try:
                backward(model, die if (rank, batch) == (1, 6) else None)
            except dist.DistBackendError:
                if not model.recover():
                    continue
            trained.append(batch)
        self.assertEqual(trained, [5, 6, 7])

    @on_ranks(2, killed=[1])
    def test_a_flat_buffer_outlasts_a_failure(self, rank):
        model, flat = DDP(nn.Linear(2, 1, bias=False)), torch.zeros(2)
        model.module.weight.grad = flat.view(1, 2)
        outputs = model(torch.ones(2))
        if rank == 1:
            die()
        self.assertRaises(dist.DistBackendError, outputs.backward)
        self.assertFalse(model.recover())
        model(torch.tensor([2.0, 3.0])).backward()
        self.assertEqual(flat.tolist(), [2, 3])

    def check_gloo(self, ranks):
        group = dist.new_group(ranks, timedelta(seconds=20), "gloo")
        if dist.get_rank() in ranks:
            dist.all_reduce(total := torch.ones(1), group=group)
            self.assertEqual(total, len(ranks))

    def recover_from(self, dies, model):
        self.assertRaises(dist.DistBackendError, backward, model, die if dies else None)
        model.recover()

    @on_ranks(4, killed=[0, 2])
    def test_gloo_groups_can_be_made_after_each_recovery(self, rank):
        model, _ = make()
        for lost in (2, 0, None):
            self.check_gloo([0, 1])
            dist.barrier()
            if lost is not None:
                self.recover_from(rank == lost, model)

    def test_two_models_survive_the_stores_host(self):
        def body(rank):
            store = dist.TCPStore("127.0.0.1", port, None, rank == 0, timedelta(seconds=20))
            dist.init_process_group("plait", store=store, rank=rank, world_size=3)
            models = [make()[0], make()[0]]
            with self.assertRaisesRegex(dist.DistBackendError, "rank 0 died"):
                backward(models[0], die if rank == 0 else None)
            for model in models:
                model.recover()
            for model in models:
                backward(model)
                self.check_alike(each.grad for each in model.parameters())
            self.check_gloo([0, 1])
            dist.barrier()

        with reserved_port() as port:
            self.assertEqual(fork_ranks(3, body), [-signal.SIGKILL, 0, 0])

    def test_on_one_host_the_new_store_is_on_loopback(self):
        def body(rank):
            store = dist.TCPStore("127.0.0.2", port, None, rank == 0, timedelta(seconds=20))
            dist.init_process_group("plait", store=store, rank=rank, world_size=3)
            # The old store's address stands for one on the network, whose route must not be taken.
            with mock.patch.object(socket, "getaddrinfo", wraps=socket.getaddrinfo) as look_up:
                self.recover_from(rank == 0, make()[0])
            self.assertNotIn("127.0.0.2", [call.args[0] for call in look_up.call_args_list])
            moved = dist.distributed_c10d._get_default_store()
            self.assertEqual(moved.host, "127.0.0.1")
            self.assertEqual(listening_addresses(), {"127.0.0.1"})
            dist.barrier()

        with reserved_port() as port:
            self.assertEqual(fork_ranks(3, body), [-signal.SIGKILL, 0, 0])

    @on_ranks(2)
    def test_an_altered_broadcast_is_not_unpickled(self, rank):
        def alter(tensor, **arguments):
            broadcast(tensor, **arguments)
            if rank == 1 and tensor.dtype == torch.uint8:
                tensor[-1] ^= 1

        broadcast = dist.broadcast
        share = _Broadcaster(dist.group.WORLD, 0, torch.device("cpu"))
        self.assertEqual(share({"rank": rank}), {"rank": 0})
        with mock.patch.object(dist, "broadcast", alter), mock.patch.object(torch, "load") as load:
            if rank == 0:
                share("state")
            else:
                self.assertRaisesRegex(dist.DistBackendError, "forged or altered", share, None)
        load.assert_not_called()

    @on_ranks(4, killed=[2])
    def test_a_subgroup_recovers_with_its_global_ranks(self, rank):
        group = dist.new_group([1, 2, 3])
        self.meet("made")
        if rank != 0:
            model, _ = make(process_group=group)
            self.assertRaises(dist.DistBackendError, backward, model, die if rank == 2 else None)
            model.recover()
            self.assertEqual(dist.get_process_group_ranks(model.process_group), [1, 3])
            self.assertEqual(dist.get_rank(model.process_group), rank // 2)
        self.check_gloo([0, 1, 3])

    @on_ranks(2)
    def test_models_that_parted_in_a_failure_are_reported(self, rank):
        model, optimizer = make()
        backward(model)
        if rank == 0:
            optimizer.step()
        self.meet("stepped")
        model.recover()
        self.assertRaisesRegex(dist.DistBackendError, "have diverged", backward, model)

    @on_ranks(2)
    def test_two_models_are_never_averaged_with_each_other(self, rank):
        models = [make(broadcast_buffers=False)[0] for _ in range(2)]
        self.assertRaisesRegex(dist.DistBackendError, "different models", backward, models[rank])

    @on_ranks(2)
    def test_ctrl_c_ends_a_backward_pass(self, rank):
        model, _ = make(broadcast_buffers=False)
        if rank == 0:
            interrupt = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
            self.assertRaises(KeyboardInterrupt, backward, model, interrupt.start)
        self.meet("interrupted")

    @on_ranks(1)
    def test_the_model_outlives_its_group(self, rank):
        model, _ = make()
        backward(model)
        dist.destroy_process_group()
        model.module(torch.randn(3, 4)).sum().backward()
        self.assertRaisesRegex(dist.DistBackendError, "was destroyed", backward, model)


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
