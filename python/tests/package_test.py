"""The package's names and types. Under -S a Python finds neither PyTorch nor NumPy."""

import importlib.util
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from ranks import python

# tools/checks/lint checks the package itself. Reading PyTorch's types here would take a minute.
MYPY_SETTINGS = """
[mypy]
strict = True
[mypy-torch.*]
follow_imports = skip
[mypy-plait.*]
ignore_errors = True
"""
TYPED = """
from array import array
from typing import assert_type
import numpy as np, plait

group = plait.Group()
x = array("f", [1])
assert_type(group.allreduce(x), array[float])
assert_type(group.iallgather(np.ones(1), x).wait(), array[float])
assert_type(group.gather(b"", bytearray()), bytearray | None)
assert_type(group.irecv(plait.shared_array(1)).wait().source, int)
assert_type(group.split(0), plait.Group)
assert_type(group.split(None), plait.Group | None)
group.allreduce([1])  # type: ignore[type-var]
group.allreduce(x, "mean")  # type: ignore[arg-type]
"""


class Names(unittest.TestCase):
    def test_a_group_imports_neither_pytorch_nor_numpy(self):
        program = """
            import sys, plait
            plait.Group(rank=0, size=1).allreduce(plait.shared_buffer(1))
            print({"torch", "numpy"} & set(sys.modules), "ddp" in dir(plait), plait.__version__)
        """
        self.assertRegex(python(program)[1], r"^set\(\) True \d+\.\d+\.\d+\n$")

    def test_beside_a_process_group_that_has_the_launchers_port(self):
        program = """
            import os, array, plait, torch.distributed as dist
            if os.environ["BY_HAND"]:
                del os.environ["PLAIT_STORE_PORT"]
            before = os.environ.get("PLAIT_STORE_PORT")
            dist.init_process_group("gloo")
            print("sum", plait.Group(timeout=20).allreduce(array.array("i", [1]))[0])
            assert os.environ.get("PLAIT_STORE_PORT") == before
            dist.destroy_process_group()
        """
        for by_hand in ("", "1"):
            code, output = python(program, ranks=2, BY_HAND=by_hand, GLOO_SOCKET_IFNAME="lo")
            self.assertEqual((code, output.count("sum 2")), (0, 2), output)

    def test_without_pytorch(self):
        program = """
            import plait, pydoc
            from plait import *
            manual = pydoc.plain(pydoc.render_doc(plait))
            print(Group, "ddp" in dir(plait), "isend" in manual)
            from plait import Options
        """
        _, output = python(program, flags=["-S"])
        self.assertIn("Group'> False True\n", output)
        self.assertIn("ModuleNotFoundError: plait.Options needs PyTorch", output)


@unittest.skipUnless(importlib.util.find_spec("mypy"), "this Python has no mypy")
class Types(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(cls.scratch.cleanup)
        cls.directory = Path(cls.scratch.name)
        (cls.directory / "program.py").write_text(TYPED)
        (cls.directory / "mypy.ini").write_text(MYPY_SETTINGS)

    def run_tool(self, *arguments):
        done = subprocess.run([sys.executable, "-m", *arguments], cwd=self.directory)
        self.assertEqual(done.returncode, 0)

    def test_a_programs_types(self):
        self.run_tool("mypy", "program.py")

    def test_the_stub_matches_the_extension(self):
        self.run_tool("mypy.stubtest", "--mypy-config-file=mypy.ini", "plait._core")


if __name__ == "__main__":
    unittest.main()
