"""Building the adapter on first use.

PyTorch's extension tools and ninja are real. The compiler is a script, which links by copying the
adapter that Bazel built. tools/checks/package uses the real compiler.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import fork_ranks, reserved_port

from plait import _extension
from plait._adapter import AdapterError, builder, locations, meeting

(BUILT,) = locations.INSTALLED.iterdir()
COMPILER = """#!/bin/bash
[[ $1 != -v ]] || exec echo COLLECT_GCC=g++
[[ $1 != -dump* ]] || exec echo 12.2.0
[[ " $* " == *' -shared '* ]] || exec touch "${{@: -1}}"
echo link >>'{folder}/links'
{step}
cp '{built}' _C.so
"""
# The first link waits until the test opens the gate, or has ended and deleted it.
GATED = (
    "cp /proc/$$/stat '{0}/stat'; "
    "mkdir '{0}/started' && while [[ -e '{0}/gate' ]]; do sleep 0.05; done"
)


def wait_for(condition):
    """The alarm of fork_ranks ends this."""
    while not condition():
        time.sleep(0.02)


class AdapterTest(unittest.TestCase):
    def setUp(self):
        self.assertFalse(_extension.is_loaded())
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.cache = self.folder / "a cache"
        self.compile_with(":")
        variables = {"CXX": str(self.folder / "g++"), "PLAIT_CACHE": str(self.cache)}
        for patch in (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(locations, "INSTALLED", self.folder / "none"),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def compile_with(self, step):
        script = self.folder / "g++"
        script.write_text(COMPILER.format(folder=self.folder, step=step, built=BUILT))
        script.chmod(0o755)

    def close_gate(self):
        (self.folder / "gate").touch()
        self.compile_with(GATED.format(self.folder))

    def links(self):
        return len((self.folder / "links").read_text().split())

    def assert_cache_is_tidy(self):
        # A build that outlived its rank holds the lock until it has tidied up.
        with open(self.cache / "adapters" / f"{BUILT.stem}.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        left = {path.name for path in (self.cache / "adapters").iterdir()}
        self.assertEqual(left - {f"{BUILT.stem}.log"}, {BUILT.name, f"{BUILT.stem}.lock"})

    def join(self, rank, size, seconds=90, url=None):
        url = url or f"file://{self.folder}/store"
        dist.init_process_group("plait", url, timedelta(seconds=seconds), size, rank)
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), size)
        dist.destroy_process_group()


class FirstUse(AdapterTest):
    def test_64_ranks_build_it_once_and_say_so(self):
        def body(rank):
            with open(self.folder / "said", "a") as sys.stderr:
                self.join(rank, 64, url=f"tcp://127.0.0.1:{port}")
            sys.stderr = sys.__stderr__

        with reserved_port() as port:
            self.assertEqual(fork_ranks(64, body), [0] * 64)
        self.assertEqual(self.links(), 1)
        self.assert_cache_is_tidy()
        said = (self.folder / "said").read_text()
        self.assertEqual(said.count("building the PyTorch adapter, which takes"), 1, said)
        self.assertLessEqual(len(said.splitlines()), 4, said)

        os.environ["CXX"] = "no-compiler"
        self.assertEqual(fork_ranks(2, lambda rank: self.join(rank, 2)), [0, 0])

    def interrupt_a_build(self, interrupt):
        """Process 0 builds, 1 waits for that, and 2 calls `interrupt` with the builder's pid."""

        def body(number):
            if number == 0:
                os.setpgrp()
                (self.folder / "pid").write_text(str(os.getpid()))
                try:
                    _extension.native.Backend  # noqa: B018
                except KeyboardInterrupt:
                    sys.exit(130)
                return
            wait_for((self.folder / "started").exists)
            if number == 1:
                _extension._load((self.folder / "waiting").touch)
                self.join(0, 1)
            else:
                wait_for((self.folder / "waiting").exists)
                interrupt(int((self.folder / "pid").read_text()))

        self.close_gate()
        codes = fork_ranks(3, body)
        self.assert_cache_is_tidy()
        return codes

    def test_another_process_takes_over_from_a_killed_build(self):
        def interrupt(pid):
            os.kill(pid, signal.SIGKILL)
            # The build's process leads the compiler's session.
            os.killpg(int((self.folder / "stat").read_text().split()[5]), signal.SIGKILL)

        codes = self.interrupt_a_build(interrupt)
        self.assertEqual((codes, self.links()), ([-signal.SIGKILL, 0, 0], 2))

    def test_the_build_goes_on_if_only_its_job_is_killed(self):
        def interrupt(pid):
            os.killpg(pid, signal.SIGKILL)
            # The other process tries the lock again, before the build can end.
            for _ in range(2):
                (self.folder / "waiting").unlink()
                wait_for((self.folder / "waiting").exists)
            (self.folder / "gate").unlink()

        self.assertEqual((self.interrupt_a_build(interrupt), self.links()), ([-9, 0, 0], 1))

    def test_ctrl_c_ends_a_build(self):
        codes = self.interrupt_a_build(lambda pid: os.kill(pid, signal.SIGINT))
        self.assertEqual((codes, self.links()), ([130, 0, 0], 2))

    def test_a_failure_reaches_those_who_waited_and_is_not_remembered(self):
        def body(number):
            def while_waiting():
                (self.folder / f"waiting{number}").touch()
                if len(list(self.folder.glob("waiting*"))) == 3:
                    (self.folder / "gate").unlink(missing_ok=True)

            with self.assertRaisesRegex(AdapterError, "did not build: x.cc: error: no room"):
                _extension._load(while_waiting)

        (self.folder / "gate").touch()
        self.compile_with(f"{GATED.format(self.folder)}; echo x.cc: error: no room; exit 1")
        self.assertEqual(fork_ranks(3, body), [0] * 3)
        self.assertEqual(self.links(), 1)
        self.compile_with(":")
        self.assertEqual(fork_ranks(1, lambda rank: self.join(rank, 1)), [0])

    def test_a_failure_with_no_error_line_is_named(self):
        self.compile_with("echo virtual memory exhausted; exit 1")
        with self.assertRaisesRegex(AdapterError, "did not build: virtual memory exhausted\n"):
            _extension.native.Backend  # noqa: B018

    def test_a_copy_that_was_cut_short_is_built_again(self):
        for folder in (locations.INSTALLED, self.cache / "adapters"):
            folder.mkdir(parents=True)
            (folder / BUILT.name).write_bytes(BUILT.read_bytes()[:600_000])
        self.assertEqual(fork_ranks(1, lambda rank: self.join(rank, 1)), [0])
        self.assertEqual(self.links(), 1)

    def test_errors_name_the_cause(self):
        (self.folder / "file").touch()
        broken = self.folder / "broken" / "adapters" / BUILT.name
        broken.parent.mkdir(parents=True)
        broken.write_bytes(bytes(64))
        for change, message in [
            (mock.patch.dict(os.environ, CXX="no-compiler"), "no no-compiler.*build-adapter"),
            (mock.patch.dict(os.environ, PLAIT_CACHE=f"{self.folder}/file"), "Set PLAIT_CACHE"),
            (mock.patch.dict(os.environ, PLAIT_CACHE=f"{self.folder}/broken"), f"Delete {broken}"),
            (mock.patch.object(builder.sysconfig, "get_path", return_value="/none"), "Python.h"),
            (mock.patch.object(torch, "__version__", "2.9.1+cpu"), r"2.10 or later.* 2.9.1\+cpu"),
        ]:
            with self.subTest(message), change, self.assertRaisesRegex(AdapterError, message):
                _extension.native.Backend  # noqa: B018


