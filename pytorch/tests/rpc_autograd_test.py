"""plait.autograd, plait.optim and plait.nn."""

import copy
import itertools
import operator
import os
import signal
import threading
import unittest
from concurrent import futures

import torch
import torch.distributed as dist
from ranks import import_before_forking
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from workers import WorkersTest, on_workers

import plait
from plait import autograd, rpc
from plait.nn import RemoteModule
from plait.optim import DistributedOptimizer

# Each worker has a copy, and uses its own.
WEIGHT = torch.full((1,), 10.0, requires_grad=True)


def weighted(tensor):
    return tensor * WEIGHT


def weights_gradient(context):
    return autograd.get_gradients(context).get(WEIGHT)


def apply_kept(layer, tensor):
    return layer.local_value()(tensor)


def kept_gradient(layer, context):
    return autograd.get_gradients(context)[layer.local_value().weight]


@rpc.functions.async_execution
def weighted_and_answered_without_gradients(tensor):
    future, result = torch.futures.Future(), weighted(tensor)
    torch.set_grad_enabled(False)
    future.set_result(result)
    return future


class Counted(torch.autograd.Function):
    """Counts the runs of its backward on this worker, and fails those in `failing`."""

    runs = 0
    failing = ()

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        Counted.runs += 1
        if Counted.runs in Counted.failing:
            raise ValueError("bad batch")
        return gradient


def counted(tensor):
    return Counted.apply(tensor)


def count_runs(failing=()):
    runs, Counted.runs, Counted.failing = Counted.runs, 0, failing
    return runs


def relay(tensor, *route):
    result = counted(tensor)
    return rpc.rpc_sync(route[0], relay, (result, *route[1:])) if route else result


def interrupt_in_backward(tensor, process):
    def hook(_):
        os.kill(process, signal.SIGINT)
        gate.wait(30)

    result = tensor * 2
    result.register_hook(hook)
    return result


gate = threading.Event()


def open_gate():
    gate.set()


def gradient_of(leaf, make_loss):
    with autograd.context() as context:
        autograd.backward(context, [make_loss().sum()])
        return autograd.get_gradients(context).get(leaf)


def raise_in_backward(tensor):
    result = tensor * 2
    result.register_hook(lambda _: 1 / 0)
    return result


