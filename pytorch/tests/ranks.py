"""Runs a test's body in forked ranks, which is far quicker than importing PyTorch in each."""

import contextlib
import functools
import os
import resource
import signal
import socket
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import plait  # noqa: F401

# An older PyTorch has only their earlier names.
vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)

needs_newer_barriers = unittest.skipIf(
    torch.__version__ < "2.14", "this PyTorch has no timeout or monitoring for a plugin's barrier"
)


def import_before_forking():
    """Optimizers and checkpointing import this on first use, which takes a second in each rank."""
    import torch._dynamo  # noqa: F401


@contextlib.contextmanager
def reserved_port():
    """A loopback port that only a server which asks for it by number can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def listening_addresses():
    """Of this process's TCP listeners."""
    addresses = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as each:
                listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and each.family != socket.AF_UNIX:
                    addresses.add(each.getsockname()[0])
    return addresses


def is_shared(address):
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [each[0].split("-") for each in mappings if each[1] == "rw-s"]
    return any(int(low, 16) <= address < int(high, 16) for low, high in shared)


def fork_ranks(size, body):
    """Returns each rank's exit code, which is negative for a signal."""
    sys.stdout.flush()
    sys.stderr.flush()
    children = []
    for rank in range(size):
        children.append(os.fork())
        if children[-1] != 0:
            continue
        code = 0
        try:
            signal.alarm(100)
            # A shell that starts the tests in the background has them ignore Ctrl-C.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            body(rank)
        except SystemExit as ending:
            code = ending.code or 0
        except BaseException:
            print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
            code = 1
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def on_ranks(size, killed=(), aborted=(), says=None, env=None, **arguments):
    """The test gets its rank. Its `store` is for ranks to wait for each other.

    `killed` and `aborted` are the ranks that end by those signals. Some rank prints `says`.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(self):
            def body(rank):
                os.environ.update(env or {})
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                if says:
                    os.dup2(os.open(printed, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
                self.store = dist.FileStore(f"{directory}/signals")
                self.store.set("size", str(size))
                defaults = {"backend": "plait", "timeout": timedelta(seconds=40)}
                chosen = {**defaults, **self.prepare(rank), **arguments}
                dist.init_process_group(
                    init_method=f"file://{directory}/store", rank=rank, world_size=size, **chosen
                )
                test(self, rank)
                if dist.is_initialized():
                    dist.destroy_process_group()

            with tempfile.TemporaryDirectory() as directory:
                printed = Path(directory, "printed")
                printed.touch()
                ends = dict.fromkeys(killed, -signal.SIGKILL) | dict.fromkeys(
                    aborted, -signal.SIGABRT
                )
                expected = [ends.get(rank, 0) for rank in range(size)]
                self.assertEqual(fork_ranks(size, body), expected, printed.read_text())
                if says:
                    self.assertRegex(printed.read_text(), says)

        return run

    return decorate


class RanksTest(unittest.TestCase):
    def prepare(self, rank):
        """Runs first in each rank. Returns arguments for init_process_group."""
        return {}

    def same(self, actual, expected):
        self.assertEqual(actual.dtype, expected.dtype)
        if not torch.equal(actual.cpu(), expected.cpu()):
            self.fail(f"{actual.cpu()} should be {expected.cpu()}")

    def meet(self, name):
        if self.store.add(f"arrived {name}", 1) == int(self.store.get("size")):
            self.store.set(name, "")
        self.store.wait([name])
