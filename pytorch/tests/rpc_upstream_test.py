"""Runs the installed PyTorch's own RPC, autograd, optimizer and RemoteModule tests on Plait.

An expected error must have the right type, and may have any text.
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from concurrent import futures
from pathlib import Path

import torch.distributed.autograd
import torch.distributed.nn
import torch.distributed.optim
import torch.distributed.rpc
from ranks import fork_ranks, import_before_forking
from torch.testing._internal.common_utils import TestCase

import plait.autograd
import plait.nn
import plait.optim
import plait.rpc

MODULES = [
    "dist_utils",
    "distributed.rpc.rpc_test",
    "distributed.rpc.dist_autograd_test",
    "distributed.rpc.dist_optimizer_test",
    "distributed.nn.api.remote_module_test",
]
REPLACEMENTS = [
    (torch.distributed.rpc, plait.rpc),
    (torch.distributed.rpc.RRef, plait.rpc.RRef),
    (torch.distributed.rpc.WorkerInfo, plait.rpc.WorkerInfo),
    (torch.distributed.autograd, plait.autograd),
    (torch.distributed.optim.DistributedOptimizer, plait.optim.DistributedOptimizer),
    (torch.distributed.nn.RemoteModule, plait.nn.RemoteModule),
]


class OnPlait:
    """What PyTorch's tests need of an agent's fixture."""

    rpc_backend = plait.rpc.BackendType.TENSORPIPE

    @property
    def rpc_backend_options(self):
        return plait.rpc.TensorPipeRpcBackendOptions(init_method=self.init_method)

    def get_shutdown_error_regex(self):
        return ""

    def get_timeout_error_regex(self):
        return ""

    def _create_remote_module_iter(self, remote_device, modes=None):
        """Two tests would go on to a second module, which is private API and TorchScript."""
        return super()._create_remote_module_iter(
            remote_device, [classes["ModuleCreationMode"].MODULE_CTOR]
        )

    def assertRaisesRegex(self, kind, _text, *args, **kwargs):
        return self.assertRaises(kind, *args, **kwargs)


def load_classes():
    """By name, with Plait's modules in the place of PyTorch's."""
    classes = {}
    for name in MODULES:
        names = vars(importlib.import_module(f"torch.testing._internal.{name}"))
        for key, value in names.items():
            names[key] = next((ours for theirs, ours in REPLACEMENTS if value is theirs), value)
        classes |= names
    return classes


def on_plait(base):
    """Some tests send themselves, so pickle must find their class."""
    globals()[base.__name__] = type(
        base.__name__, (OnPlait, base, TestCase), {"__module__": __name__}
    )
    return globals()[base.__name__]


def listed_tests():
    lines = Path(__file__).with_name("rpc_upstream_tests.txt").read_text().splitlines()
    for word in " ".join(line for line in lines if not line.startswith("#")).split():
        if word.endswith(":"):
            group = word[:-1]
        else:
            yield f"{group}.test_{word}"


def run(name):
    group, method = name.split(".")
    if not hasattr(classes[group], method):
        return "skipped, since this PyTorch lacks it"
    test = on_plait(classes[group])(method)
    skipped = 77

    def body(rank):
        test.rank, test.file_name = rank, f"{scratch}/store"
        try:
            getattr(test, method)()
        except unittest.SkipTest:
            sys.exit(skipped)

    with tempfile.TemporaryDirectory() as scratch:
        codes = set(fork_ranks(test.world_size, body))
    return "passed" if codes == {0} else "skipped by PyTorch" if codes == {skipped} else "failed"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--every", type=int, default=4, metavar="N", help="each Nth test; 1 for all")
parser.add_argument("-k", default="", help="only the tests whose names have this")
arguments = parser.parse_args()
# Some would take a rank or a size from there, where they are meant to find none.
os.environ.pop("RANK", None)
os.environ.pop("WORLD_SIZE", None)
import_before_forking()
classes = load_classes()
chosen = [name for name in listed_tests() if arguments.k in name]
every = 1 if arguments.k else arguments.every
chosen = [name for i, name in enumerate(chosen) if i % every == 0 or "dynamic" in name]
outcomes = collections.Counter()
# Many spend most of their time asleep.
with futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    for name, outcome in zip(chosen, pool.map(run, chosen), strict=True):
        outcomes[outcome] += 1
        print(name, outcome, flush=True)
print(dict(outcomes))
sys.exit(outcomes["failed"] != 0 or outcomes["passed"] < 0.9 * max(len(chosen), 1))
