"""The `plait` command, and `python -m plait`."""

import os
import signal
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "_native", "bin", "plait")
    # Python ignores these, and the CLI's children would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
