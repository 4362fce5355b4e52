"""Runs a job as `plait run --restart` does, but forks each life, which is far quicker."""

import os
import signal
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import reserved_port


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _live(body, life, environment, result):
    code = 0
    try:
        signal.alarm(100 + int(os.environ.get("REPLACEMENTS", "0")))
        os.environ.update(environment, RANK=str(life[0]), PLAIT_RESTART_COUNT=str(life[1]))
        dist.init_process_group("plait", timeout=timedelta(seconds=20))
        outcome = body(life)
    except BaseException:
        outcome, code = traceback.format_exc(), 1
    torch.save(outcome, result)
    sys.stderr.flush()
    os._exit(code)


def run_lives(size, body, replaces=lambda life, code: code == -signal.SIGKILL):
    """Calls `body((rank, restart count))` in each life.

    Returns, by life, what it returned, or its traceback, or its exit code if it was killed.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        reserved_port() as master,
        reserved_port() as store,
    ):
        environment = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(master),
            "PLAIT_STORE_PORT": str(store),
            "PLAIT_RUN_ID": Path(directory).name,
            "PLAIT_JOB_SECRET": os.urandom(16).hex(),
        }
        running, outcomes = {}, {}

        def start(life):
            sys.stdout.flush()
            sys.stderr.flush()
            if (pid := os.fork()) == 0:
                _live(body, life, environment, f"{directory}/{life}")
            running[pid] = life

        for rank in range(size):
            start((rank, 0))
        while running:
            pid, status = os.wait()
            life, code = running.pop(pid), os.waitstatus_to_exitcode(status)
            outcomes[life] = code if code < 0 else torch.load(f"{directory}/{life}")
            if code != 0 and running and replaces(life, code):
                start((life[0], life[1] + 1))
        return outcomes
