"""What a program sees under plait.launch. PyTorch's own Gloo backend is the judge."""

import io
import os
import sys
import tempfile
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import RanksTest, fork_ranks, import_before_forking, on_ranks
from torch.distributed.device_mesh import init_device_mesh

import plait
from plait import _replacing
from plait._adapter import meeting


def carriers(group=None):
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1), group=group)
    return [each.name for each in profile.function_events if ":all_reduce" in each.name]


def observe(rank):
    """All that a program may branch on, for each kind of group."""
    groups = [
        dist.group.WORLD,
        dist.new_group(),
        dist.new_group([0, 1], backend="GLOO", timeout=timedelta(days=10000)),
        dist.new_group(backend=dist.Backend.GLOO, use_local_synchronization=True),
        dist.new_subgroups(2)[0],
        init_device_mesh("cpu", (1, 2)).get_group(1),
    ]
    for group in groups:
        objects = [None, None]
        dist.all_gather_object(objects, {"rank": rank}, group)
        name = dist.get_backend(group)
        if name == "gloo":
            dist.monitored_barrier(group)
        device = dist.distributed_c10d._get_object_coll_device(group)
        config = dist.get_backend_config(group)
        yield (
            name,
            name is dist.Backend.GLOO,
            config,
            group.name(),
            device,
            objects,
            carriers(group),
        )


class BesideGloo(unittest.TestCase):
    def observed(self, backend, on_plait):
        def body(rank):
            if on_plait:
                _replacing.replace_backends()
            dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=2)
            Path(directory, str(rank)).write_text("\n".join(map(str, observe(rank))))
            dist.destroy_process_group()

        with tempfile.TemporaryDirectory() as directory:
            self.assertEqual(fork_ranks(2, body), [0, 0])
            return Path(directory, "1").read_text()

    def test_only_the_carrier_differs(self):
        self.maxDiff = None
        # Without a GPU, a CUDA build of PyTorch cannot make a group for no backend.
        for backend in ("gloo", "cpu:gloo,cuda:gloo", *([] if torch.version.cuda else [None])):
            with self.subTest(backend):
                expected = self.observed(backend, on_plait=False)
                self.assertEqual(expected.count("gloo:all_reduce"), 6)
                # Once any plugin is registered, PyTorch 2.10 leaves some of its groups unnamed.
                expected = expected.replace("'undefined', 'cpu',", "'gloo', 'cpu',")
                expected = expected.replace("gloo:all_reduce", "plait:all_reduce")
                self.assertEqual(self.observed(backend, on_plait=True), expected)


class Replaced(RanksTest):
    variables = {}

    def prepare(self, rank):
        os.environ.update(self.variables)
        _replacing.replace_backends()
        self.said = []
        _replacing.say = self.said.append
        return {}

    def expect_said(self, rank, *lines):
        self.assertEqual(self.said, list(lines) if rank == 0 else [])


class Names(Replaced):
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}

    def expect(self, name):
        self.assertEqual((dist.get_backend(), dist.get_backend(dist.new_group())), (name, name))
        self.assertEqual((carriers(), plait.plugin()), (["plait:all_reduce"], "shm"))
        dist.barrier()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))

    @on_ranks(2)
    def test_plait_by_name(self, rank):
        self.expect("plait")
        self.assertEqual(dist.get_backend(dist.new_group(backend="gloo")), "gloo")

    @on_ranks(2, backend="cpu:gloo,cuda:nccl")
    def test_a_backend_for_each_device(self, rank):
        self.expect("cpu:gloo,cuda:nccl")
        self.assertEqual(dist.get_backend_config(), "cpu:gloo,cuda:nccl")
        self.expect_said(rank, "this job of 2 ranks runs on shm, in place of gloo and nccl")

    @on_ranks(2, backend=None)
    def test_no_backend(self, rank):
        self.expect("undefined")

    @on_ranks(2, backend="nccl")
    def test_nccl_without_a_gpu(self, rank):
        self.expect("nccl")
        with self.assertRaisesRegex(dist.DistBackendError, "float32"):
            dist.all_reduce(torch.ones(1 + rank))

    @on_ranks(2, backend="mpi")
    def test_mpi(self, rank):
        self.expect("mpi")

    @on_ranks(2, backend="gloo")
    def test_a_programs_own_backend_is_left_alone(self, rank):
        dist.Backend.register_backend("own", dist.ProcessGroupGloo, devices="cpu")
        group, _ = dist.new_group(backend="own"), dist.new_group(backend="own")
        self.assertEqual(carriers(group), ["gloo:all_reduce"])
        with self.assertRaisesRegex(ValueError, "runs on own, and not on Plait"):
            plait.plugin(group)
        self.expect_said(
            rank,
            "this job of 2 ranks runs on shm, in place of gloo",
            'groups that ask for "own" do not run on Plait',
        )

    @on_ranks(2, backend="gloo")
    def test_a_rank_outside_a_group_has_no_plugin_for_it(self, rank):
        with self.assertRaisesRegex(ValueError, "not a member"):
            plait.plugin([dist.new_group([1]), dist.new_group([0])][rank])

    @on_ranks(2, backend="gloo")
    def test_a_mesh_takes_plaits_options(self, rank):
        override = {0: ("gloo", plait.Options("example"))}
        mesh = init_device_mesh("cpu", (2,), backend_override=override)
        self.assertEqual(plait.plugin(mesh.get_group()), "example")

    @on_ranks(3, killed=[1], backend="gloo")
    def test_shrinking_keeps_the_name(self, rank):
        self.meet("ready")
        if rank == 1:
            os.kill(os.getpid(), 9)
        with self.assertRaises(dist.DistBackendError) as caught:
            dist.barrier()
        dist.shrink_group(caught.exception.lost_ranks)
        self.expect("gloo")

    @on_ranks(2, backend="gloo")
    def test_plaits_ddp(self, rank):
        model = plait.ddp.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * rank])).backward()
        self.same(model.module.weight.grad, torch.ones(1, 1))


