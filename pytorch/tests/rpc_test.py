"""plait.rpc: calls, references, and its life beside a process group."""

import contextlib
import os
import pickle
import signal
import threading
import unittest

import torch
import torch.distributed as dist
from ranks import fork_ranks, listening_addresses, reserved_port
from torch import nn
from workers import WorkersTest, on_workers

import plait
from plait import rpc

gate = threading.Event()


def echo(*values):
    return values


def fail(text):
    raise KeyError(text)


class Refusal(Exception):
    """Its `args` are empty, so `copy` cannot make another."""

    def __init__(self, reason):
        super().__init__()
        self.reason = reason


def refuse():
    raise Refusal("no")


def interrupt():
    raise KeyboardInterrupt


class Interrupting:
    def __reduce__(self):
        return interrupt, ()


def block():
    return gate.wait(30)


def open_gate():
    gate.set()


def wait_for_gate():
    torch.futures.wait_all([rpc.rpc_async("w0", block)])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def unsendable():
    return threading.Lock()


def chain(depth, how):
    if depth == 0:
        return 0
    call = (1 - rpc.get_worker_info().id, chain, (depth - 1, how))
    if how == "wait_all":
        return 1 + torch.futures.wait_all([rpc.rpc_async(*call)])[0]
    return 1 + (rpc.rpc_sync(*call) if how == "sync" else rpc.remote(*call).to_here())


@rpc.functions.async_execution
def later(func, *args):
    return rpc.rpc_async("w0", func, args).then(lambda done: done.wait() + 1)


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total

    def secret(self):
        return "secret"

    @rpc.functions.async_execution
    def add_later(self, amount):
        return rpc.rpc_async("w0", abs, (amount,)).then(lambda done: self.add(done.wait()))


def add_through(ref, amount):
    return ref.rpc_sync().add(amount)


def increment_first(first, *others):
    first.add_(1)
    return first, *others


class Tensors(WorkersTest):
    @on_workers(2)
    def test_strides_and_shared_storage_are_kept(self):
        image = torch.zeros(2, 3, 40, 40).contiguous(memory_format=torch.channels_last)
        for sent in (image, image[1:], torch.ones(4, 4)[:, 1:3], torch.ones(1).expand(5)):
            self.assertEqual(rpc.rpc_sync("w1", echo, (sent,))[0].stride(), sent.stride())
        for flat in (torch.zeros(4), torch.zeros(1 << 16)):
            sent = (flat, flat[1:], flat.view(torch.int32))
            whole, part, bits = rpc.rpc_sync("w1", increment_first, sent)
            self.same(part, flat[1:] + 1)
            self.same(bits, whole.view(torch.int32))
            self.assertIs(part.untyped_storage(), whole.untyped_storage())
            self.assertEqual(part.storage_offset(), 1)

    @on_workers(2)
    def test_a_small_view_travels_without_its_large_storage(self):
        large = torch.arange(1 << 16)
        for view in (large[5:8], large[::10000]):
            (back,) = rpc.rpc_sync("w1", echo, (view,))
            self.same(back, view)
            self.assertEqual(back.untyped_storage().nbytes(), view.nbytes)

    @on_workers(2, allow=[echo])
    def test_sparse_layouts(self):
        dense = torch.eye(4, 6).flip(1)
        for sent in (
            dense.to_sparse(),
            dense.to_sparse(1),
            (0 * dense).to_sparse(),
            dense.to_sparse_csr(),
            dense.expand(2, 4, 6).to_sparse_csc(),
            dense.to_sparse_bsr((2, 3)),
            dense.to_sparse_bsc((2, 3)),
        ):
            torch.testing.assert_close(rpc.rpc_sync("w1", echo, (sent,))[0], sent)
        for wrong in (
            torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False),
            torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 2), check_invariants=False),
        ):
            self.assertRaisesRegex(Exception, "index", rpc.rpc_sync, "w1", echo, (wrong,))


