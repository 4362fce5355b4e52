"""Works, futures, failures, and living beside Python."""

import os
import signal
import threading
import time
import unittest
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import RanksTest, needs_newer_barriers, on_ranks

import plait

SHORT = timedelta(milliseconds=100)


class Works(RanksTest):
    @on_ranks(2)
    def test_is_completed_tells_the_truth(self, rank):
        tensor = torch.ones(2, 3).t()
        if rank == 1:
            self.store.wait(["pending"])
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            self.assertFalse(work.is_completed())
            with self.assertRaisesRegex(dist.DistBackendError, "gave up after 100 ms"):
                work.wait(SHORT)
            self.store.set("pending", "")
        while not work.is_completed():
            time.sleep(0)
        self.same(tensor, torch.full((3, 2), 2.0))

    @on_ranks(2)
    def test_suspension_counts_toward_no_wait(self, rank):
        if rank == 0:
            self.store.set("pid", str(os.getpid()))
            work = dist.all_reduce(torch.ones(1), async_op=True)
            signal.signal(signal.SIGUSR1, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            work.wait(timedelta(seconds=1.5))
            return
        pid = int(self.store.get("pid"))
        while ") T " not in Path(f"/proc/{pid}/stat").read_text():
            time.sleep(0.001)
        time.sleep(1.6)
        os.kill(pid, signal.SIGCONT)
        # Long enough for the wait to look at its deadline.
        time.sleep(0.3)
        dist.all_reduce(torch.ones(1))

    @on_ranks(3)
    def test_any_source(self, rank):
        tensor = torch.tensor([rank])
        if rank != 0:
            return dist.send(tensor, 0, tag=rank)
        self.assertEqual(dist.recv(tensor, tag=2), 2)
        work = dist.irecv(tensor, tag=1)
        work.wait()
        self.assertEqual((work._source_rank(), tensor.item()), (1, 1))

    @on_ranks(2)
    def test_futures_complete_with_nobody_waiting_and_in_any_order(self, rank):
        late, early = torch.zeros(1), torch.zeros(1)
        if rank == 1:
            dist.send(torch.ones(1), 0, tag=2)
            dist.all_reduce(early)
            self.store.wait(["early"])
            return dist.send(torch.full((1,), 5.0), 0, tag=1)
        futures = [
            dist.irecv(late, 1, tag=1).get_future(),
            dist.irecv(early, 1, tag=2).get_future(),
        ]
        summed = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        self.assertEqual([each.wait()[0].item() for each in (futures[1], summed)], [1, 1])
        self.assertFalse(futures[0].done())
        self.store.set("early", "")
        self.assertEqual(futures[0].wait()[0].item(), 5)

    @on_ranks(2)
    def test_a_callback_may_wait_for_another_collective(self, rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            self.store.wait(["chained"])
        chained = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(again)
        self.store.set("chained", "")
        self.same(chained.wait(), torch.full((3,), 4.0))

    @on_ranks(2)
    def test_a_callback_may_wait_for_sends_and_receives(self, rank):
        def swap(future):
            received = dist.irecv(torch.zeros(1), 1 - rank).get_future()
            dist.isend(future.value()[0] + rank, 1 - rank).get_future().wait()
            return received.wait()[0]

        if rank == 1:
            self.store.wait(["chained"])
        chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(swap)
        self.store.set("chained", "")
        self.assertEqual(chained.wait().item(), 3 - rank)

    @on_ranks(2)
    def test_a_later_collective_brings_the_earlier_ones_outputs(self, rank):
        parts = [torch.zeros(1), torch.zeros(1)]
        strided = torch.ones(2, 3).t()
        works = [
            dist.all_gather(parts, torch.tensor([rank + 1.0]), async_op=True),
            dist.all_reduce(strided, async_op=True),
        ]
        dist.barrier()
        self.same(torch.cat(parts), torch.tensor([1.0, 2.0]))
        self.same(strided, torch.full((3, 2), 2.0))
        self.assertTrue(all(work.is_completed() for work in works))

    @on_ranks(2)
    def test_a_synchronous_call_joins_a_coalescing(self, rank):
        tensor = torch.tensor([rank + 1.0])
        with dist.distributed_c10d._coalescing_manager(device=torch.device("cpu")):
            dist.broadcast(tensor, 1)
        self.assertEqual(tensor.item(), 2)

    @on_ranks(2)
    def test_a_dropped_work_keeps_its_tensor_until_it_is_over(self, rank):
        tensor = torch.arange(float(1 << 20))
        if rank == 1:
            self.store.wait(["dropped"])
            dist.recv(tensor.zero_(), 0)
            return self.same(tensor, torch.arange(float(1 << 20)))
        storage = weakref.ref(tensor.untyped_storage())
        dist.isend(tensor, 1)
        del tensor
        self.assertIsNotNone(storage())
        self.store.set("dropped", "")
        while storage() is not None:
            time.sleep(0)

    @on_ranks(2)
    def test_waiting_releases_the_gil_and_honors_ctrl_c(self, rank):
        tensor = torch.ones(1)
        if rank == 1:
            self.store.wait(["interrupted"])
            return dist.all_reduce(tensor)
        work = dist.all_reduce(tensor, async_op=True)
        for wait in (work.wait, lambda: dist.new_group([0, 1])):
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
        self.store.set("interrupted", "")
        work.wait()
        self.assertEqual(tensor.item(), 2)

    @on_ranks(2)
    def test_profiler_sees_each_call(self, rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            (dist.send if rank == 0 else dist.recv)(torch.ones(4), 1 - rank)
        events = {e.name: e.input_shapes for e in profile.events() if e.name.startswith("plait:")}
        p2p = "plait:send" if rank == 0 else "plait:recv"
        self.assertEqual(events, {"plait:all_reduce": [[2, 3]], p2p: [[4]]})

    @on_ranks(2)
    def test_shared_tensors(self, rank):
        tensor = plait.empty(300, 1000, dtype=torch.bfloat16).fill_(rank + 1)
        dist.all_reduce(tensor)
        self.same(tensor, torch.full((300, 1000), 3, dtype=torch.bfloat16))
        with open("/proc/self/maps") as maps:
            self.assertRegex(maps.read(), rf"(?m)^{tensor.data_ptr():x}-.*plait")
        self.assertEqual(
            (tensor.shape, tensor._base, plait.empty(()).dim()), ((300, 1000), None, 0)
        )
        self.assertEqual(plait.empty((0, 2)).shape, (0, 2))
        self.assertTrue(plait.empty([2], requires_grad=True).requires_grad)
        with self.assertRaisesRegex(dist.DistBackendError, "limit"):
            plait.empty(1 << 50)


class Failures(RanksTest):
    @on_ranks(2)
    def test_mismatch_shows_both_sides(self, rank):
        tensor = torch.ones(8, dtype=torch.int32 if rank == 0 else torch.float32)
        work = dist.all_reduce(tensor, async_op=True)
        both = r"rank 0 called allreduce #1 \(8 int32, sum\) but rank 1 .*8 float32.*same order"
        for wait in (work.get_future().wait, work.wait):
            with self.assertRaisesRegex(RuntimeError, both):
                wait()
        self.assertRaises(dist.DistBackendError, work.wait)

    @on_ranks(3, killed=[1])
    def test_death_is_named_and_survivors_shrink(self, rank):
        self.meet("created")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 died") as caught:
            dist.barrier()
        dist.shrink_group(caught.exception.lost_ranks)
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor)
        self.assertEqual((dist.get_rank(), dist.get_world_size(), tensor.item()), (rank // 2, 2, 4))

    @on_ranks(3, killed=[2])
    def test_every_kind_of_call_tells_the_lost_ranks(self, rank):
        pair = dist.new_group([1, 2])
        groups = [dist.new_group() for _ in range(3)]
        stock = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(1, 1), process_group=groups[0]
        )
        own = plait.ddp.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=groups[1])
        losses = [model(torch.ones(1)).sum() for model in (stock, own)]
        self.meet("created")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)

        def lost_in(call):
            with self.assertRaises(dist.DistBackendError) as caught:
                call()
            return caught.exception.lost_ranks

        for call in (
            lambda: dist.recv(torch.ones(1), 2),
            lambda: dist.barrier(groups[2], async_op=True).get_future().wait(),
            lambda: dist.group.WORLD.monitored_barrier(timedelta(seconds=40)),
            lambda: dist.new_group(),
            *(loss.backward for loss in losses),
        ):
            self.assertEqual(lost_in(call), [2])
        if rank == 1:
            self.assertEqual(lost_in(lambda: dist.barrier(pair)), [1])
        self.assertEqual(lost_in(lambda: plait.empty(1 << 50)), [])
        self.assertFalse(hasattr(dist.DistBackendError("Gloo's"), "lost_ranks"))
        # A rank that leaves is lost too.
        self.store.set(f"told {rank}", "")
        self.store.wait([f"told {1 - rank}"])

    @on_ranks(2)
    def test_a_message_of_another_length_is_an_error(self, rank):
        sent = [torch.ones(2), torch.ones(0), torch.ones(4).half(), torch.ones(5)]
        if rank == 0:
            for tensor in sent * 2:
                dist.send(tensor, 1)
            return dist.send(torch.ones(4), 1)
        for room, source in ((torch.zeros(4), 0), (torch.zeros(8)[::2], None)):
            for tensor in sent:
                both = rf"rank 0 sent {tensor.nbytes} bytes, but .* 16\b"
                with self.assertRaisesRegex(dist.DistBackendError, both):
                    dist.recv(room, source)
        dist.recv(room, 0)
        self.same(room, torch.ones(4))

    @on_ranks(2)
    def test_the_timeout_of_isend_and_irecv_starts_at_its_wait(self, rank):
        group = dist.new_group()
        large, arrived = torch.ones(1 << 20), torch.zeros(1 << 20)
        if rank == 1:
            self.store.wait(["outlasted"])
            dist.recv(arrived, 0, group)
            dist.send(arrived + 1, 0, group, tag=1)
            return dist.barrier()
        group.set_timeout(SHORT)
        standing = [dist.isend(large, 1, group), dist.irecv(arrived, 1, group, tag=1)]
        unmatched = dist.irecv(torch.ones(1), 1, group, tag=2).get_future()
        for wait in (unmatched.wait, dist.irecv(torch.ones(1), 1, group, tag=2).wait):
            with self.assertRaisesRegex(dist.DistBackendError, "timed out after 100 ms"):
                wait()
        self.store.set("outlasted", "")
        for work in standing:
            work.wait(timedelta(seconds=40))
        self.same(arrived, large + 1)
        dist.barrier()

    @needs_newer_barriers
    @on_ranks(2)
    def test_timeouts(self, rank):
        groups = [dist.new_group() for _ in range(2)]
        groups[0].set_timeout(SHORT)
        if rank == 0:
            for call in (
                lambda: dist.barrier(groups[0]),
                lambda: dist.barrier(groups[1], timeout=SHORT),
            ):
                with self.assertRaisesRegex(dist.DistBackendError, "100 ms.*rank 1 had not called"):
                    call()
        dist.barrier()

    @on_ranks(2)
    def test_abort_ends_what_is_pending(self, rank):
        group = dist.new_group()
        dist.barrier()
        if rank == 0:
            work = dist.barrier(group, async_op=True)
            group.abort()
            with self.assertRaisesRegex(dist.DistBackendError, "rank 0 aborted"):
                work.wait()
        dist.barrier()

    @needs_newer_barriers
    @on_ranks(3)
    def test_monitored_barrier_names_the_missing_and_leaves_the_group_usable(self, rank):
        dist.monitored_barrier()
        if rank == 2:
            self.store.wait(["named"])
        with self.assertRaisesRegex(dist.DistBackendError, "Rank 2 failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=2))
        self.store.set("named", "")
        dist.barrier()
        dist.monitored_barrier()


if __name__ == "__main__":
    unittest.main()
