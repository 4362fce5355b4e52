"""Making groups, messages, requests and failures."""

import copy
import math
import os
import pickle
import signal
import unittest
from array import array
from datetime import timedelta
from pathlib import Path

from ranks import RanksTest, on_ranks, python

import plait

ALONE = {"rank": 0, "size": 1}


def ints(*values):
    return array("i", values)


def members(group, world):
    return group.allgather(ints(world.rank), ints(0) * group.size).tolist()


class Creation(RanksTest):
    def test_temporary_groups_on_every_backend(self):
        program = """
            import array, plait
            for _ in range(2):
                for count in (1, 100_000):
                    x = array.array("f", [1]) * count
                    plait.Group().allreduce(x)
                    assert set(x) == {3}
                    assert set(plait.Group().iallreduce(x).wait()) == {9}
        """
        for backend in ("auto", "example", "gloo", "ucx"):
            with self.subTest(backend):
                try:
                    plait.Group(backend, **ALONE).close()
                except plait.UnavailableError as error:
                    self.skipTest(str(error))
                self.assertEqual(python(program, ranks=3, PLAIT_BACKEND=backend), (0, ""))

    def test_settings(self):
        plugin = Path(plait.__file__).parent / "_native/lib/plait/libplait_example.so"
        with plait.Group(plugin, name="mine", timeout=timedelta(hours=1), **ALONE) as group:
            self.assertEqual(repr(group), "<plait.Group: rank 0 of 1 on example>")
            self.assertRaisesRegex(plait.Error, '"mine"', group.allreduce, ints(1), scale=2)
        for options in ("check=strict", {"cma": True, "piece_bytes": 4096}):
            plait.Group("shm", options=options, timeout=math.inf, **ALONE).barrier()
        for error, reason, settings in [
            (plait.NotFoundError, "shm", {"backend": "smh"}),
            (plait.InvalidError, "piece_bytes is 1", {"options": {"piece_bytes": 1}}),
            (plait.InvalidError, "both rank and size", {"size": None}),
            (plait.InvalidError, "size is 0", {"size": 0}),
            (plait.InvalidError, "rank is 1", {"rank": 1}),
            (plait.InvalidError, "timeout is 0", {"timeout": 0}),
            (plait.InvalidError, "NaN", {"timeout": math.nan}),
            (plait.InvalidError, "tcp://", {"rendezvous": "udp://here"}),
            (TypeError, "timedelta", {"timeout": "5"}),
            (TypeError, "rank must be an integer", {"rank": "0"}),
            (TypeError, "must be text", {"options": ["check=off"]}),
        ]:
            self.assertRaisesRegex(error, reason, plait.Group, **ALONE | settings)

    @on_ranks(3)
    def test_subgroup(self, world):
        if world.rank == 1:
            self.assertRaises(plait.NotMemberError, world.subgroup, [2, 0])
            return
        with world.subgroup(range(2, -1, -2), backend="example") as pair:
            self.assertEqual([world.translate(rank, pair) for rank in range(3)], [1, None, 0])
            world.close()
            self.assertEqual((members(pair, world), pair.backend), ([2, 0], "example"))

    @on_ranks(3)
    def test_split(self, world):
        half = world.split(world.rank % 2, -world.rank)
        self.assertEqual(members(half, world), [1] if world.rank == 1 else [2, 0])
        rest = world.split(7 if world.rank else None)
        self.assertEqual(rest and members(rest, world), [1, 2] if world.rank else None)

    def test_a_closed_group(self):
        with plait.Group(**ALONE) as group:
            self.assertFalse(group.closed)
            self.assertRaisesRegex(TypeError, "each process", copy.copy, group)
        group.close()
        self.assertEqual((group.closed, group.size), (True, 1))
        for call in (group.barrier, group.ibarrier, group.shrink, group.abort):
            self.assertRaisesRegex(plait.InvalidError, "closed", call)