class Calls(WorkersTest):
    @on_workers(2)
    def test_values_and_tensors(self):
        large = torch.randn(1 << 20)
        tensors = (
            large,
            torch.arange(6).view(2, 3).t(),
            torch.tensor(1j).conj(),
            torch.empty(0, 2),
        )
        for worker in ("w1", 0, rpc.get_worker_info("w1")):
            *back, plain, again = rpc.rpc_sync(worker, echo, (*tensors, {"a": [1]}, large))
            for actual, expected in zip(back, tensors, strict=True):
                self.same(actual, expected)
            self.assertEqual(plain, {"a": [1]})
            self.assertIs(again, back[0])
            self.assertNotEqual(again.data_ptr(), large.data_ptr())
        self.same(rpc.rpc_sync("w1", torch.add, (large, large), {"alpha": 2}), 3 * large)
        layer, sparse = rpc.rpc_sync("w1", echo, (nn.Linear(2, 2), torch.eye(2).to_sparse()))
        self.assertIsInstance(layer.weight, nn.Parameter)
        self.same(sparse.to_dense(), torch.eye(2))

    @on_workers(2)
    def test_futures_are_pytorchs(self):
        futures = [
            rpc.rpc_async("w1", abs, (-each,)).then(lambda f: f.wait() + 1) for each in range(9)
        ]
        self.assertEqual(torch.futures.wait_all(futures), list(range(1, 10)))
        self.assertEqual(rpc.rpc_async("w1", later, (abs, -4)).wait(), 5)
        self.assertEqual(rpc.remote("w1", later, (abs, -4)).to_here(), 5)

    @on_workers(2)
    def test_errors_have_their_type_origin_and_traceback(self):
        for call in (
            lambda: rpc.rpc_sync("w1", fail, ("lost",)),
            rpc.rpc_async("w1", fail, ("lost",)).wait,
            rpc.remote("w1", fail, ("lost",)).to_here,
        ):
            with self.assertRaisesRegex(KeyError, 'on worker "w1".*lost.*Traceback.*in fail'):
                call()
        self.assertRaisesRegex(RuntimeError, "lost", rpc.rpc_sync, "w1", later, (fail, "lost"))
        self.assertRaisesRegex(RuntimeError, "cannot be sent.*lock", rpc.rpc_sync, "w1", unsendable)
        self.assertRaisesRegex(RuntimeError, "no worker 'w9' among w0, w1", rpc.rpc_sync, "w9", abs)
        self.assertRaisesRegex(TypeError, "must be a tuple", rpc.rpc_sync, "w1", abs, 3)
        self.assertRaisesRegex(RuntimeError, "own threads", rpc.rpc_sync, "w1", rpc.shutdown)
        self.assertRaisesRegex(RuntimeError, "already initialized", rpc.init_rpc, "x", None, 0, 1)

    @on_workers(2)
    def test_a_future_fails_with_an_error_that_cannot_be_copied(self):
        future = rpc.rpc_async("w1", refuse)
        self.eventually(future.done)
        with self.assertRaises(Refusal) as raised:
            future.wait()
        self.assertRegex(raised.exception.reason, 'on worker "w1"')

    @on_workers(2)
    def test_a_future_fails_if_reading_its_answer_is_interrupted(self):
        future = rpc.rpc_async("w1", Interrupting)
        self.eventually(future.done)
        self.assertRaisesRegex(RuntimeError, "interrupted", future.wait)

    @on_workers(2, rpc_timeout=45)
    def test_wait_all_ends_at_the_first_failure(self):
        self.assertEqual(rpc.get_rpc_timeout(), 45)
        futures = [rpc.rpc_async("w1", block), rpc.rpc_async("w1", fail, ("lost",))]
        self.assertRaisesRegex(KeyError, "lost", torch.futures.wait_all, futures)
        self.assertFalse(futures[0].done())
        rpc.rpc_sync("w1", open_gate)

    @on_workers(2)
    def test_a_failed_future_keeps_no_references(self):
        ref, future = rpc.remote("w1", Counter), rpc.rpc_async("w1", fail, ("lost",))
        with contextlib.suppress(KeyError):
            future.wait()
        ref.to_here()

    @on_workers(2)
    def test_what_is_left_out_is_refused_by_name(self):
        with self.assertRaisesRegex(NotImplementedError, "device maps"):
            rpc.TensorPipeRpcBackendOptions().set_device_map("w1", {0: 1})
        with self.assertRaisesRegex(ValueError, "device maps"):
            rpc.rpc_sync("w1", echo, (torch.ones(1, device="meta"),))
        with self.assertRaisesRegex(NotImplementedError, "TorchScript"):
            rpc.rpc_sync("w1", torch.jit.CompilationUnit("def f(x):\n  return x\n").f, (1,))

    @on_workers(2)
    def test_timeouts_and_ctrl_c(self):
        with self.assertRaisesRegex(RuntimeError, '"w1" failed: it timed out after 50 ms'):
            rpc.rpc_sync("w1", block, timeout=0.05)
        with self.assertRaisesRegex(Exception, "timed out after 50 ms"):
            torch.futures.wait_all(
                [rpc.rpc_async("w1", block, timeout=0.05).then(lambda f: f.wait())]
            )
        with self.assertRaises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            rpc.rpc_sync("w1", block)
        rpc.rpc_sync("w1", open_gate)

    @on_workers(2, num_worker_threads=1)
    def test_a_chain_fifty_deep_on_one_thread(self):
        for how in ("sync", "wait_all", "remote"):
            self.assertEqual(chain(50, how), 50)

    @on_workers(3, killed=[1])
    def test_a_dead_worker_fails_only_its_own_calls(self):
        self.assertRaisesRegex(RuntimeError, '"w1".*died', rpc.rpc_sync, "w1", die)
        self.assertEqual(rpc.rpc_sync("w2", abs, (-1,)), 1)

    @on_workers(2, allow=[echo, Counter, Counter.add, torch.add])
    def test_an_allow_list(self):
        values = (torch.ones(2), torch.float16, [1.5, "a"], rpc.RRef(1))
        self.assertEqual(len(rpc.rpc_sync("w1", echo, values)), 4)
        self.assertEqual(rpc.rpc_sync("w1", torch.add, (torch.ones(1), 1)).item(), 2)
        counter = rpc.remote("w1", Counter)
        self.assertEqual(counter.rpc_sync().add(2), 2)
        for call, name in (
            (lambda: rpc.rpc_sync("w1", os.getpid), "posix.getpid"),
            (lambda: rpc.rpc_sync("w1", echo, (open_gate,)), "__main__.open_gate"),
            (lambda: rpc.rpc_sync("w1", torch.mul, (1, 1)), "torch.mul"),
            (counter.rpc_sync().secret, "Counter.secret"),
        ):
            self.assertRaisesRegex(RuntimeError, f"{name} is not on this worker's allow-list", call)


