"""Runs the commands of docs/frameworks.md on Plait, and without plait.launch on Gloo.

The profiler must show that Plait ran every collective, and the results must be Gloo's.
tools/checks/frameworks installs what this needs.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
PAGE = (HERE.parents[2] / "docs/frameworks.md").read_text()
WAY_IN = re.compile(r"(^python )?-m plait\.launch |PLAIT_LAUNCH=1 ")


def lines_of(heading, kind):
    """The lines of the section's blocks of that kind."""
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(^##|\Z)", PAGE, re.M | re.S)[1]
    lines = "".join(re.findall(rf"^```{kind}\n(.*?)^```", section, re.M | re.S)).splitlines()
    assert lines, f"{heading} has no {kind} block"
    return lines


class Frameworks(unittest.TestCase):
    def run_job(self, command, program, prelude="", **variables):
        self.directory = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        shutil.copy(HERE / "experiment.py", self.directory)
        (self.directory / "train.py").write_text(prelude + (HERE / program).read_text())
        print(command, variables or "", flush=True)
        return subprocess.run(
            ["timeout", "900", "bash", "-c", command],
            cwd=self.directory,
            env={**os.environ, **variables, "EVIDENCE": str(self.directory)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def evidence(self, *arguments, **others):
        done = self.run_job(*arguments, **others)
        self.assertEqual(done.returncode, 0, done.stdout)
        return [torch.load(self.directory / f"{rank}.pt") for rank in range(2)], done.stdout

    def on_gloo(self, command, program, **variables):
        plain = re.sub("^train.py", "python train.py", WAY_IN.sub("", command))
        ranks, output = self.evidence(plain, program, **variables)
        self.assertNotIn("plait:", output)
        for rank in ranks:
            self.assertEqual(rank["events"].keys() & {"gloo", "plait"}, {"gloo"})
        return ranks

    def expect_carried(self, ranks, on_gloo):
        for actual, expected in zip(ranks, on_gloo, strict=True):
            self.assertNotIn("gloo", actual["events"])
            self.assertEqual(actual["events"]["plait"], actual["events"]["c10d"])
            torch.testing.assert_close(actual["result"], expected["result"])
        print(f"  Plait ran all {ranks[0]['events']['plait']} of rank 0's calls", flush=True)

    def follow(self, heading, program, **variables):
        commands = lines_of(heading, "sh")
        on_gloo = self.on_gloo(commands[0], program, **variables)
        for command in commands:
            ranks, output = self.evidence(command, program, **variables)
            self.expect_carried(ranks, on_gloo)
            self.assertEqual([rank["backend"] for rank in ranks], ["gloo", "gloo"])
            self.assertEqual(output.count("plait: this job of 2 ranks runs on shm"), 1, output)
        return on_gloo

    def test_trainer(self):
        on_gloo = self.follow("Trainer", "with_trainer.py")
        heading = '`ddp_backend="plait"`'
        (command,), prelude = lines_of(heading, "sh"), "\n".join([*lines_of(heading, "python"), ""])
        self.expect_carried(self.evidence(command, "with_trainer.py", prelude)[0], on_gloo)
        refused = self.run_job(command, "with_trainer.py", DDP_BACKEND="plait")
        self.assertIn(lines_of(heading, "text")[0], refused.stdout)

    def test_accelerate(self):
        self.follow("Accelerate", "with_accelerate.py")

    def test_lightning(self):
        for strategy in ("ddp", "ddp_spawn", "ddp_fork"):
            with self.subTest(strategy):
                self.follow("Lightning", "with_lightning.py", STRATEGY=strategy)

    def test_deepspeed(self):
        self.follow("DeepSpeed", "with_deepspeed.py")

    def test_tensor_parallelism(self):
        self.follow("Tensor parallelism in transformers", "with_tensor_parallelism.py")

    def test_spawn(self):
        self.follow("`mp.spawn`", "with_spawn.py")

    def test_the_variable(self):
        self.follow("When the command cannot change", "with_spawn.py")


if __name__ == "__main__":
    unittest.main()
