"""What becomes of a process whose work on a GPU fails. cuda_test.py runs these."""

import os
import signal
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from gpus import OnGpus
from ranks import on_ranks
from torch.distributed.distributed_c10d import _abort_process_group as abort

synchronize = torch.accelerator.synchronize


class Failures(OnGpus):
    def reduce_and_go_on(self, rank):
        self.kill_rank_1(rank, after="followed")
        tensor = self.full(1)
        dist.all_reduce(tensor)
        self.store.set("followed", "")
        return tensor.cpu()

    @on_ranks(3, killed=[1])
    def test_a_death_is_named_and_the_survivors_shrink(self, rank):
        self.kill_rank_1(rank)
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            dist.all_reduce(self.full(1), async_op=True).wait(timedelta(seconds=30))
        synchronize()
        dist.shrink_group([1])
        tensor = self.full(rank + 1)
        dist.all_reduce(tensor)
        self.same(tensor, self.full(4))

    @on_ranks(2)
    def test_a_mismatch_shows_both_sides(self, rank):
        self.warm_up()
        tensor = self.full(1, 1000 * (rank + 1))
        with self.assertRaisesRegex(dist.DistBackendError, "1000 float32.*2000 float32"):
            dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=30))
        synchronize()

    @on_ranks(2, killed=[1], aborted=[0], says="rank 1 died(.|\n)*ending this process")
    def test_the_process_ends_before_it_can_read_junk(self, rank):
        self.reduce_and_go_on(rank)
        self.fail("it could have saved the result")

    @on_ranks(2, aborted=[0], says="sum.*max(.|\n)*ending this process")
    def test_so_does_one_whose_call_differs_but_would_finish(self, rank):
        tensor = self.full(1)
        for op in (dist.ReduceOp.MAX, dist.ReduceOp.SUM, dist.ReduceOp.SUM):
            dist.all_reduce(tensor, op, async_op=True).wait(timedelta(seconds=30))
        if rank == 1:
            self.store.wait(["followed"])
            with self.assertRaisesRegex(dist.DistBackendError, "sum.*max"):
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
            return
        dist.all_reduce(tensor)
        self.store.set("followed", "")
        self.fail(f"it could have saved {tensor.cpu()}")

    @on_ranks(2, killed=[1], aborted=[0], says="rank 1 died")
    def test_so_does_one_that_only_synchronizes(self, rank):
        self.kill_rank_1(rank, after="enqueued")
        work = dist.all_reduce(self.full(1), async_op=True)
        self.store.set("enqueued", "")
        synchronize()
        self.fail(f"it could have saved the result of {work}")

    @on_ranks(2, killed=[1], aborted=[0], says="rank 1 died")
    def test_so_does_one_whose_wait_has_given_up(self, rank):
        self.kill_rank_1(rank, after="gave up")
        work = dist.all_reduce(self.full(1), async_op=True)
        with self.assertRaisesRegex(dist.DistBackendError, "gave up"):
            work.wait(timedelta(milliseconds=1))
        self.store.set("gave up", "")
        synchronize()
        self.fail("it could have saved the result")

    @on_ranks(2, killed=[1])
    def test_a_call_on_a_failed_group_raises_without_a_wait(self, rank):
        self.kill_rank_1(rank)
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            dist.barrier()
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            dist.all_reduce(self.full(1), async_op=True)

    @on_ranks(2)
    def test_a_receive_that_nobody_waits_for_ends_no_process(self, rank):
        tensor = self.full(1)
        dist.send(tensor, 0) if rank == 1 else dist.recv(tensor, 1)
        synchronize()
        dist.barrier()
        work = dist.irecv(tensor, 1) if rank == 0 else None
        self.meet("posted")
        if rank == 0:
            # It returns once rank 1 has left, and the receive has failed.
            synchronize()
            with self.assertRaisesRegex(dist.DistBackendError, "rank 1 left"):
                work.wait(timedelta(seconds=30))

    @on_ranks(2, killed=[1], says="undefined result", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"})
    def test_a_program_may_ask_to_live_on(self, rank):
        self.reduce_and_go_on(rank)
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            dist.barrier()

    @on_ranks(2, killed=[1], env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    def test_a_blocking_wait_raises(self, rank):
        self.kill_rank_1(rank, after="enqueued")
        work = dist.all_reduce(self.full(1), async_op=True)
        self.store.set("enqueued", "")
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died"):
            work.wait()

    @unittest.skipIf(torch.__version__ < "2.14", "this PyTorch has no reconfigure")
    @on_ranks(3, killed=[1], says="undefined result", enable_reconfigure=True)
    def test_a_group_that_can_be_reconfigured_ends_no_process(self, rank):
        self.store.set(f"handle {rank}", dist._get_reconfigure_handle())
        handles = [self.store.get(f"handle {each}").decode() for each in range(3)]
        dist._reconfigure(1, handles).wait()
        self.warm_up()
        if rank == 1:
            self.store.wait(["followed 0", "followed 2"])
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(self.full(1))
        self.store.set(f"followed {rank}", "")
        synchronize()
        # What torchft asks before it commits a step.
        self.assertIsNotNone(dist.group.WORLD._get_backend(self.device).await_failure())
        dist._reconfigure(2, handles[::2]).wait()
        tensor = self.full(rank + 1)
        dist.all_reduce(tensor)
        self.same(tensor, self.full(4))


class Aborts(OnGpus):
    @on_ranks(3)
    def test_one_after_all_have_synchronized_ends_no_process(self, rank):
        for trial in range(20):
            group = dist.new_group()
            tensor = self.full(rank)
            dist.broadcast(tensor, 1, group)
            synchronize()
            # Not meet(), whose wait is slow enough for the ranks to confirm the broadcast.
            self.store.add(f"done {trial}", 1)
            while self.store.add(f"done {trial}", 0) < 3:
                pass
            if rank != 1:
                self.store.wait([f"aborted {trial}"])
            abort(group)
            self.store.set(f"aborted {trial}", "")
            self.same(tensor, self.full(1))

    @on_ranks(2)
    def test_nor_does_one_after_a_replay(self, rank):
        tensor = self.full(1)
        replay = self.gpu.capture(lambda: dist.all_reduce(tensor))
        replay()
        synchronize()
        dist.barrier()
        if rank == 1:
            self.store.wait(["aborted"])
        abort()
        self.store.set("aborted", "")
        self.same(tensor, self.full(2))

    @on_ranks(3, aborted=[2], says="follow those of another group")
    def test_its_undefined_result_is_not_passed_on_in_another_group(self, rank):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        tensor = self.full(1)

        def step(reduces):
            if reduces:
                dist.all_reduce(tensor, group=first)
            if rank != 0:
                dist.broadcast(tensor, 1, second)

        step(reduces=rank != 2)
        synchronize()
        self.meet("warm")
        step(reduces=rank == 1)
        if rank == 2:
            self.store.set("followed", "")
            self.fail(f"it could have saved {tensor.cpu()}")
        if rank == 1:
            self.store.wait(["followed"])
            abort(first)
            synchronize()
            self.store.set("aborted", "")
        self.store.wait(["aborted"])