class Gradients(WorkersTest):
    @on_workers(2)
    def test_a_call_with_gradients_off_is_a_constant(self):
        x = torch.ones(1, requires_grad=True)
        calls = [
            lambda: rpc.rpc_sync("w1", weighted, (x,)),
            lambda: rpc.rpc_async("w1", weighted, (x,)).wait(),
            lambda: rpc.remote("w1", weighted, (x,)).to_here(),
            lambda: rpc.rpc_sync("w1", torch.relu_, (x,)),
            lambda: made_with_gradients.to_here(),
        ]
        for mode, call in itertools.product([torch.no_grad, torch.inference_mode], calls):
            with autograd.context() as context:
                made_with_gradients = rpc.remote("w1", weighted, (x,))
                with mode():
                    target = call()
                autograd.backward(context, [3 * x + target])
                self.assertEqual(autograd.get_gradients(context)[x].item(), 3)
                self.assertIsNone(rpc.rpc_sync("w1", weights_gradient, (context,)))

    @on_workers(2, num_worker_threads=1)
    def test_the_grad_mode_of_the_answering_thread_does_not_matter(self):
        x = torch.ones(1, requires_grad=True)
        call = ("w1", weighted_and_answered_without_gradients, (x,))
        for _ in range(10):
            self.assertEqual(gradient_of(x, lambda: rpc.rpc_sync(*call)).item(), 10)

    @on_workers(2)
    def test_each_node_of_48_residual_blocks_runs_once(self):
        x = torch.ones(1, requires_grad=True)

        def blocks():
            hidden = x
            for _ in range(48):
                hidden = counted(hidden)
                hidden = hidden + rpc.rpc_sync("w1", counted, (hidden,))
            return hidden

        self.assertEqual(gradient_of(x, blocks).item(), 2**48)
        self.assertEqual([count_runs(), rpc.rpc_sync("w1", count_runs)], [48, 48])

    @on_workers(2)
    def test_hooks_see_the_whole_gradient_once(self):
        x, seen = torch.ones(1, requires_grad=True), []
        hidden = x * 1
        hidden.register_hook(lambda gradient: seen.append(gradient.item()) or gradient.clamp(max=1))
        accumulator = hidden.grad_fn.next_functions[0][0]
        accumulator.register_prehook(lambda gradients: (gradients[0] * 5,))
        accumulator.register_hook(lambda _, gradients: seen.append(gradients[0].item()))

        def loss():
            rpc.rpc_sync("w1", weighted, (hidden,))  # It reaches no loss.
            return hidden + rpc.rpc_sync("w1", weighted, (hidden,))

        self.assertEqual((gradient_of(x, loss).item(), seen), (5, [11, 5]))

    @on_workers(2)
    def test_no_two_gradients_share_memory(self):
        x, y = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
        with autograd.context() as context:
            total = rpc.rpc_sync("w1", torch.clone, (x.view(4) + y.view(4),))
            autograd.backward(context, [(total * 2).sum()])
            autograd.backward(context, [x.sum()])
            gradients = autograd.get_gradients(context)
        self.assertEqual((gradients[x].sum().item(), gradients[y].sum().item()), (12, 8))

    @on_workers(2)
    def test_a_checkpoint_around_calls_is_recomputed_once(self):
        x, runs = torch.full((1,), 2.0, requires_grad=True), []

        def block(tensor):
            runs.append(None)
            return rpc.rpc_sync("w1", weighted, (tensor.square(),)).square()

        gradient = gradient_of(x, lambda: checkpoint(block, x, use_reentrant=False))
        self.assertEqual((gradient.item(), len(runs)), (3200, 2))

    @on_workers(3)
    def test_a_failed_pass_names_its_worker_and_spoils_no_later_one(self):
        x = torch.ones(1, requires_grad=True)
        for worker in ("w0", "w1", "w2"):
            with autograd.context() as context:
                loss = relay(x, "w1", "w2")
                rpc.rpc_sync(worker, count_runs, ([2],))
                autograd.backward(context, [loss], retain_graph=True)
                with self.assertRaisesRegex(RuntimeError, f'(?s)on worker "{worker}".*bad batch'):
                    autograd.backward(context, [loss], retain_graph=True)
                for _ in range(4):
                    autograd.backward(context, [loss], retain_graph=True)
                self.assertEqual(autograd.get_gradients(context)[x].item(), 5)

    @on_workers(2)
    def test_a_failed_pass_keeps_no_activations(self):
        with autograd.context() as context:
            hidden = torch.ones(1, requires_grad=True).exp()
            memory = StorageWeakRef(hidden.untyped_storage())
            loss = raise_in_backward(rpc.rpc_sync("w1", torch.neg, (hidden,)))
            self.assertRaisesRegex(RuntimeError, "by zero", autograd.backward, context, [loss])
        del hidden, loss
        self.eventually(memory.expired)

    @on_workers(2)
    def test_ctrl_c_ends_a_pass_that_waits_for_a_gradient(self):
        x = torch.ones(1, requires_grad=True)
        with self.assertRaises(KeyboardInterrupt):
            gradient_of(x, lambda: rpc.rpc_sync("w1", interrupt_in_backward, (x, os.getpid())))
        rpc.rpc_sync("w1", open_gate)
        self.assertEqual(gradient_of(x, lambda: rpc.rpc_sync("w1", weighted, (x,))).item(), 10)

    @on_workers(2)
    def test_sparse_tensors_and_sparse_gradients(self):
        dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
        x = dense.to_sparse().requires_grad_()
        gradient = gradient_of(x, lambda: torch.sparse.sum(rpc.rpc_sync("w1", torch.mul, (x, x))))
        self.assertTrue(gradient.is_sparse)
        self.same(gradient.to_dense(), 2 * dense)

        table = dense.requires_grad_()
        call = ("w1", nn.functional.embedding, (torch.tensor([1, 1]), table), {"sparse": True})
        gradient = gradient_of(table, lambda: rpc.rpc_sync(*call))
        self.assertTrue(gradient.is_sparse)
        self.same(gradient.to_dense(), torch.tensor([[0.0, 0.0], [2.0, 2.0]]))

    @on_workers(2)
    def test_a_pass_frees_its_activations_and_only_those(self):
        x = torch.ones(1, requires_grad=True)
        with autograd.context() as context:
            hidden = x.exp()
            memory = StorageWeakRef(hidden.untyped_storage())
            first, second = rpc.rpc_sync("w1", tuple, ([hidden, x * 2],))
            del hidden
            self.assertFalse(memory.expired())
            autograd.backward(context, [first])
            self.eventually(memory.expired)
            autograd.backward(context, [second])
            torch.testing.assert_close(autograd.get_gradients(context)[x], x.exp() + 2)

    @on_workers(2)
    def test_a_module_arrives_with_parameters_of_its_own(self):
        layers, x = nn.Sequential(nn.Linear(1, 1)), torch.tensor([3.0])
        with autograd.context() as context:
            kept = rpc.remote("w1", operator.getitem, (layers, 0))
            fetched = kept.to_here()
            alone = rpc.rpc_sync("w1", operator.mul, (layers[0].bias, 5))
            loss = rpc.rpc_sync("w1", apply_kept, (kept, x)) + fetched(2 * x) + alone
            autograd.backward(context, [loss])
            self.assertEqual(rpc.rpc_sync("w1", kept_gradient, (kept, context)), 3)
            gradients = autograd.get_gradients(context)
            self.assertEqual((gradients[fetched.weight], gradients[layers[0].bias]), (6, 5))
            self.assertNotIn(layers[0].weight, gradients)

    @on_workers(2)
    def test_a_parameter_is_sent_while_another_thread_uses_it(self):
        done = threading.Event()

        def use():
            while not done.is_set():
                WEIGHT.sin()

        with futures.ThreadPoolExecutor(1) as pool:
            pool.submit(use)
            try:
                for _ in range(500):
                    self.assertEqual(rpc.rpc_sync("w1", len, (WEIGHT,)), 1)
            finally:
                done.set()

    @on_workers(2)
    def test_retaining_changing_in_place_and_references(self):
        x = nn.Parameter(torch.tensor([-1.0, 2.0]))
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", torch.relu_, (x,)).mul_(3).sum()
            self.assertEqual(rpc.rpc_sync("w1", rpc.counts).contexts, 1)
            autograd.backward(context, [loss], retain_graph=True)
            autograd.backward(context, [loss])
            self.assertRaisesRegex(RuntimeError, "retain_graph", autograd.backward, context, [loss])
            rpc.remote("w1", torch.sum, (x,)).backward(context)
            self.same(autograd.get_gradients(context)[x], torch.tensor([1.0, 7.0]))

    @on_workers(2)
    def test_errors(self):
        x = torch.ones(2, requires_grad=True)
        with autograd.context() as context:
            result = rpc.rpc_sync("w1", raise_in_backward, (x,))
            for roots, words in (
                ([result], "one number"),
                ([torch.ones(1)], "require a gradient"),
                ([result.sum()], '"w1".*by zero'),
            ):
                self.assertRaisesRegex(Exception, words, autograd.backward, context, roots)
            self.assertEqual([rpc.rpc_sync("w1", abs, (-1,)) for _ in range(9)], [1] * 9)
            self.assertRaisesRegex(RuntimeError, "another worker", result.sum().backward)
            self.assertRaisesRegex(RuntimeError, "already in", autograd.context().__enter__)
        self.assertRaisesRegex(RuntimeError, "has ended", autograd.get_gradients, context)
        with (
            autograd.context() as context,
            self.assertRaisesRegex(RuntimeError, "another autograd"),
        ):
            autograd.backward(context, [result.sum()])


