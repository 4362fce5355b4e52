"""Has the adapter compiled once, however many processes want it, and whichever of them is killed.

A build holds a lock on NAME.lock, which the system releases if the build dies. It works in a folder
of its own, and its last step is a rename.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from plait._adapter import AdapterError, locations

_COMPILER = [sys.executable, "-m", "plait._adapter.compiler"]
_POLL_SECONDS = 0.25
# Far longer than a build takes. Its process may have been stopped.
LIMIT_SECONDS = 30 * 60
_ELSEWHERE = "or run `plait build-adapter` on a machine that has it; see docs/pytorch.md"


def say(text: str) -> None:
    print(f"plait: {text}\n", end="", file=sys.stderr, flush=True)


def is_built(path: Path) -> bool:
    """False for a file that was cut short as it was copied, which would crash the loader."""
    try:
        with path.open("rb") as file:
            # From the ELF header: the table of sections, which ends the file.
            offset, entry_bytes, entries = struct.unpack("=40xQ10xHH2x", file.read(64))
            return bool(file.seek(0, os.SEEK_END) >= offset + entry_bytes * entries)
    except (OSError, struct.error):
        return False


def _environment() -> dict[str, str]:
    """For the compiler's process. Raises if a tool is missing."""
    # pip's ninja lies beside this Python's scripts, which need not be on PATH.
    scripts = [sysconfig.get_path("scripts", x) for x in ("posix_prefix", "posix_user")]
    scripts.append(str(locations.PACKAGE.with_name("bin")))  # After `pip install --target`.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *scripts])
    compiler = os.environ.get("CXX", "").strip() or "c++"
    headers = sysconfig.get_path("include", "posix_prefix")
    needs = {
        f"a C++20 compiler, and there is no {compiler}. Install g++ 11 or later, name one in CXX": (
            shutil.which(compiler.split()[0], path=path)
        ),
        f"Python's headers, and {headers} has no Python.h. Install python3-dev or python3-devel": (
            os.path.exists(f"{headers}/Python.h")
        ),
        "ninja. Install it with pip": shutil.which("ninja", path=path),
    }
    for need, is_met in needs.items():
        if not is_met:
            raise AdapterError(f"building Plait's PyTorch adapter needs {need}, {_ELSEWHERE}")
    # The program may have found PyTorch or Plait through a path that it added itself.
    imports = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return os.environ | {"PATH": path, "CXX": compiler, "PYTHONPATH": imports}


def _poll(is_done: Callable[[], bool], while_waiting: Callable[[], object], what: str) -> None:
    for _ in range(int(LIMIT_SECONDS / _POLL_SECONDS)):
        if is_done():
            return
        while_waiting()
        time.sleep(_POLL_SECONDS)
    raise AdapterError(f"gave up after {LIMIT_SECONDS // 60} minutes on {what}")


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _scratch(target: Path) -> Iterator[str]:
    """A new folder. Compilers that outlived a killed build may still be writing to an old one."""
    prefix = f"{target.stem}.build-"
    for abandoned in target.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = tempfile.mkdtemp(prefix=prefix, dir=target.parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _cause(log: Path) -> str:
    """The compiler's first error, or else the last words that are not ninja's."""
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "error:" in line]
    others = [line for line in lines if line.strip() and not line.startswith("ninja: ")]
    return "".join(errors[:1] or others[-1:])[:1000]


def _failure(target: Path, reason: str) -> AdapterError:
    return AdapterError(
        f"Plait's PyTorch adapter did not build: {reason}\n"
        "It needs g++ 11 or later (CXX names the compiler), 4 GB of memory (MAX_JOBS=1 halves "
        "that) and 20 MB of disk (PLAIT_CACHE names the folder). "
        f"The whole output is in {target.with_suffix('.log')}"
    )


def _compile(target: Path, lock: BinaryIO, while_waiting: Callable[[], object]) -> None:
    environment = _environment()
    say(f"building the PyTorch adapter, which takes about a minute, once: {target}")
    started, log = time.monotonic(), target.with_suffix(".log")
    with _scratch(target) as folder, log.open("wb") as output:
        # If this job is killed, the build goes on for the next one, with the lock. A kill of its
        # process group would leave the compilers running anyway: ninja gives each its own.
        child = subprocess.Popen(
            [*_COMPILER, target],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        try:
            _poll(lambda: child.poll() is not None, while_waiting, f"the compiler; see {log}")
        finally:
            # On this signal, ninja ends its compilers.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
                os.killpg(child.pid, signal.SIGCONT)
            child.wait()
    if not is_built(target):
        reason = _cause(log) or f"its process ended with {child.returncode}"
        # Those that wait for the lock would only fail in turn, each after a minute.
        lock.write(reason.encode())
        raise _failure(target, reason)
    log.unlink()
    say(f"built the PyTorch adapter in {time.monotonic() - started:.0f} s")


def build(target: Path, while_waiting: Callable[[], object], reports_waiting: bool) -> None:
    """Returns once `target` exists. Until then it calls `while_waiting` four times a second."""
    if is_built(target):
        return
    path = target.with_suffix(".lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as lock:
            has_waited = not _try_lock(lock)
            if has_waited and reports_waiting:
                say(f"waiting while another process builds the PyTorch adapter: {target}")
            what = f"the process that builds Plait's PyTorch adapter, and has locked {path}"
            _poll(lambda: is_built(target) or _try_lock(lock), while_waiting, what)
            if is_built(target):
                return
            lock.seek(0)
            if has_waited and (reason := lock.read()):
                raise _failure(target, reason.decode(errors="replace"))
            lock.truncate(0)
            _compile(target, lock, while_waiting)
    except OSError as error:
        raise AdapterError(
            f"cannot build Plait's PyTorch adapter in {target.parent}: {error}. "
            "Set PLAIT_CACHE to a folder in which you can write and lock files"
        ) from error