class References(WorkersTest):
    @on_workers(3)
    def test_owners_proxies_and_passing(self):
        ref = rpc.remote("w1", Counter)
        self.assertEqual((ref.owner().id, ref.owner_name(), ref.is_owner()), (1, "w1", False))
        self.assertEqual(ref.rpc_sync().add(1), 1)
        self.assertEqual(ref.rpc_async().add_later(-2).wait(), 3)
        self.assertEqual(ref.remote().add(amount=3).to_here(), 6)
        self.assertEqual(rpc.rpc_sync("w2", add_through, (ref, 4)), 10)
        self.assertEqual(ref.to_here().total, 10)
        self.eventually(ref.confirmed_by_owner)
        self.assertTrue(rpc.rpc_sync("w2", rpc.RRef.confirmed_by_owner, (ref,)))
        self.assertRaisesRegex(AttributeError, "typo", ref.remote().typo)
        self.assertRaisesRegex(RuntimeError, 'on worker "w1"; fetch it', ref.local_value)
        self.assertRaisesRegex(RuntimeError, "only as part of an RPC", pickle.dumps, ref)
        self.eventually(lambda: rpc.rpc_sync("w1", rpc.counts).values == 1)

        own = rpc.RRef(Counter())
        rpc.rpc_sync("w2", add_through, (own, 7))
        self.assertIs(rpc.rpc_sync("w2", echo, (own,))[0].local_value(), own.to_here())
        self.assertEqual(own.local_value().total, 7)


