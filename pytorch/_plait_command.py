"""The `plait` command. It lies outside the package, whose import would load PyTorch."""

import os
import signal
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "plait", "_native", "bin", "plait")
    # Python ignores these, and the CLI's children would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
