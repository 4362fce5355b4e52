"""The `plait` command, and `python -m plait`."""

import os
import sys

from plait._exec import exec_command


def main() -> None:
    if [name.strip().lower() for name in sys.argv[1:2]] == ["build-adapter"]:
        from plait._adapter import command

        sys.exit(command.main(sys.argv[2:]))
    program = os.path.join(os.path.dirname(__file__), "_native", "bin", "plait")
    exec_command([program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