class BesideAGroup(WorkersTest):
    def run_both(self, size, body):
        def start(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            body(rank)

        with reserved_port() as port:
            self.assertEqual(fork_ranks(size, start), [0] * size)

    def test_either_may_start_or_end_first_on_one_port(self):
        for first_in, first_out in ((0, 0), (0, 1), (1, 0), (1, 1)):

            def body(rank, first_in=first_in, first_out=first_out):
                def use_rpc():
                    self.assertEqual(rpc.rpc_sync(f"w{1 - rank}", abs, (-1,)), 1)

                parts = [
                    (
                        lambda: rpc.init_rpc(f"w{rank}", rank=rank, world_size=2),
                        use_rpc,
                        rpc.shutdown,
                    ),
                    (
                        lambda: dist.init_process_group("plait", rank=rank, world_size=2),
                        dist.barrier,
                        dist.destroy_process_group,
                    ),
                ]
                parts[first_in][0]()
                self.assertEqual(dist.is_initialized(), first_in == 1)
                for step in (parts[1 - first_in][0], use_rpc, dist.barrier, parts[first_out][2]):
                    step()
                for step in parts[1 - first_out][1:]:
                    step()

            self.run_both(2, body)

    def test_workers_of_one_host_listen_only_on_loopback(self):
        # Nothing may dial the last name: the launcher says that no other host is involved.
        launched = {"MASTER_ADDR": "node.invalid", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}
        for variables in ({}, {"MASTER_ADDR": "localhost"}, launched):

            def body(rank, variables=variables):
                os.environ.update(variables)
                rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
                self.assertEqual(listening_addresses(), {"127.0.0.1"})
                if variables is not launched:
                    dist.init_process_group("plait", rank=rank, world_size=2)
                    self.assertEqual(listening_addresses(), {"127.0.0.1"})
                rpc.shutdown()

            self.run_both(2, body)

    def test_four_workers_of_which_two_train(self):
        def body(rank):
            rpc.init_rpc(f"w{rank}", rank=3 - rank, world_size=4)
            if rank >= 2:
                dist.init_process_group("plait", rank=3 - rank, world_size=2)
                model = plait.ddp.DistributedDataParallel(nn.Linear(1, 1))
                for _ in range(20):
                    inputs = rpc.rpc_async(f"w{rank - 2}", torch.full, ((1,), float(rank)))
                    model.zero_grad()
                    model(inputs.wait()).backward()
                    self.assertEqual(model.module.weight.grad.item(), 2.5)
            rpc.shutdown()

        self.run_both(4, body)

    def test_stopping_frees_a_function_that_waits_for_a_future(self):
        def body(rank):
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
            if rank == 0:
                self.assertRaisesRegex(RuntimeError, "stopped", rpc.rpc_sync, "w1", wait_for_gate)
                open_gate()
            else:
                self.eventually(lambda: rpc.counts().calls == 1)
            rpc.shutdown(graceful=rank == 0)

        self.run_both(2, body)

    def test_workers_that_disagree_are_told(self):
        def body(rank):
            with self.assertRaisesRegex(RuntimeError, 'both named "same"'):
                rpc.init_rpc("same", rank=rank, world_size=2)
            with self.assertRaisesRegex(RuntimeError, "size.* [23].* [23]"):
                rpc.init_rpc(f"w{rank}", rank=rank, world_size=2 + rank)

        self.run_both(2, body)


if __name__ == "__main__":
    unittest.main()
