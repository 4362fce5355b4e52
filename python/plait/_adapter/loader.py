"""Finds the adapter for this PyTorch, and has it built if there is none."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from plait._adapter import AdapterError, builder, locations

NAME = "plait._C"
_OLDEST_PYTORCH = "2.10"


def unfit_pytorch() -> str | None:
    """Why the adapter cannot be built for the installed PyTorch, if it cannot."""
    import torch

    # Compared as numbers, so that a nightly build counts as the release that it leads to.
    running, oldest = (
        [int(x) for x in v.split(".")[:2]] for v in (torch.__version__, _OLDEST_PYTORCH)
    )
    if running < oldest:
        return f"Plait needs PyTorch {_OLDEST_PYTORCH} or later, and this is {torch.__version__}"
    if not torch.distributed.is_available():
        return "Plait needs a PyTorch that has torch.distributed"
    return None


def import_from(path: Path) -> ModuleType:
    if not builder.is_built(path):
        raise ImportError(f"{path} is unreadable or incomplete")
    # It has no path to libplait.so, so installations can share it. `import plait` has loaded that.
    spec = importlib.util.spec_from_file_location(NAME, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[NAME] = module
    return module


def load(while_waiting: Callable[[], object], reports_waiting: bool) -> ModuleType:
    if reason := unfit_pytorch():
        raise AdapterError(reason)
    name = locations.file_name()
    if os.path.exists(locations.INSTALLED / name):
        try:
            return import_from(locations.INSTALLED / name)
        except ImportError as error:
            builder.say(f"cannot use the installed PyTorch adapter on this machine: {error}")
    cached = locations.cache() / name
    builder.build(cached, while_waiting, reports_waiting)
    try:
        return import_from(cached)
    except ImportError as error:
        raise AdapterError(
            f"cannot load Plait's PyTorch adapter: {error}. It may have been built on a machine "
            f"with newer libraries. Delete {cached} to build it here, or set PLAIT_CACHE to "
            "another folder for this machine"
        ) from error