class Timeouts(AdapterTest):
    def test_a_build_on_another_host_does_not_count(self):
        def body(rank):
            # None of these may build it, since rank 0 waits for the others to connect.
            from plait import autograd, ddp, empty, nn, optim, rpc  # noqa: F401

            empty(1)
            locations.INSTALLED = locations.INSTALLED if rank == 1 else BUILT.parent
            meeting._HEARTBEAT_TIMEOUT_SECONDS = 0
            (self.folder / f"imported{rank}").touch()
            wait_for(lambda: len(list(self.folder.glob("imported*"))) == 2)
            self.assertFalse(_extension.is_loaded())
            self.join(rank, 2, seconds=3, url=f"tcp://127.0.0.1:{port}")

        self.compile_with("sleep 4")
        with reserved_port() as port:
            self.assertEqual(fork_ranks(2, body), [0, 0])
        self.assertEqual(self.links(), 1)

    def test_ranks_that_never_come_or_die_building_are_named(self):
        def body(rank):
            meeting._HEARTBEAT_TIMEOUT_SECONDS = 0
            store = dist.FileStore(f"{self.folder}/store")
            timeout = timedelta(seconds=0.3)
            with self.assertRaisesRegex(dist.DistBackendError, "300 ms: ranks 1, 2 of 3 did not"):
                meeting.meet(store, rank, 3, timeout, lambda beat: rank and sys.exit(beat() and 0))

        self.assertEqual(fork_ranks(2, body), [0, 0])

    def test_heartbeats_do_not_hold_a_job_forever(self):
        class Beating(dist.Store):
            count = 0

            def add(self, key, amount):
                self.count += 1
                return self.count if "heartbeats" in key else 1

            def set(self, key, value):
                pass

            def check(self, keys):
                return keys[0].endswith("ready/0")

        store = Beating()
        said = []

        def say(text):
            said.append(
                (text.split()[0], round(sum(call.args[0] for call in sleep.mock_calls), -1))
            )

        with (
            mock.patch.object(time, "sleep") as sleep,
            mock.patch.object(meeting, "say", say),
            self.assertRaises(dist.DistBackendError),
        ):
            meeting.meet(store, 0, 2, timedelta(seconds=60), lambda beat: None)
        # A rank that is building is not reported as missing.
        self.assertEqual(said, [("waiting", 0), ("still", 3690)])
        self.assertAlmostEqual(sum(call.args[0] for call in sleep.mock_calls), 3720, delta=1)

    def test_ranks_that_disagree_are_told_by_the_core(self):
        def body(rank):
            locations.INSTALLED = BUILT.parent
            with self.assertRaisesRegex(dist.DistBackendError, "Plait mismatch error"):
                self.join(rank, 2 + rank)

        self.assertEqual(fork_ranks(2, body), [0, 0])


