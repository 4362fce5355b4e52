"""Changing a group's members with PyTorch's `reconfigure`, and its abort hooks."""

import functools
import os
import signal
import sys
import tempfile
import threading
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import RanksTest, fork_ranks, on_ranks
from torch._C._distributed_c10d import ErrorType

import plait

reconfigurable = functools.partial(on_ranks, enable_reconfigure=True)
needs_reconfigure = unittest.skipIf(torch.__version__ < "2.14", "this PyTorch has no reconfigure")


def backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


class MembersTest(RanksTest):
    """Processes are known by their first ranks."""

    def prepare(self, rank):
        self.first_rank = rank
        return {}

    def handles(self, members):
        self.store.set(f"handle {self.first_rank}", dist._get_reconfigure_handle())
        return [self.store.get(f"handle {each}").decode() for each in members]

    def regroup(self, uuid, members, **arguments):
        dist._reconfigure(uuid, self.handles(members), **arguments).wait()
        self.assert_members(members)

    def assert_members(self, members):
        place = dist.get_rank(), dist.get_world_size()
        self.assertEqual(place, (members.index(self.first_rank), len(members)))
        gathered = torch.empty(len(members), dtype=torch.long)
        dist.all_gather_single(gathered, torch.tensor([self.first_rank]))
        self.assertEqual(gathered.tolist(), members)


