"""The `plait` command, and `python -m plait`."""

import os
import signal
import sys


def main() -> None:
    if [name.strip().lower() for name in sys.argv[1:2]] == ["build-adapter"]:
        from plait._adapter import command

        sys.exit(command.main(sys.argv[2:]))
    program = os.path.join(os.path.dirname(__file__), "_native", "bin", "plait")
    # Python ignores these, and the CLI's children would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
