"""Generated RPC programs give what they give in one process, or with PyTorch's own RPC.

A failure prints its seed, for --first=SEED --programs=1.
"""

import argparse
import collections
import os
import sys
import unittest
import warnings
from concurrent import futures

import rpc_graphs
import rpc_messages
import torch
import torch.distributed.autograd
import torch.distributed.optim
import torch.distributed.rpc
from ranks import import_before_forking
from workers import WorkersTest, on_workers

import plait.autograd
import plait.optim
import plait.rpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=int, default=300, help="how many of each kind")
parser.add_argument("--first", type=int, default=0, help="the first seed")
arguments, others = parser.parse_known_args()
# Workers are forked for this many, so that none runs into its time limit.
BATCH = 500
OPTIMIZERS = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "RMSprop", "Rprop"]
needs_stock = unittest.skipUnless(torch.distributed.rpc.is_available(), "this PyTorch has no RPC")


def beside_stock(test):
    """On worker 0 of two, which both also run PyTorch's agent."""

    @on_workers(2, everyone=True)
    def run(self, rank):
        warnings.simplefilter("ignore")
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        stock = torch.distributed.rpc
        options = stock.TensorPipeRpcBackendOptions(
            init_method=f"file://{self.directory}/stock", _transports=["uv"], _channels=["basic"]
        )
        stock.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        try:
            if rank == 0:
                test(self)
        finally:
            stock.shutdown()

    return run


def new_weight():
    return torch.tensor([1.0, -2.0], requires_grad=True)


def weight_and_its_grad(ref):
    return ref.local_value().detach(), ref.local_value().grad


def train(library, optimizer_class):
    ref = library.rpc.remote("w1", new_weight)
    optimizer = library.optim.DistributedOptimizer(optimizer_class, [ref])
    for _ in range(3):
        with library.autograd.context() as context:
            library.autograd.backward(context, [ref.to_here().square().sum()])
            optimizer.step(context)
    return library.rpc.rpc_sync("w1", weight_and_its_grad, (ref,))


class Differential(WorkersTest):
    def in_batches(self, test):
        seeds = range(arguments.first, arguments.first + arguments.programs)
        for begin in range(0, len(seeds), BATCH):
            self.seeds = seeds[begin : begin + BATCH]
            test()

    def compare_graph(self, seed):
        expected = rpc_graphs.Program(seed, is_remote=False).observe()
        try:
            torch.testing.assert_close(rpc_graphs.Program(seed, is_remote=True).observe(), expected)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        elsewhere = expected["workers"][1:]
        return {
            "remote gradients": any(any(each["forms"]) for each in elsewhere),
            "remote hooks": any(each["log"] for each in elsewhere),
            "a failed pass": expected.get("failed", False),
        }

    @on_workers(rpc_graphs.WORKERS, num_worker_threads=2)
    def compare_graphs(self):
        reached = collections.Counter()
        with futures.ThreadPoolExecutor(3) as pool:
            for features in pool.map(self.compare_graph, self.seeds):
                reached.update(features)
        print(f"{len(self.seeds)} graphs agree, of which so many had {dict(reached)}")
        self.assertGreaterEqual(min(reached.values()), len(self.seeds) // 50)

    @beside_stock
    def compare_messages(self):
        for seed in self.seeds:
            ours, theirs = (
                rpc_messages.observe(seed, each.rpc, each.autograd)
                for each in (plait, torch.distributed)
            )
            self.assertEqual(ours.keys(), theirs.keys(), f"seed {seed}")
            for name, value in theirs.items():
                self.assertEqual(ours[name], value, f"seed {seed}: {name}")
        print(f"{len(self.seeds)} messages agree")

    def test_graphs_match_one_process(self):
        self.in_batches(self.compare_graphs)

    @needs_stock
    def test_messages_match_pytorchs(self):
        self.in_batches(self.compare_messages)

    @needs_stock
    @beside_stock
    def test_optimizers_with_default_arguments_match_pytorchs(self):
        for name in OPTIMIZERS:
            ours, theirs = (
                train(each, getattr(torch.optim, name)) for each in (plait, torch.distributed)
            )
            torch.testing.assert_close(ours, theirs, msg=lambda text, name=name: f"{name}: {text}")


if __name__ == "__main__":
    import_before_forking()
    unittest.main(argv=[sys.argv[0], *others])