@needs_reconfigure
class Reconfigure(MembersTest):
    @reconfigurable(4)
    def test_split_merge_shrink_and_grow(self, rank):
        self.assertTrue(dist._supports_reconfigure())
        plans = [
            [[0], [1], [2], [3]],
            [[0, 1], [3, 2]],
            [[2, 0, 3, 1]],
            [[2, 0, 3, 1]],
            [[1, 3]],
            [[0, 1, 2, 3]],
        ]
        for step, plan in enumerate(plans):
            for members in plan:
                if rank in members:
                    self.regroup(10 * step + members[0], members)
        self.assertEqual(plait.plugin(), "shm")

    @reconfigurable(3)
    def test_every_kind_of_call_follows_the_new_ranks(self, rank):
        if rank != 0:
            self.regroup(1, [1, 2])
            dist.monitored_barrier()
        self.regroup(2, [2, 1, 0])
        dist.monitored_barrier()
        self.assertEqual(backend()._get_sequence_number_for_group(), 1)
        own, received = torch.tensor([rank]), torch.tensor([-1])
        sent = dist.isend(own, (dist.get_rank() + 1) % 3)
        dist.recv(received, (dist.get_rank() - 1) % 3)
        sent.wait()
        self.assertEqual(received.item(), (rank + 1) % 3)
        pair = dist.new_group([0, 1])
        if rank != 0:
            dist.broadcast(own, 0, pair)
            self.assertEqual(own.item(), 2)

    @reconfigurable(3)
    def test_a_set_goes_by_the_first_ranks(self, rank):
        self.regroup(1, [2, 1, 0])
        dist._reconfigure(2, set(self.handles(range(3)))).wait()
        self.assert_members([0, 1, 2])

    def test_a_killed_rank_is_replaced_by_a_process_that_starts_later(self):
        def body(process):
            self.first_rank = process
            self.store = dist.FileStore(f"{directory}/store")
            if process == 3:
                self.store.wait(["shrunk"])
            dist.init_process_group(
                "plait", store=self.store, rank=process % 3, world_size=3, enable_reconfigure=True
            )
            if process < 3:
                self.regroup(1, [0, 1, 2])
                if process == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                with self.assertRaisesRegex(dist.DistBackendError, "died.*reconfigure") as caught:
                    dist.barrier()
                self.assertEqual(caught.exception.lost_ranks, [0])
                self.assertEqual(backend().get_error(), ErrorType.COMM_ERROR)
                self.regroup(2, [1, 2])
                self.assertEqual(backend().get_error(), ErrorType.SUCCESS)
                self.store.set("shrunk", "")
            dist._reconfigure(3, set(self.handles([1, 2, 3]))).wait()
            self.assert_members([3, 1, 2])

        with tempfile.TemporaryDirectory() as directory:
            self.assertEqual(fork_ranks(4, body), [-signal.SIGKILL, 0, 0, 0])

    @reconfigurable(3)
    def test_after_an_abort(self, rank):
        backend().abort()
        self.regroup(1, [0, 1, 2])
        self.meet("ready")
        if rank == 1:
            backend().abort()
        with self.assertRaisesRegex(dist.DistBackendError, "aborted"):
            dist.barrier()
        expected = ErrorType.SUCCESS if rank == 1 else ErrorType.REMOTE_ERROR
        self.assertEqual(backend().get_error(), expected)
        self.regroup(2, [0, 1, 2])

    @reconfigurable(2)
    def test_it_cancels_pending_work_and_releases_a_rank_that_waits(self, rank):
        self.regroup(1, [0, 1])
        if rank == 0:
            pending = dist.irecv(torch.ones(1), 1)
        else:
            self.assertRaisesRegex(dist.DistBackendError, "lost ranks: 0", dist.barrier)
        self.regroup(2, [0, 1])
        if rank == 0:
            self.assertRaisesRegex(dist.DistBackendError, "operations pending", pending.wait)
        self.assertEqual(backend().get_error(), ErrorType.SUCCESS)

    @reconfigurable(2)
    def test_a_member_that_never_comes_is_named(self, rank):
        self.regroup(1, [0, 1])
        if rank == 0:
            with self.assertRaisesRegex(dist.DistBackendError, "50 ms: rank 1 never arrived"):
                self.regroup(2, [0, 1], timeout=timedelta(milliseconds=50))
            self.assertRaisesRegex(dist.DistBackendError, "until .* reconfigure", dist.barrier)
        self.meet("gave up")
        self.regroup(3, [0, 1])

    @reconfigurable(2)
    def test_a_refused_call_leaves_the_group_as_it_was(self, rank):
        self.regroup(10 + rank, [rank])
        self.regroup(1, [0, 1])
        both = self.handles([0, 1])
        for uuid, handles, why in [
            (1, both, "uuid 1 was already used by this rank"),
            (11 - rank, both, "already used with other handles"),
            (2, [], "at least one handle"),
            (2, [both[1 - rank]], "is not among the 1"),
            (2, [*both, both[0]], "listed twice"),
            *((2, [*both, bad], "not a handle") for bad in ("", "gloo:0:-1:0:", "plait:1:")),
        ]:
            self.assertRaisesRegex(RuntimeError, why, dist._reconfigure, uuid, handles)
        with self.assertRaisesRegex(RuntimeError, "timeout is 0 ms"):
            dist._reconfigure(2, both, timeout=timedelta())
        self.assert_members([0, 1])
        self.regroup(2, [1, 0])
        group = dist.group.WORLD
        dist.destroy_process_group()
        with self.assertRaisesRegex(dist.DistBackendError, "was destroyed"):
            dist._reconfigure(3, both, group)

    @reconfigurable(2)
    def test_before_the_first_call(self, rank):
        self.assertRaisesRegex(dist.DistBackendError, "until .* reconfigure", dist.barrier)
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        self.assertEqual(total.item(), 2)

    @on_ranks(3)
    def test_groups_that_were_made_without_the_flag(self, rank):
        pair = dist.new_group([0, 2])
        if rank != 1:
            handles = [None, None]
            dist.all_gather_object(handles, dist._get_reconfigure_handle(pair), pair)
            dist._reconfigure(1, handles[::-1], pair).wait()
            first = torch.tensor([rank])
            dist.broadcast(first, group=pair, group_src=0)
            self.assertEqual(first.item(), 2)
        self.regroup(1, [1, 2, 0])

    @reconfigurable(2)
    def test_it_leaves_nothing_behind(self, rank):
        def held():
            shared = Path("/proc/self/maps").read_text().count(" rw-s ")
            return len(os.listdir("/proc/self/fd")), shared

        for uuid in range(3):
            self.regroup(uuid, [0, 1])
        before = held()
        for uuid in range(3, 23):
            self.regroup(uuid, [0, 1])
        # A connection of the start-up may still be closing.
        self.assertLess(held()[0], before[0] + 10)
        self.assertEqual(held()[1], before[1])


