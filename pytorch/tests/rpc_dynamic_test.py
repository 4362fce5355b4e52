"""RPC with no world size. The C++ tests in rpc/ have its races."""

import ctypes
import os
import signal
import tempfile
import threading
import unittest

import torch
import torch.distributed as dist
from ranks import fork_ranks, import_before_forking, listening_addresses, reserved_port
from workers import WorkersTest

import plait.autograd
from plait import rpc
from plait.nn import RemoteModule
from plait.optim import DistributedOptimizer


def names():
    return [each.name for each in rpc.get_worker_infos()]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def owner_of(ref):
    return ref.owner()


class Dynamic(WorkersTest):
    def run_processes(self, *bodies, killed=()):
        """Each starts with an address in its environment."""

        def body(index):
            os.environ.pop("WORLD_SIZE", None)
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
            self.store = dist.FileStore(f"{self.directory}/signals")
            self.store.set("size", str(len(bodies) - len(killed)))
            bodies[index]()

        with tempfile.TemporaryDirectory() as self.directory, reserved_port() as port:
            expected = [-signal.SIGKILL if index in killed else 0 for index in range(len(bodies))]
            self.assertEqual(fork_ranks(len(bodies), body), expected)

    def tell(self, news):
        self.store.set(news, "")

    def hear(self, news):
        self.store.wait([news])

    def test_a_backward_pass_spans_a_death_and_a_return_of_the_first_worker(self):
        def first():
            rpc.init_rpc("first", rank=0)
            self.assertEqual(listening_addresses() - {"::1"}, {"127.0.0.1"})
            self.tell("started")
            signal.pause()

        def first_again():
            self.hear("died")
            rpc.init_rpc("first", rank=0)
            self.assertEqual(names(), ["first", "trainer", "server"])
            self.tell("back")
            self.hear("trained")
            rpc.shutdown()
            self.meet("over")

        def server():
            self.hear("started")
            rpc.init_rpc("server", rank=70)
            self.tell("serving")
            self.meet("over")
            rpc.shutdown()

        def trainer():
            self.hear("serving")
            rpc.init_rpc("trainer", rank=5)
            self.assertEqual(rpc.get_worker_info("server"), rpc.WorkerInfo("server", 70))
            layer = RemoteModule("rank:70/cpu", torch.nn.Linear, (2, 1), {"bias": False})
            (weight,) = layer.remote_parameters()
            before = weight.to_here()
            optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
            stale = rpc.remote("first", list)
            self.eventually(stale.confirmed_by_owner)
            with plait.autograd.context() as context:
                loss = layer.forward(torch.tensor([1.0, 2.0])).sum()
                self.assertRaisesRegex(RuntimeError, '"first".*died', rpc.rpc_sync, "first", die)
                self.assertRaisesRegex(RuntimeError, "any more", rpc.get_worker_info, "first")
                self.tell("died")
                self.hear("back")
                plait.autograd.backward(context, [loss])
                optimizer.step(context)
            self.same(weight.to_here(), before - torch.tensor([[1.0, 2.0]]))
            self.assertEqual(rpc.remote("first", abs, (-1,)).to_here(), 1)
            self.assertEqual(stale.owner(), rpc.WorkerInfo("first", 0))
            self.assertRaisesRegex(RuntimeError, '"first".*died.*joined again', stale.to_here)
            self.assertRaisesRegex(RuntimeError, "has left the job", stale.rpc_sync().copy)
            with self.assertRaisesRegex(RuntimeError, "owner has left the job"):
                rpc.rpc_sync("first", owner_of, (stale,))
            self.tell("trained")
            self.eventually(lambda: names() == ["trainer", "server"], names)
            self.meet("over")
            rpc.shutdown()

        self.run_processes(first, first_again, server, trainer, killed=[0])

    def test_mistakes_are_refused(self):
        def member():
            rpc.init_rpc("member", rank=1)
            self.tell("started")
            self.meet("over")

        def newcomer():
            self.hear("started")
            for name, rank, why in (("member", 2, '"member" is in use'), ("new", 1, "1 is in use")):
                self.assertRaisesRegex(RuntimeError, why, rpc.init_rpc, name, rank=rank)
            self.assertRaisesRegex(ValueError, "rank -2", rpc.init_rpc, "new", rank=-2)
            os.environ["WORLD_SIZE"] = "8"
            rpc.init_rpc("new", rank=2, world_size=0)
            for nobody in ("nobody", 0, -1, 1 << 40, None, rpc.WorkerInfo("member", 2)):
                self.assertRaisesRegex(RuntimeError, "no worker.*member", rpc.rpc_sync, nobody, int)
            self.assertEqual(rpc.rpc_sync(rpc.WorkerInfo("member", 1), names), ["member", "new"])
            self.meet("over")

        self.run_processes(member, newcomer)

    def test_beside_a_process_group_and_after_a_job_of_fixed_size(self):
        def process(rank):
            dist.init_process_group("plait", rank=rank, world_size=2)
            if rank == 0:
                rpc.init_rpc("fixed", rank=0, world_size=1)
            dist.barrier()
            if rank == 1:
                self.assertRaisesRegex(RuntimeError, "world_size", rpc.init_rpc, "w1", rank=1)
            dist.barrier()
            if rank == 0:
                rpc.shutdown()
            rpc.init_rpc(f"w{rank}", rank=rank)
            dist.barrier()
            self.assertEqual(rpc.rpc_sync(1 - rank, rpc.get_worker_info).name, f"w{1 - rank}")
            dist.barrier()
            rpc.shutdown()

        self.run_processes(lambda: process(0), lambda: process(1))

    def test_a_worker_that_holds_the_gil_holds_up_no_newcomer(self):
        reading, writing = os.pipe()

        def busy():
            rpc.init_rpc("busy", rank=0)
            self.tell("started")
            # Unlike CDLL, it keeps the GIL.
            ctypes.PyDLL(None).read(reading, ctypes.create_string_buffer(1), 1)

        def newcomers():
            self.hear("started")
            for rank in (1, 2):
                rpc.init_rpc("new", rank=rank)
                # It occupies a thread of the agent's, which then waits for the GIL.
                rpc.rpc_async("busy", int)
                rpc.shutdown(graceful=False)
            os.write(writing, b"x")

        self.run_processes(busy, newcomers)

    def test_ctrl_c_ends_the_wait_for_a_stopped_job(self):
        def member():
            rpc.init_rpc("member", rank=0)
            self.store.set("pid", str(os.getpid()))
            signal.pause()

        def newcomer():
            pid = int(self.store.get("pid"))
            os.kill(pid, signal.SIGSTOP)
            try:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                self.assertRaises(KeyboardInterrupt, rpc.init_rpc, "new", rank=1)
            finally:
                os.kill(pid, signal.SIGKILL)
            rpc.init_rpc("new", rank=1)
            self.assertEqual(names(), ["new"])

        self.run_processes(member, newcomer, killed=[0])


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