class Ignored(Replaced):
    variables = {"GLOO_SOCKET_IFNAME": "lo,eth9", "NCCL_DEBUG": "INFO", "TORCH_NCCL_NAN_CHECK": "1"}

    @on_ranks(2, backend="gloo", pg_options=dist.ProcessGroupGloo._Options())
    def test_each_is_named_once(self, rank):
        for backend in ("gloo", "nccl", "nccl"):
            dist.new_group([1], backend=backend, pg_options=dist.ProcessGroupGloo._Options())
        self.expect_said(
            rank,
            "this job of 2 ranks runs on shm, in place of gloo",
            "ignoring another backend's settings: pg_options (ProcessGroupGloo._Options), "
            "GLOO_SOCKET_IFNAME after its first name",
            "ignoring another backend's settings: NCCL_DEBUG, TORCH_NCCL_NAN_CHECK",
        )

    @on_ranks(2, backend="ucc")
    def test_a_splits_options(self, rank):
        options = dist.ProcessGroupGloo._Options()
        split = dist.group.WORLD.split_group([0, 1], opts=options, group_name="split")
        self.assertEqual(carriers(split), ["plait:all_reduce"])
        self.expect_said(
            rank,
            "this job of 2 ranks runs on shm, in place of ucc",
            "ignoring another backend's settings: pg_options (ProcessGroupGloo._Options)",
        )


class Starting(unittest.TestCase):
    def start(self, variables, backend="gloo", size=1):
        os.environ.update(variables)
        _replacing.replace_backends()
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=size)

    def check(self, body):
        self.assertEqual(fork_ranks(1, lambda rank: body()), [0])

    def test_gloos_interface_is_plaits(self):
        def body():
            with self.assertRaisesRegex(dist.DistBackendError, "no network interface .absent0"):
                self.start({"GLOO_SOCKET_IFNAME": "absent0,lo"})

        self.check(body)

    def test_plaits_own_interface_comes_first(self):
        def body():
            with mock.patch.object(sys, "stderr", io.StringIO()) as errors:
                self.start({"GLOO_SOCKET_IFNAME": "absent0", "PLAIT_OPTIONS": "Interface=lo"})
            self.assertIn("settings: GLOO_SOCKET_IFNAME", errors.getvalue())

        self.check(body)

    def test_a_misspelled_backend_is_still_refused(self):
        def body():
            with self.assertRaisesRegex(AssertionError, "Unknown backend type glo"):
                self.start({}, "glo")

        self.check(body)

    def test_mpis_ranks_come_from_its_launcher(self):
        def body(rank):
            os.environ.update(OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE="2")
            _replacing.replace_backends()
            dist.init_process_group("mpi", f"file://{directory}/store", rank=0, world_size=0)
            self.assertEqual((dist.get_rank(), dist.get_world_size()), (rank, 2))
            dist.barrier()

        with tempfile.TemporaryDirectory() as directory:
            self.assertEqual(fork_ranks(2, body), [0, 0])

    def test_a_rank_that_is_not_on_plait_is_named(self):
        def body():
            def say(message):
                os._exit("still waiting: rank 1 of 2 did not join" not in message)

            meeting._SECONDS_BEFORE_NOTICE, meeting.say = 0, say
            self.start({}, size=2)

        self.check(body)


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
