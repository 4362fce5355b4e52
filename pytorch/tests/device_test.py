"""Collectives on a vendor's device, of which pytorch/ knows nothing. The device is simulated."""

import os
import tempfile
import unittest
from pathlib import Path

import collectives_test
import torch
import torch.distributed as dist
from collectives_test import SIZE
from gpus import install_imaginary_device
from ranks import RanksTest, import_before_forking, on_ranks
from torch.distributed.device_mesh import init_device_mesh

import plait
from plait._replacing import replace_backends


class OnTheDevice(collectives_test.Collectives):
    def prepare(self, rank):
        self.device = torch.device("imaginary", rank)
        return {}

    def cases(self):
        return [(torch.float32, False), (torch.int16, True)]


class Staged(OnTheDevice):
    def prepare(self, rank):
        return {**super().prepare(rank), "pg_options": plait.Options("shm")}


class Streams(RanksTest):
    def prepare(self, rank):
        self.device = torch.device("imaginary", 7 - rank)
        return {"device_id": self.device}

    def behind_slow_work(self, value):
        """A tensor that the current stream fills only after a while."""
        tensor, source = (torch.full((1000,), float(each)).to(self.device) for each in (-1, value))
        self.kept = (source, *torch.empty(2, 1 << 21, device=self.device))
        for _ in range(20):
            self.kept[1].copy_(self.kept[2])
        return tensor.copy_(source)

    @on_ranks(2)
    def test_follows_the_current_stream_and_is_followed(self, rank):
        with torch.Stream(self.device):
            for how in ("sync", "work", "future"):
                result = torch.empty(2000, device=self.device)
                parts = [torch.empty(1000, device=self.device) for _ in range(2)]
                work = dist.all_gather(
                    parts, self.behind_slow_work(rank + 1), async_op=how != "sync"
                )
                if work is not None:
                    (work if how == "work" else work.get_future()).wait()
                result[:1000].copy_(parts[0])
                result[1000:].copy_(parts[1])
                self.same(result, torch.tensor([1.0, 2.0]).repeat_interleave(1000))

    @on_ranks(2)
    def test_a_barrier_waits_for_the_current_stream(self, rank):
        with torch.Stream(self.device) as stream:
            self.kept_too = self.behind_slow_work(1)
            event = stream.record_event()
            dist.barrier()
            self.assertTrue(event.query())

    @on_ranks(SIZE)
    def test_device_id_binds_the_group_and_its_children(self, rank):
        pair = dist.new_group([0, 2])
        halves = dist.split_group(split_ranks=[[0, 1], [2]])
        mesh = init_device_mesh("imaginary", (SIZE,))
        for group, expected in (
            (halves, [2, 2, 1]),
            (mesh.get_group(), [3] * 3),
            (pair, [2, 0, 2]),
        ):
            if expected[rank] != 0:
                tensor = torch.ones(1).to(self.device)
                dist.all_reduce(tensor, group=group)
                self.assertEqual(tensor.cpu().item(), expected[rank])
        with self.assertRaisesRegex(dist.DistBackendError, f"bound to device {7 - rank}"):
            dist.all_reduce(torch.ones(1).to("imaginary:0"))
        dist.barrier()

    @on_ranks(2, pg_options=plait.Options("imaginary"))
    def test_the_vendors_plugin_alone_refuses_host_tensors(self, rank):
        tensor = torch.ones(3).to(self.device)
        dist.all_reduce(tensor)
        self.same(tensor, torch.full((3,), 2.0))
        with self.assertRaisesRegex(dist.DistBackendError, "only its own imaginary memory"):
            dist.all_reduce(torch.ones(3))

    def check_ddp(self, rank):
        for as_views in (False, True):
            self.check_ddp_steps(rank, bucket_cap_mb=0, gradient_as_bucket_view=as_views)

    def check_ddp_steps(self, rank, **arguments):
        class Scales(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weights = torch.nn.ParameterList(torch.full((4,), 1.0 + rank) for _ in "abc")
                self.register_buffer("mark", torch.tensor([rank]))

            def forward(self, inputs):
                return self.weights[rank] * inputs

        model = plait.ddp.DistributedDataParallel(Scales().to(self.device), **arguments)
        self.same(model.module.weights[1].detach(), torch.ones(4))
        for step in (1.0, 2.0, 3.0):
            model.zero_grad()
            model.module.mark.copy_(torch.tensor([rank + 5]))
            model(torch.full((4,), step).to(self.device)).backward(torch.ones(4).to(self.device))
            for weight in model.module.weights[:2]:
                self.same(weight.grad, torch.full((4,), step / 2))
            self.assertIsNone(model.module.weights[2].grad)
            self.same(model.module.mark, torch.tensor([5]))

    @on_ranks(2)
    def test_ddp(self, rank):
        self.check_ddp(rank)

    @on_ranks(2, pg_options=plait.Options("imaginary"))
    def test_ddp_on_the_vendors_plugin_alone(self, rank):
        self.check_ddp(rank)

    @on_ranks(1)
    def test_a_device_without_a_plugin_is_named(self, rank):
        tensor = torch.ones(3).to(self.device)
        os.environ["PLAIT_PLUGIN_PATH"] = tempfile.mkdtemp()
        Path(os.environ["PLAIT_PLUGIN_PATH"], "libplait_broken.so").touch()
        reason = "(?s)no backend provides imaginary memory.*broken: .*file too short"
        with self.assertRaisesRegex(dist.DistBackendError, reason):
            dist.all_reduce(tensor)


class InPlaceOfAnother(RanksTest):
    def prepare(self, rank):
        replace_backends()
        self.device = torch.device("imaginary", rank)
        return {"device_id": self.device}

    def check_sum(self, device, group=None):
        tensor = torch.ones(3).to(device)
        dist.all_reduce(tensor, group=group)
        self.same(tensor, torch.full((3,), 2.0))

    @on_ranks(2, backend="imaginary:nccl", pg_options=plait.Options("imaginary"))
    def test_a_group_for_the_device_alone_keeps_objects_there(self, rank):
        self.assertEqual((dist.get_backend(), dist.group.WORLD.name()), ("imaginary:nccl", "nccl"))
        self.assertEqual(dist.distributed_c10d._get_object_coll_device(), "imaginary")
        self.check_sum(self.device)
        dist.barrier()
        self.check_sum(self.device, dist.new_group())

    @on_ranks(2, backend="cpu:gloo,imaginary:nccl")
    def test_a_backend_for_each_device(self, rank):
        split = dist.split_group(split_ranks=[[0, 1]])
        for group in (None, split, init_device_mesh("imaginary", (2, 1)).get_group(0)):
            self.assertEqual(dist.get_backend_config(group), "cpu:gloo,imaginary:nccl")
            self.assertEqual(plait.plugin(group), "shm")
            self.check_sum(self.device, group)
            self.check_sum("cpu", group)


if __name__ == "__main__":
    import_before_forking()
    install_imaginary_device("testing/devices")
    unittest.main()