class Installations(AdapterTest):
    def setUp(self):
        super().setUp()
        self.site = self.folder / "site packages"
        shutil.copytree(locations.PACKAGE, self.site / "plait", copy_function=self.link_or_copy)

    @staticmethod
    def link_or_copy(source, target):
        (shutil.copyfile if source.endswith(".py") else os.symlink)(source, target)

    def python(self, *arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(self.site)} | variables
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def test_built_ahead_it_needs_no_compiler_and_no_cache(self):
        done = self.python("-m", "plait", "build-adapter")
        self.assertEqual(done.stdout, f"{self.site}/plait.adapters/{BUILT.name}\n", done.stderr)
        program = (
            "import plait, torch.distributed as dist\n"
            "dist.init_process_group('plait', store=dist.HashStore(), rank=0, world_size=1)\n"
            "print(plait.plugin())"
        )
        done = self.python("-c", program, CXX="no-compiler", PLAIT_CACHE="/proc/none")
        self.assertEqual(done.stdout, "shm\n", done.stderr)
        self.assertEqual(self.links(), 1)

    def test_the_command_takes_a_jobs_build_and_makes_it_everyones(self):
        (self.cache / "adapters").mkdir(parents=True)
        Path(shutil.copy(BUILT, self.cache / "adapters")).chmod(0o700)
        self.addCleanup(os.umask, os.umask(0o077))
        done = self.python("-m", "plait", "build-adapter", CXX="no-compiler")
        self.assertEqual(done.returncode, 0, done.stderr)
        installed = self.site / "plait.adapters" / BUILT.name
        self.assertEqual(installed.read_bytes(), BUILT.read_bytes())
        self.assertEqual([x.stat().st_mode & 0o005 for x in (installed, installed.parent)], [5, 5])

    def test_an_old_pytorch_imports_and_then_gives_the_reason(self):
        program = (
            "import torch; torch.__version__ = '2.5.1'\n"
            "import plait, torch.distributed as dist\n"
            "print('imported')\n"
            "dist.init_process_group('plait', store=dist.HashStore(), rank=0, world_size=1)"
        )
        done = self.python("-c", program)
        self.assertEqual(done.stdout, "imported\n", done.stderr)
        self.assertIn("Plait needs PyTorch 2.10 or later, and this is 2.5.1", done.stderr)

    def test_every_input_of_a_build_changes_its_name(self):
        names = [locations.file_name()]
        for owner, field in [(torch, "__version__"), (torch.version, "git_version")]:
            with mock.patch.object(owner, field, "2.99.0"):
                names.append(locations.file_name())
        with mock.patch.object(locations.sysconfig, "get_config_var", return_value="cpython-399"):
            names.append(locations.file_name())
        real = Path.read_bytes
        for changed in ("backend.cc", "plait.h", "gradient.cc", "libplait_ddp.a", "compiler.py"):
            with mock.patch.object(
                Path, "read_bytes", lambda x, name=changed: real(x) + b"." * (x.name == name)
            ):
                names.append(locations.file_name())
        self.assertEqual(len({name[-19:] for name in names}), len(names), names)


if __name__ == "__main__":
    unittest.main()