class Training(WorkersTest):
    @on_workers(3)
    def test_remote_modules_train_as_local_ones(self):
        layers = [nn.Embedding(5, 4, sparse=True), nn.Linear(4, 3), nn.Linear(3, 1)]
        alone = nn.Sequential(*copy.deepcopy(layers))
        remote = [
            RemoteModule(f"{at}/cpu", copy.copy, (layers[i],))
            for i, at in enumerate(["w1", "rank:2"])
        ]
        remote[1] = rpc.rpc_sync("w1", copy.copy, (remote[1],))
        refs = [ref for each in remote for ref in each.remote_parameters()]
        refs += map(rpc.RRef, layers[2].parameters())
        optimizer = DistributedOptimizer(torch.optim.SGD, refs, lr=0.1, momentum=0.9)
        reference = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
        for step in range(5):
            inputs = torch.tensor([step, 1])
            with autograd.context() as context:
                outputs = layers[2](remote[1].forward_async(remote[0](inputs)).wait())
                autograd.backward(context, [outputs.square().sum()])
                optimizer.step(context)
            reference.zero_grad()
            alone(inputs).square().sum().backward()
            reference.step()
        torch.testing.assert_close([ref.to_here() for ref in refs], list(alone.parameters()))
        self.assertFalse(remote[0].eval().get_module_rref().to_here().training)

    @on_workers(1)
    def test_a_step_leaves_grad_alone(self):
        x = torch.ones(1, requires_grad=True)
        own = x.grad = torch.full((1,), 7.0)
        with autograd.context() as context:
            autograd.backward(context, [2 * x])
            DistributedOptimizer(torch.optim.SGD, [rpc.RRef(x)], 0.25).step(context)
        self.assertIs(x.grad, own)
        self.assertEqual((x.item(), own.item()), (0.5, 7))

    @on_workers(3, everyone=True)
    def test_plait_ddp_averages_and_stock_ddp_is_refused(self, rank):
        if rank == 2:
            return
        dist.init_process_group("plait", f"file://{self.directory}/group", world_size=2, rank=rank)
        x = torch.tensor([rank + 1.0], requires_grad=True)

        def gradients(model):
            with autograd.context() as context:
                autograd.backward(context, [model(rpc.rpc_sync("w2", torch.mul, (x, 2)))])
                return autograd.get_gradients(context)

        model = plait.ddp.DistributedDataParallel(nn.Linear(1, 1))
        weight = model.module.weight
        earlier = [gradients(model) for _ in range(2)]
        with model.no_sync():
            self.assertEqual(gradients(model)[weight].item(), 2 * x.item())
        for each in earlier:
            self.assertEqual((each[weight].item(), each[x].item()), (3, 2 * weight.item()))
        self.assertIsNone(weight.grad)
        with self.assertRaisesRegex(RuntimeError, "would not be averaged"):
            gradients(nn.parallel.DistributedDataParallel(nn.Linear(1, 1)))
        dist.destroy_process_group()


if __name__ == "__main__":
    import_before_forking()
    unittest.main()
