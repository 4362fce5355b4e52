"""Newcomers, replacements and merges."""

import functools
import math
import os
import signal
import tempfile
import unittest
from array import array
from pathlib import Path

from ranks import RanksTest, fork, on_ranks, press_ctrl_c_in, python, start_blocked

import plait


def gathered(group, value):
    return group.allgather(array("i", [value]), array("i", [0]) * group.size).tolist()


def admit_until(size, group):
    while group.size < size:
        group.waiting(0.01)
        group = group.admit() or group
    return group


class Growing(RanksTest):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        self.place = {"rendezvous": f"file://{self.directory}/store", "timeout": 40}

    def test_newcomers_take_the_groups_settings(self):
        def member():
            group = plait.Group("example", name="mine", rank=0, size=1, **self.place)
            group.listen()
            self.assertEqual((group.waiting(), group.admit()), (0, None))
            self.announce("alone")
            self.assertEqual(group.waiting(math.inf), 1)
            grown = group.admit(timeout=30)
            self.assertEqual(gathered(grown, 10), [10, 11])
            self.assertEqual([grown.translate(rank, group) for rank in (0, 1)], [0, None])

        def newcomer():
            self.await_event("alone")
            group = plait.Group.join(name="mine", **self.place)
            self.assertEqual(repr(group), "<plait.Group: rank 1 of 2 on example>")
            self.assertEqual(gathered(group, 11), [10, 11])

        self.assertEqual([wait() for wait in [fork(member), fork(newcomer)]], [0, 0])

    def test_a_rank_that_is_given_overrides_the_launchers(self):
        def member(rank):
            group = plait.Group(rank=rank, size=3, **self.place)
            group.listen()
            group.barrier()
            if rank < 2:
                os.kill(os.getpid(), signal.SIGKILL)
            self.assertEqual(group.waiting(math.inf), 0)
            self.assertRaises(plait.PeerLostError, group.barrier)
            group = group.shrink()
            self.announce("shrunk")
            self.assertEqual(gathered(admit_until(4, group), 2), [0, 1, 2, 3])

        def newcomer(rank, after, expected):
            os.environ.update(RANK="3", WORLD_SIZE="4")
            self.await_event(after)
            group = plait.Group.join(rank=rank, **self.place)
            self.announce(f"joined {expected}")
            self.assertEqual(gathered(admit_until(4, group), expected), [0, 1, 2, 3])

        ranks = [fork(functools.partial(member, rank)) for rank in range(3)]
        for arguments in [(None, "shrunk", 3), (0, "joined 3", 0), ("any", "joined 0", 1)]:
            ranks.append(fork(functools.partial(newcomer, *arguments)))
        self.assertEqual([wait() for wait in ranks], [-signal.SIGKILL] * 2 + [0] * 4)

    @on_ranks(3)
    def test_merge(self, world):
        place = {"name": "door", "rendezvous": f"file://{self.directory}/door"}
        half = world.split(world.rank // 2)
        if world.rank == 2:
            half.listen(**place)
            merged = admit_until(3, half)
        else:
            merged = half.merge(**place)
        self.assertEqual(gathered(merged, world.rank), [2, 0, 1])

    @on_ranks(1)
    def test_bad_arguments(self, group):
        join = functools.partial(plait.Group.join, rendezvous=self.place["rendezvous"])
        for error, reason, call in [
            (plait.InvalidError, "listen", group.admit),
            (plait.InvalidError, "rank is -1", lambda: join(rank=-1)),
            (TypeError, "rank must be an integer", lambda: join(rank="all")),
            (TypeError, "must be text", lambda: group.listen(rendezvous=5)),
            (plait.InvalidError, "tcp://", lambda: group.listen(rendezvous="udp://here")),
            (plait.InvalidError, "negative", lambda: group.waiting(-1)),
            (plait.TimedOutError, "nobody", lambda: join(name="nobody", timeout=0.01)),
        ]:
            self.assertRaisesRegex(error, reason, call)

    @on_ranks(2)
    def test_a_refused_admit_never_pairs_the_wrong_calls(self, group):
        group.listen()
        if group.rank == 0:
            self.assertRaises(TypeError, group.admit, timeout="soon")
        self.assertRaises(plait.MismatchError, group.admit)

    @on_ranks(2)
    def test_ctrl_c(self, group):
        group.listen()
        if group.rank == 1:
            self.assertEqual(group.waiting(math.inf), 0)
            self.assertRaisesRegex(plait.AbortedError, "Ctrl-C", group.barrier)
        else:
            join = functools.partial(plait.Group.join, rendezvous=f"file://{self.directory}/none")
            for call in (join, lambda: group.waiting(math.inf), group.admit):
                self.assertRaises(KeyboardInterrupt, press_ctrl_c_in, call)
        self.assertEqual(gathered(group.shrink(), group.rank), [0, 1])

    @on_ranks(1)
    def test_closing_ends_another_threads_wait(self, group):
        group.listen()
        waiting = start_blocked(lambda: group.waiting(math.inf))
        group.close()
        self.assertRaisesRegex(plait.InvalidError, "closed", waiting.result)

    def test_a_newcomer_needs_only_the_launchers_environment(self):
        program = """
            import array, math, os, subprocess, sys, plait
            group = plait.Group()
            group.listen()
            if group.rank == 1:
                joins = "import plait; plait.Group.join(rank='any').barrier()"
                newcomer = subprocess.Popen([sys.executable, "-c", joins])
            while (grown := group.admit()) is None:
                group.waiting(0.01)
            grown.barrier()
            print(grown.size, group.rank == 0 or newcomer.wait() == 0)
        """
        code, output = python(program, ranks=2)
        self.assertEqual((code, output.count("3 True")), (0, 2), output)


if __name__ == "__main__":
    unittest.main()
