"""Runs a test's body in forked ranks, or a program in fresh interpreters."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plait


def fork(body):
    """Returns a function that waits for the exit code, which is negative for a signal."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 0
    try:
        signal.alarm(50)
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        body()
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def on_ranks(size, killed=(), **settings):
    """The test gets a group."""

    def decorate(test):
        @functools.wraps(test)
        def run(self):
            self.run_ranks(size, functools.partial(test, self), killed, **settings)

        return run

    return decorate


class RanksTest(unittest.TestCase):
    def run_ranks(self, size, body, killed=(), **settings):
        def join(rank):
            self.place = {"rank": rank, "size": size, "rendezvous": f"file://{directory}/store"}
            with plait.Group(**self.place, **{"timeout": 40, **settings}) as group:
                body(group)

        with tempfile.TemporaryDirectory() as directory:
            self.directory = Path(directory)
            ranks = [fork(functools.partial(join, rank)) for rank in range(size)]
            expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
            self.assertEqual([wait() for wait in ranks], expected)

    def announce(self, event):
        """With `await_event`, orders ranks without Plait."""
        (self.directory / event).touch()

    def await_event(self, event):
        until((self.directory / event).exists)


def until(condition):
    while not condition():
        time.sleep(0.002)


def start_blocked(call):
    """Returns a future of `call`, once its thread has let go of the GIL by itself."""
    sys.setswitchinterval(100)
    started = threading.Event()
    future = ThreadPoolExecutor(1).submit(lambda: (started.set(), call())[1])
    started.wait()
    return future


def press_ctrl_c_in(call):
    """The thread that presses it can run only once the call has released the GIL."""
    sys.setswitchinterval(100)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    calling = threading.Event()
    threading.Thread(target=lambda: (calling.wait(), os.kill(os.getpid(), signal.SIGINT))).start()
    calling.set()
    call()


def python(program, ranks=0, flags=(), **environment):
    """Returns the exit code and the output. With `ranks`, it runs under `plait run`."""
    launcher = Path(plait.__file__).parent / "_native/bin/plait"
    command = [launcher, "run", "-n", str(ranks), "--"] if ranks else []
    done = subprocess.run(
        [*command, sys.executable, *flags, "-c", textwrap.dedent(program)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
        timeout=50,
    )
    return done.returncode, done.stdout
