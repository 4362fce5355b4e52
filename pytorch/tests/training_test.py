"""PyTorch's parallelisms on Plait, under torchrun."""

import os
import subprocess
import sys
import tempfile
import unittest

SCRIPT = os.path.join(os.path.dirname(__file__), "parallelisms.py")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
ANY_PORT = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


class Training(unittest.TestCase):
    def test_each_matches_a_single_process(self):
        with tempfile.TemporaryDirectory() as directory:
            command = [
                sys.executable,
                *TORCHRUN,
                *ANY_PORT,
                "-m",
                "plait.launch",
                SCRIPT,
                directory,
            ]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        for name in ("DDP", "FSDP2", "tensor parallelism", "pipelining", "checkpoint"):
            self.assertEqual(output.count(f"{name} matches on gloo, over shm"), 2, output)


if __name__ == "__main__":
    unittest.main()
