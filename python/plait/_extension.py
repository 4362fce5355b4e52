"""Loads the compiled module, unless it was built for another PyTorch."""

import atexit

import torch

from plait import _built_for

_running = str(torch.__version__), torch.version.git_version
if _running != (_built_for.TORCH, _built_for.TORCH_COMMIT):
    raise ImportError(
        f"plait was built for another PyTorch ({_built_for.TORCH}) than this one "
        f"({torch.__version__}). Reinstall it from its source: "
        "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE"
    )
if not torch.distributed.is_available():
    raise ImportError("plait needs a PyTorch that has torch.distributed")

from plait import _C as native

__all__ = ["native"]

atexit.register(native.stop_completion_threads)
