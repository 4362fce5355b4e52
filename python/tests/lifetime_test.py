"""Ctrl-C, dropped requests, threads, forks and the interpreter's exit."""

import functools
import os
import signal
import threading
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from exporter import Exporter
from ranks import RanksTest, fork, on_ranks, press_ctrl_c_in, python, start_blocked, until

import plait


class CtrlC(RanksTest):
    def test_a_blocking_call_aborts_the_group(self):
        def body(call, group):
            if group.rank == 0:
                x = bytearray(8)
                self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, lambda: call(group, x))
                x.clear()  # Which an exported buffer would prevent.
            with self.assertRaisesRegex(plait.AbortedError, "rank 0 .* Ctrl-C"):
                group.recv(bytearray(1), 1 - group.rank, tag=9)
            self.assertEqual(group.shrink().allreduce(np.ones(1)), 2)

        for call in (
            lambda group, x: group.allreduce(x),
            lambda group, x: group.recv(x),
            lambda group, x: group.sendrecv(b"a", x, 1, 1),
            lambda group, x: group.split(0),
            lambda group, x: group.subgroup([0, 1]),
        ):
            self.run_ranks(2, functools.partial(body, call))

    @on_ranks(2)
    def test_a_request_goes_on(self, group):
        if group.rank == 1:
            self.await_event("interrupted")
        request = group.iallreduce(np.ones(1))
        if group.rank == 0:
            self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, request.wait)
            self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, lambda: request.test(1000))
            self.announce("interrupted")
        self.assertEqual(request.wait(), 2)

    @on_ranks(2)
    def test_joining_and_shrinking(self, group):
        if group.rank == 1:
            return self.await_event("done")
        join = functools.partial(plait.Group, name="another", **self.place)
        self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, join)
        self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, group.shrink)
        self.announce("done")

    @on_ranks(2)
    def test_a_handler_that_returns_interrupts_nothing(self, group):
        if group.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: self.announce("handled"))
            threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        else:
            self.await_event("handled")
        self.assertEqual(group.allreduce(np.ones(1)), 2)


class Dropping(RanksTest):
    @on_ranks(2)
    def test_a_dropped_request_keeps_its_array_until_it_is_complete(self, group):
        for turn, export in enumerate([memoryview, Exporter]):
            if group.rank == 1:
                self.await_event(f"dropped {turn}")
                self.assertEqual(group.allreduce(np.ones(100_000)).sum(), 200_000)
            else:
                x = np.ones(100_000)
                alive = weakref.ref(x)
                group.iallreduce(export(x))
                del x
                self.assertIsNotNone(alive())
                self.announce(f"dropped {turn}")
            group.barrier()
            self.assertTrue(group.rank == 1 or alive() is None)

    @on_ranks(2)
    def test_a_strided_result_arrives_with_nobody_waiting(self, group):
        x = np.ones(4)
        request = group.iallreduce(x[::2])
        until(lambda: x.tolist() == [2, 1, 2, 1])
        request.wait()

    @on_ranks(2)
    def test_closing_releases_what_was_dropped(self, group):
        if group.rank == 1:
            return self.await_event("closed")
        arrays = [np.ones(1) for _ in range(100)]
        alive = [weakref.ref(each) for each in arrays]
        while arrays:
            group.irecv(arrays.pop(), 1)
        group.close()
        self.assertEqual([each() for each in alive], [None] * 100)
        self.announce("closed")


class Threads(RanksTest):
    def test_closing_ends_another_threads_wait(self):
        def body(call, group):
            if group.rank == 1:
                return self.await_event("closed")
            waiting = start_blocked(lambda: call(group))
            group.close()
            self.assertRaises(plait.AbortedError, waiting.result)
            self.announce("closed")

        for call in (
            lambda group: group.allreduce(np.ones(1)),
            lambda group: group.split(0),
            lambda group: group.subgroup([0, 1]),
        ):
            self.run_ranks(2, functools.partial(body, call))

    @on_ranks(2)
    def test_many_wait_for_one_request(self, group):
        if group.rank == 1:
            self.await_event("waiting")
            return group.send(np.ones(2), 0)
        request = group.irecv(np.zeros(4)[::2])
        waiters = [start_blocked(request.wait) for _ in range(4)]
        self.announce("waiting")
        self.assertEqual([each.result() for each in waiters], [(1, 2)] * 4)

    @on_ranks(2)
    def test_each_thread_has_a_tag_and_a_group(self, world):
        def work(tag):
            peer, got = 1 - world.rank, np.zeros(1, int)
            group = world.subgroup([0, 1], name=f"thread {tag}")
            for step in range(100):
                world.sendrecv(np.array([tag + step]), got, peer, peer, tag)
                self.assertEqual(group.allreduce(got), 2 * (tag + step))

        list(ThreadPoolExecutor(3).map(work, range(3)))


class Processes(RanksTest):
    @on_ranks(2)
    def test_a_forked_child_does_its_parent_no_harm(self, group):
        request = group.irecv(np.zeros(1), 1 - group.rank)
        group.irecv(np.zeros(1), 1 - group.rank)

        def child():
            for call in (group.barrier, request.wait, lambda: group.split(0)):
                self.assertRaisesRegex(plait.InvalidError, "parent process", call)
            group.close()
            plait.Group(rank=0, size=1).ibarrier().wait()

        self.assertEqual(fork(child)(), 0)
        for _ in range(2):
            group.send(np.ones(1), 1 - group.rank)
        self.assertEqual(request.wait().elements, 1)
        group.barrier()

    def test_exit_with_everything_under_way(self):
        program = """
            import os, sys, tempfile, threading, time, plait

            class Slow:
                # Keeps the interpreter finalizing until the waiting threads have woken.
                def __del__(self, sleep=time.sleep):
                    sleep(0.15)

            group, sys.slow = plait.Group(rank=0, size=1), Slow()
            group.irecv(memoryview(bytearray(4))[::2], 0)
            kept = group.irecv(plait.shared_buffer(1), 0)
            nobody = f"file://{tempfile.gettempdir()}/{os.getpid()}"
            for wait in (
                kept.wait,
                lambda: group.recv(bytearray(1), 0),
                lambda: plait.Group(rank=0, size=2, rendezvous=nobody),
            ):
                threading.Thread(target=wait, daemon=True).start()
            sys.exit(3)
        """
        self.assertEqual(python(program, flags=["-X", "dev"]), (3, ""))


if __name__ == "__main__":
    unittest.main()
