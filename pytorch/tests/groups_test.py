"""Making groups, and choosing what they run on."""

import functools
import os
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import RanksTest, fork_ranks, is_shared, on_ranks

import plait


def members(group=None):
    ranks = torch.empty(dist.get_world_size(group), dtype=torch.long)
    dist.all_gather_single(ranks, torch.tensor([dist.get_rank()]), group)
    return ranks.tolist()


class Groups(RanksTest):
    @on_ranks(4)
    def test_subgroups(self, rank):
        for ranks in ([1, 3], [2], [0, 1, 2, 3]):
            group = dist.new_group(ranks)
            if rank in ranks:
                self.assertEqual(members(group), ranks)
                dist.destroy_process_group(group)
        if rank != 0:
            self.assertEqual(
                members(dist.new_group([1, 2, 3], use_local_synchronization=True)), [1, 2, 3]
            )

    @on_ranks(4)
    def test_overlapping_groups_that_only_their_members_make(self, rank):
        for ranks in ([0, 1], [1, 2], [0, 1], [0, 2, 3], [1, 2, 3]):
            if rank in ranks:
                group = dist.new_group(ranks, use_local_synchronization=True)
                self.assertEqual(members(group), ranks)
        self.assertEqual(members(dist.new_group()), [0, 1, 2, 3])

    @on_ranks(4)
    def test_split(self, rank):
        ranks = [[0, 3], [1, 2]][rank in (1, 2)]
        self.assertEqual(members(dist.group.WORLD.split_group(ranks)), ranks)

    @on_ranks(2, pg_options=plait.Options(backend="example", options="piece_bytes=8K"))
    def test_options_choose_the_plugin(self, rank):
        self.assertEqual([plait.plugin(), plait.plugin(dist.new_group())], ["example"] * 2)
        self.assertEqual(plait.plugin(dist.new_group(pg_options=plait.Options("auto"))), "shm")
        with self.assertRaisesRegex(dist.DistBackendError, 'unknown backend "typo".*Choose from'):
            dist.new_group(pg_options=plait.Options("typo"))
        with self.assertRaisesRegex(dist.DistBackendError, 'unknown option "colour"'):
            dist.new_group(pg_options=plait.Options(options="colour=blue"))
        with self.assertRaisesRegex(TypeError, "plait.Options"):
            dist.new_group(pg_options={})
        self.assertEqual(members(), [0, 1])

    @on_ranks(2, pg_options=plait.Options(options="threads=2"))
    def test_a_large_collective_runs_on_pytorchs_threads(self, rank):
        def threads():
            return [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]

        def not_plaits():
            return sum(not name.startswith("plait") for name in threads())

        torch.set_num_threads(1)
        values = torch.randn(4 << 20)
        on_one, on_two = values * (rank + 1), values * (rank + 1)
        dist.all_reduce(on_one)
        torch.set_num_threads(2)
        before = not_plaits()
        dist.all_reduce(on_two)
        self.assertEqual(not_plaits(), before + 1, "OpenMP starts its team at the first use")
        self.assertNotIn("plait-worker\n", threads())
        self.assertTrue(torch.equal(on_one, on_two))

    def test_beside_gloo_and_again_on_one_store(self):
        def body(rank):
            os.environ["PLAIT_BACKEND"] = "Example"
            store = dist.FileStore(f"{directory}/store")
            for world, other in [("plait", "gloo"), ("plait", "plait"), ("cpu:plait", "plait")]:
                dist.init_process_group(world, store=store, rank=rank, world_size=2)
                self.assertEqual(plait.plugin(), "example")
                self.assertEqual(members(dist.new_group(backend=other)), members())
                dist.destroy_process_group()
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            self.assertEqual(members(dist.new_group(backend="plait")), [0, 1])
            self.assertRaises(ValueError, plait.plugin)

        with tempfile.TemporaryDirectory() as directory:
            self.assertEqual(fork_ranks(2, body), [0, 0])

    @on_ranks(2)
    def test_destroying_finishes_a_collective_that_nobody_waited_for(self, rank):
        tensor = torch.ones(1 << 20)
        group = dist.group.WORLD
        dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        self.same(tensor, torch.full((1 << 20,), 2.0))
        with self.assertRaisesRegex(dist.DistBackendError, "was destroyed"):
            group.allreduce([tensor])

    def test_stock_ddp_has_shared_buckets_unless_told_otherwise(self):
        def child(layer, step, number):
            self.same(layer.weight.grad, torch.full((1, 3), 0.5 + step))
            layer.zero_grad(set_to_none=False)

        def body(rank):
            os.environ.update(environment)
            store = dist.FileStore(f"{directory}/store")
            dist.init_process_group("plait", store=store, rank=rank, world_size=2)
            layer = torch.nn.Linear(3, 1)
            model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
            for step in range(3):
                model.zero_grad()
                model(torch.ones(3) * (rank + step)).backward()
                self.assertEqual(is_shared(layer.weight.grad.data_ptr()), not environment)
                self.assertEqual(fork_ranks(2, functools.partial(child, layer, step)), [0, 0])
                self.same(layer.weight.grad, torch.full((1, 3), 0.5 + step))

        for environment in ({}, {"DDP_DISABLE_COMM_MEM": "1"}):
            with self.subTest(environment), tempfile.TemporaryDirectory() as directory:
                self.assertEqual(fork_ranks(2, body), [0, 0])


if __name__ == "__main__":
    unittest.main()
