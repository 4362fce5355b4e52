"""Runs the tests in torchft's wheel that use its ProcessGroupGloo, with Plait's in its place."""

import socket
import sys
import unittest

import torch.distributed as dist
from torchft import parameter_server_test, process_group_test
from torchft.checkpointing import pg_transport_test

from plait.torchft import ProcessGroupPlait

TESTS = [
    "process_group_test.ProcessGroupTest.test_gloo_apis_0_cpu",
    "process_group_test.ProcessGroupTest.test_gloo_timeout",
    "process_group_test.ProcessGroupTest.test_functional_collectives",
    "process_group_test.NormalGlooMultiPgTest",
    "parameter_server_test",
    "checkpointing.pg_transport_test.PGTransportTest.test_pg_transport_gloo",
]
FEWEST_PASSES = 22


class WhatGlooLacks(process_group_test.MultiPgBaseTest):
    WORLD_SIZE = 3

    def test_collectives(self):
        for collective in process_group_test.NormalGlooMultiPgTest.SKIP:
            self._run_with_resiliency(collective)


class Result(unittest.TextTestResult):
    def stopTest(self, test):
        # Some leave a default group behind, and another makes its own.
        if dist.is_initialized():
            dist.destroy_process_group()
        super().stopTest(test)


# The parameter server advertises this name, and the tests must stay on loopback.
socket.gethostname = lambda: "localhost"
for module in (process_group_test, parameter_server_test, pg_transport_test):
    assert hasattr(module, "ProcessGroupGloo")
    module.ProcessGroupGloo = ProcessGroupPlait
suite = unittest.defaultTestLoader.loadTestsFromNames([f"torchft.{each}" for each in TESTS])
suite.addTest(WhatGlooLacks("test_collectives"))
result = unittest.TextTestRunner(verbosity=2, buffer=True, resultclass=Result).run(suite)
sys.exit(not result.wasSuccessful() or result.testsRun - len(result.skipped) < FEWEST_PASSES)
