"""Runs the CPU tests of the installed PyTorch's own distributed_test.py, at three ranks.

PLAIT_BACKEND chooses the plugin. With --backend=gloo it runs them on PyTorch's Gloo instead.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import tempfile
import unittest
from concurrent import futures
from unittest import mock

import torch
from ranks import fork_ranks

SIZE = 3
# These match Gloo's name, or its wording for a timeout of zero.
GLOOS_OWN = {"test_ddp_logging_data_cpu", "test_monitored_barrier_gloo_rank_0_timeout"}
if torch.__version__ < "2.14":
    # Its monitored_barrier refuses every other backend by name.
    GLOOS_OWN |= {"test_monitored_barrier_gloo", "test_monitored_barrier_gloo_subgroup"}
    GLOOS_OWN.add("test_barrier_timeout_arg")
FEWEST_PASSES = 87 if torch.__version__ < "2.14" else 89


class LikeGloo(str):
    """A name that also equals "gloo", so that the tests for Gloo are chosen."""

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash("gloo")


def load_tests_for(backend):
    from torch.testing._internal.common_distributed import DistTestCases

    DistTestCases.backend_feature["plugin"].add(backend)
    os.environ.update(WORLD_SIZE=str(SIZE), INIT_METHOD="file://")
    with mock.patch.object(os, "environ", {**os.environ, "BACKEND": LikeGloo(backend)}):
        from torch.testing._internal.distributed import distributed_test as upstream
    os.environ["BACKEND"] = backend
    upstream.PROFILING_SUPPORTED_BACKENDS.append(backend)
    upstream.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    bases = (upstream.TestDistBackend, upstream.DistributedTest._DistTestBase)
    return upstream, type("Upstream", bases, {})


def run(name):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    if backend != "gloo" and name in GLOOS_OWN:
        return "left out, as Gloo's own"
    if getattr(getattr(tests, name), "__unittest_skip__", False):
        return "skipped"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TEMP_DIR"] = scratch
        for folder in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{scratch}/{folder}")
        upstream.INIT_METHOD = f"file://{scratch}/second"
        # A rank sends its traceback there, and also logs it.
        _, pipe = multiprocessing.Pipe()
        codes = fork_ranks(SIZE, lambda rank: tests._run(rank, name, f"{scratch}/first", pipe))
    if set(codes) == {0}:
        return "passed"
    return "skipped" if set(codes) <= {skip.exit_code for skip in TEST_SKIPS.values()} else "failed"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="plait")
parser.add_argument("-k", default="", help="only the tests whose names have this")
arguments = parser.parse_args()
backend = arguments.backend
upstream, tests = load_tests_for(backend)
tests.setUpClass()
names = [name for name in unittest.defaultTestLoader.getTestCaseNames(tests) if arguments.k in name]
outcomes = collections.Counter()
# They spend most of their time asleep.
with futures.ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
    for name, outcome in zip(names, pool.map(run, names), strict=True):
        outcomes[outcome] += 1
        if outcome != "skipped":
            print(name, outcome, flush=True)
print(dict(outcomes), "(PyTorch skips those for GPUs and for other backends)")
sys.exit(outcomes["failed"] != 0 or outcomes["passed"] < (1 if arguments.k else FEWEST_PASSES))