class Messages(RanksTest):
    @on_ranks(3)
    def test_tags_and_any_source(self, group):
        if group.rank:
            for sending in [group.isend(ints(tag) * group.rank, 0, tag) for tag in (1, 2)]:
                sending.wait()
            return
        for tag in (2, 1):
            x = ints(0, 0)
            self.assertEqual({group.recv(x, tag=tag) for _ in range(2)}, {(1, 1), (2, 2)})
            self.assertEqual(x, ints(tag, tag))

    @on_ranks(2)
    def test_a_batch_starts_all_or_none(self, group):
        peer, got = 1 - group.rank, ints(0) * 100_000
        with self.assertRaisesRegex(plait.InvalidError, "dest is 2"):
            group.batch([plait.Send(ints(9), peer), plait.Send(ints(9), 2)])
        self.assertRaisesRegex(TypeError, "plait.Send", group.batch, [(got, peer)])
        self.assertEqual(group.batch([]), [])
        requests = group.batch(
            [plait.Send(ints(group.rank) * 100_000, peer), plait.Recv(got, peer)]
        )
        self.assertEqual([each.wait() for each in requests], [None, plait.Status(peer, 100_000)])
        self.assertEqual(set(got), {peer})

    @on_ranks(2)
    def test_a_message_that_does_not_fit(self, group):
        peer = 1 - group.rank
        self.assertRaises(plait.TruncatedError, group.sendrecv, ints(1, 2), ints(0), peer, peer)
        with self.assertRaisesRegex(plait.MismatchError, "sent 3 bytes"):
            group.sendrecv(b"abc", ints(0), peer, peer)
        group.barrier()

    @on_ranks(2)
    def test_a_request_can_be_tested_and_waited_for_again(self, group):
        x = ints(1)
        if group.rank == 1:
            self.await_event("tested")
        request = group.iallreduce(x)
        if group.rank == 0:
            self.assertEqual([request.test(), request.test(0.06)], [False, False])
            self.announce("tested")
        self.assertTrue(request.test(math.inf))
        x.append(5)  # Which an exported buffer would prevent.
        self.assertEqual(
            [request.wait(), request.wait(), request.test()], [ints(2, 5)] * 2 + [True]
        )


class Failures(RanksTest):
    @on_ranks(1)
    def test_bad_arguments(self, group):
        x = ints(1)
        for reason, call in [
            ("choose from sum, product", lambda: group.allreduce(x, "mean")),
            ("does not apply to float32", lambda: group.allreduce(array("f", [1]), "bit_or")),
            ("root is 1", lambda: group.broadcast(x, 1)),
            ("source is -1", lambda: group.recv(x, -1)),
            ("dest is out of range", lambda: group.send(x, 2**64)),
            ("tag is 4294967296", lambda: group.send(x, 0, 2**32)),
            ("negative", lambda: group.barrier(timeout=-1)),
            ("color is -1", lambda: group.split(-1)),
        ]:
            self.assertRaisesRegex(plait.InvalidError, reason, call)
        self.assertRaisesRegex(TypeError, "op must be a name", group.allreduce, x, x)
        self.assertRaisesRegex(TypeError, "dest must be an integer", group.send, x, None)
        self.assertEqual(group.allreduce(x, " MAX"), ints(1))

    def test_a_refused_collective_never_pairs_the_wrong_calls(self):
        def body(group):
            if group.rank == 0:
                self.assertRaises((TypeError, ValueError), refused, group)
            self.assertRaises(plait.MismatchError, group.allreduce, ints(1))

        for refused in (  # noqa: B007
            lambda group: group.allreduce([1]),
            lambda group: group.iallreduce(b"read-only"),
            lambda group: group.split("red"),
        ):
            self.run_ranks(2, body)

    @on_ranks(2)
    def test_ranks_that_disagree(self, group):
        with self.assertRaisesRegex(plait.MismatchError, "float32") as caught:
            group.allreduce(array("if"[group.rank], [1]))
        self.assertIsInstance(caught.exception, plait.Error)
        group.dump(self.directory)
        self.assertEqual(len(list(self.directory.glob(f"plait-*-{group.rank}.json"))), 1)

    @on_ranks(2)
    def test_deadlines(self, group):
        if group.rank == 1:
            return self.await_event("done")
        self.assertRaises(plait.TimedOutError, group.recv, ints(0), 1, timeout=0.01)
        request = group.irecv(ints(0), 1, timeout=math.inf)
        request.set_timeout(timedelta(milliseconds=1))
        self.assertRaises(TimeoutError, request.wait)
        self.assertRaises(TimeoutError, request.test)
        self.announce("done")

    @on_ranks(2)
    def test_abort(self, group):
        if group.rank == 1:
            group.abort("bad data")
        with self.assertRaisesRegex(plait.AbortedError, "rank 1 aborted the group: bad data"):
            group.barrier()

    @on_ranks(3, killed=[1])
    def test_survivors_shrink(self, world):
        world.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        self.assertRaisesRegex(plait.PeerLostError, "rank 1 died", world.allreduce, ints(1))
        self.assertIn(1, world.lost_ranks)
        self.assertEqual(members(world.shrink(), world), [0, 2])

    def test_errors_pickle(self):
        for kind in plait.Error.__subclasses__():
            self.assertIs(getattr(plait, kind.__name__), kind)
            again = pickle.loads(pickle.dumps(kind("why")))
            self.assertEqual((type(again), str(again)), (kind, "why"))


if __name__ == "__main__":
    unittest.main()
