"""Runs an unmodified program on Plait, whichever backend it asks for.

torchrun --nproc-per-node=2 -m plait.launch SCRIPT [ARGUMENTS]
torchrun --nproc-per-node=2 -m plait.launch -m MODULE [ARGUMENTS]
"""

import functools
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from plait._backend import NAME, Options, share_stock_ddp_buckets


def _redirect(original: Callable[..., Any], replaces_none: bool) -> None:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def on_plait(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments.get("backend")
        if asked != "fake" and (asked is not None or replaces_none):
            call.arguments["backend"] = NAME
        if not isinstance(call.arguments.get("pg_options"), Options):
            call.arguments.pop("pg_options", None)
        return original(*call.args, **call.kwargs)

    # Several of PyTorch's modules have imported it by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, on_plait)


def main() -> None:
    arguments = sys.argv[1:]
    # Launchers may put this ahead of the script.
    ahead = [arguments.pop(0)] if arguments and arguments[0].startswith("--local") else []
    is_module = arguments[:1] == ["-m"]
    arguments = arguments[is_module:]
    if not arguments or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        sys.exit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    if not is_module and not os.path.exists(arguments[0]):
        print(f"plait.launch: there is no script {arguments[0]!r}", file=sys.stderr)
        sys.exit(2)

    share_stock_ddp_buckets()
    _redirect(dist.init_process_group, replaces_none=True)
    _redirect(dist.new_group, replaces_none=False)
    sys.argv = arguments[:1] + ahead + arguments[1:]
    if is_module:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
