"""Puts a starting Python process on Plait, and the processes that it starts.

Python gets here by plait.pth, which works under -I and with any PYTHONPATH, or by
plait/_site/sitecustomize.py, which works where Plait is not in a site directory. Most processes
never use PyTorch, so this is outside the package and imports nothing until they do.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_ROOT = os.path.dirname(os.path.abspath(__file__))
_SITE = os.path.join(_ROOT, "plait", "_site")


class _TorchFinder:
    """Imports the package when the program first looks for PyTorch."""

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        import importlib.util

        sys.meta_path.remove(cls)
        _replace_backends()
        return importlib.util.find_spec(name)


def _replace_backends() -> None:
    # This process may have another PYTHONPATH, or be another environment's Python.
    sys.path.append(_ROOT)
    try:
        from plait._import_hook import when_imported
    finally:
        sys.path.pop()

    def replace() -> None:
        import torch.distributed as dist

        from plait._adapter import AdapterError
        from plait._adapter.loader import unfit_pytorch

        def refuse(*args: object, **kwargs: object) -> None:
            raise AdapterError(unfit_pytorch())

        # The program's `import torch` must not fail, since it may never make a group.
        if dist.is_available() and unfit_pytorch():
            dist.distributed_c10d._new_process_group_helper = refuse  # type: ignore[assignment]
        elif dist.is_available():
            from plait._replacing import replace_backends

            replace_backends()

    when_imported("torch", replace)


def export() -> None:
    """Sets the variables that lead a child process to `start`."""
    os.environ["PLAIT_LAUNCH"] = "1"
    paths = os.environ.get("PYTHONPATH", "")
    if _SITE not in paths.split(os.pathsep):
        os.environ["PYTHONPATH"] = _SITE + os.pathsep + paths if paths else _SITE


_is_started = False


def start() -> None:
    global _is_started
    # DeepSpeed passes PYTHONPATH to its other hosts, and not this variable. So unset means on.
    setting = os.environ.get("PLAIT_LAUNCH", "1").strip().lower()
    if _is_started or setting in ("", "0", "false", "no", "off"):
        return
    _is_started = True
    export()
    if "torch" in sys.modules:
        _replace_backends()
    else:
        sys.meta_path.insert(0, _TorchFinder)