@needs_reconfigure
class AbortHooks(MembersTest):
    @on_ranks(2, killed=[1], says="abort hook 2 failed: ZeroDivisionError")
    def test_they_run_once_and_before_the_error(self, rank):
        seen = []
        group = dist.group.WORLD
        group.register_abort_hook(3, lambda: seen.append("last"))
        group.register_abort_hook(1, lambda: seen.append(backend().get_error()))
        group.register_abort_hook(2, lambda: 1 / 0)
        group.register_abort_hook(4, lambda: seen.append("removed"))
        group.unregister_abort_hook(4)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with tempfile.TemporaryDirectory() as dumps:
            os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{dumps}/rank"
            for _ in range(2):
                self.assertRaisesRegex(dist.DistBackendError, "rank 1 died", dist.barrier)
                self.assertEqual(seen, [ErrorType.COMM_ERROR, "last"])
            if torch.accelerator.device_count() == 0:
                self.assertEqual(os.listdir(dumps), [], "PyTorch's own hook wrote these")

    @on_ranks(1)
    def test_a_slow_one_holds_up_no_error_for_long(self, rank):
        released = threading.Event()
        backend().register_abort_hook(0, released.wait)
        backend().abort()
        self.assertRaisesRegex(dist.DistBackendError, "aborted", dist.barrier)
        released.set()

    @reconfigurable(2)
    def test_a_timeout_that_nobody_waits_for_runs_them_in_each_new_group(self, rank):
        ran = threading.Semaphore(0)
        backend().register_abort_hook(0, ran.release)
        for uuid in range(2):
            backend().set_timeout(timedelta(seconds=40))
            self.regroup(uuid, [0, 1])
            if rank == 0:
                self.assertFalse(ran.acquire(blocking=False))
                backend().set_timeout(timedelta(milliseconds=20))
                work = dist.all_reduce(torch.ones(1), async_op=True)
                self.assertTrue(ran.acquire(timeout=20))
                self.assertEqual(backend().get_error(), ErrorType.TIMEOUT)
                self.assertRaisesRegex(dist.DistBackendError, "timed out", work.wait)
            self.meet(f"failed {uuid}")

    @reconfigurable(2)
    def test_an_abort_runs_them_but_not_what_leaves_the_group_usable(self, rank):
        seen = []
        backend().register_abort_hook(0, lambda: seen.append("ran"))
        self.regroup(1, [0, 1])
        backend().set_timeout(timedelta(milliseconds=20))
        self.assertRaisesRegex(dist.DistBackendError, "timed", dist.recv, torch.ones(1), 1 - rank)
        backend().set_timeout(timedelta(seconds=40))
        self.meet("timed out")
        if rank == 0:
            cancelled = dist.all_reduce(torch.ones(1), async_op=True)
            self.regroup(2, [0])
            self.assertRaises(dist.DistBackendError, cancelled.wait)
        self.meet("left")
        self.assertEqual((seen, backend().get_error()), ([], ErrorType.SUCCESS))
        backend().abort()
        self.assertEqual(seen, ["ran"])


class WithoutTorchft(unittest.TestCase):
    def test_only_its_own_module_needs_it(self):
        def body(_):
            sys.modules["torchft"] = None
            exec("from plait import *", {})
            with self.assertRaisesRegex(ModuleNotFoundError, "plait.torchft needs torchft"):
                plait.torchft.ProcessGroupPlait()

        self.assertEqual(fork_ranks(1, body), [0])


if __name__ == "__main__":
    unittest.main()
