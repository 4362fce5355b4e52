"""Runs an unmodified program on Plait, with every Python process that it starts.

python -m plait.launch SCRIPT [ARGUMENTS]
python -m plait.launch -m MODULE [ARGUMENTS]
python -m plait.launch COMMAND [ARGUMENTS]      such as accelerate, deepspeed or torchrun
torchrun --nproc-per-node=2 -m plait.launch SCRIPT [ARGUMENTS]
"""

import os
import shutil
import sys
import sysconfig
from typing import NoReturn

import _plait_startup

from plait._exec import exec_command


def _refuse(message: str) -> NoReturn:
    print(f"plait.launch: {message}", file=sys.stderr)
    sys.exit(2)


def _python() -> list[str]:
    """This interpreter, with the options that it was given."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if not module.endswith("plait.launch"):
        return [sys.executable]
    # Python also takes "-um plait.launch" and "-mplait.launch".
    last = (module.removesuffix("plait.launch") or options.pop()).removesuffix("m")
    return [sys.executable, *options, *([] if last == "-" else [last])]


def _is_for_python(path: str) -> bool:
    if os.path.isdir(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        return os.path.exists(path)
    with open(path, "rb") as file:
        line = file.readline(256)
    is_command = line.startswith(b"\x7fELF") or (line.startswith(b"#!") and b"python" not in line)
    return path.endswith(".py") or not is_command


def _command(name: str) -> list[str]:
    if _is_for_python(name):
        return [*_python(), name]
    if os.path.isfile(name):
        return [os.path.abspath(name)]
    # This Python's own commands come first, since its environment may not be activated.
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return [found or _refuse(f"there is no script or command {name!r}")]


def main() -> None:
    arguments = sys.argv[1:]
    # Launchers may put --local-rank=N ahead of the script.
    ahead = [arguments.pop(0)] if arguments and arguments[0].startswith("--local") else []
    if arguments[:1] == ["--"]:
        arguments.pop(0)
    if len(arguments) >= 2 and arguments[0] in ("-m", "-c"):
        command = [*_python(), *arguments[:2], *ahead, *arguments[2:]]
    elif arguments and not arguments[0].startswith("-"):
        command = [*_command(arguments[0]), *ahead, *arguments[1:]]
    elif arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    elif len(arguments) >= 2 and not arguments[0].startswith("--") and not ahead:
        command = [*_python(), *arguments]
    elif arguments and arguments[0].startswith("--"):
        _refuse(f"{arguments[0]!r} is no option of its own, and it starts no ranks.\n\n{__doc__}")
    else:
        _refuse(f"there is nothing to run.\n\n{__doc__}")

    if sys.flags.no_site or arguments[0] == "-S":
        _refuse("Python's option -S turns off the start-up hook that Plait needs")
    _plait_startup.export()
    # Only a new interpreter gives the program the same __main__ and sys.path as plain Python does.
    try:
        exec_command(command)
    except OSError as error:
        _refuse(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
