"""`plait build-adapter`"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from plait._adapter import AdapterError, builder, loader, locations


def _install(target: Path) -> None:
    """Takes the one that a job has built, if that loads here."""
    # Whatever the umask, those who can use the package can use the folder and the file.
    with contextlib.suppress(FileExistsError):
        target.parent.mkdir()
        shutil.copymode(locations.PACKAGE, target.parent)
    with contextlib.suppress(AdapterError, ImportError):
        cached = locations.cache() / target.name
        loader.import_from(cached)
        os.replace(shutil.copy(cached, target.with_suffix(f".{os.getpid()}")), target)
    builder.build(target, lambda: None, reports_waiting=True)
    shutil.copymode(locations.LIBRARIES / "libplait.so", target)


def _build() -> Path:
    if importlib.util.find_spec("torch") is None:
        raise AdapterError(f"{sys.executable} has no PyTorch; install that first")
    if reason := loader.unfit_pytorch():
        raise AdapterError(reason)
    folder = locations.INSTALLED
    target = folder / locations.file_name()
    if builder.is_built(target):
        return target
    if os.access(folder if folder.exists() else folder.parent, os.W_OK):
        _install(target)
        return target
    cached = locations.cache() / target.name
    builder.build(cached, lambda: None, reports_waiting=True)
    return cached


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(
        "plait build-adapter",
        description="Builds the adapter for this Python's PyTorch, unless it is built, and prints "
        "its path. It goes beside the package, for all of its users. If you cannot write there, it "
        "goes into PLAIT_CACHE, by default ~/.cache/plait.",
    ).parse_args(arguments)
    try:
        print(_build())
    except (AdapterError, OSError) as error:
        builder.say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
