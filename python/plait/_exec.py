"""Replaces this process with a command."""

import os
import signal
from typing import NoReturn


def exec_command(command: list[str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(command[0], command)
