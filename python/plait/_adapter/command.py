"""`plait build-adapter`"""

import argparse
import importlib.util
import os
import sys

from plait._adapter import AdapterError, builder, loader, locations


def _build() -> None:
    if importlib.util.find_spec("torch") is None:
        raise AdapterError(f"{sys.executable} has no PyTorch; install that first")
    if reason := loader.unfit_pytorch():
        raise AdapterError(reason)
    installed = locations.INSTALLED
    target = installed / locations.file_name()
    if not target.exists():
        if not os.access(installed if installed.exists() else installed.parent, os.W_OK):
            target = locations.cache() / target.name
        builder.build(target, lambda: None, reports_waiting=True)
    print(target)


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(
        "plait build-adapter",
        description="Builds the adapter for this Python's PyTorch, unless it is built, and prints "
        "its path. It goes beside the package, for all of its users. If you cannot write there, it "
        "goes into PLAIT_CACHE, by default ~/.cache/plait.",
    ).parse_args(arguments)
    try:
        _build()
    except AdapterError as error:
        builder.say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
