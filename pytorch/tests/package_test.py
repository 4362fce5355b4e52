"""The package in fresh interpreters. tools/checks/package installs it with pip."""

import os
import subprocess
import sys
import tempfile
import unittest

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

mesh = init_device_mesh("cpu", (2,))
named = dist.new_group(backend="gloo")
total = torch.ones(1)
dist.all_reduce(total, group=named)
print(dist.get_backend(), dist.get_backend(named), total.item(), sys.argv[1:], __name__)
layer = torch.nn.Linear(2, 2)
model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
model(torch.ones(2)).sum().backward()
for line in open("/proc/self/maps"):
    low, high = (int(each, 16) for each in line.split()[0].split("-"))
    if low <= layer.bias.grad.data_ptr() < high:
        print("the bucket is", line.split()[1])
# It exits with its groups open, and with a future that nothing will complete.
dist.irecv(total, 1 - dist.get_rank()).get_future().then(print)
"""


def python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def command(*arguments):
    return python("-m", "plait", *arguments)


class Package(unittest.TestCase):
    def test_the_command_has_the_plugins(self):
        code, output = command("info")
        self.assertEqual(code, 0)
        self.assertIn("Backends: example, gloo, mpi, nccl, shm, ucx.", output)

    def test_launch_runs_an_unmodified_script(self):
        with tempfile.TemporaryDirectory() as directory:
            script = os.path.join(directory, "script.py")
            with open(script, "w") as file:
                file.write(SCRIPT)
            launch = [sys.executable, "-m", "plait.launch", script, "--rate", "1"]
            code, output = command("run", "-n", "2", "--", *launch)
        self.assertEqual(code, 0, output)
        self.assertEqual(output.count("undefined gloo 2.0 ['--rate', '1'] __main__"), 2, output)
        self.assertEqual(output.count("the bucket is rw-s"), 2, output)


if __name__ == "__main__":
    unittest.main()
