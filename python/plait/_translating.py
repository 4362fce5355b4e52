"""Decides what becomes of the settings that a program gives the backend that Plait replaces."""

import dataclasses
import os
import re
from typing import NamedTuple

# Not its names, since this may run within its `import torch`.
from plait import _backend

# The variables that each backend reads, by their prefixes.
_VARIABLES = {
    "gloo": ("GLOO_", "TORCH_GLOO_"),
    "nccl": ("NCCL_", "TORCH_NCCL_"),
    "ucc": ("UCC_", "TORCH_UCC_"),
    "xccl": ("CCL_", "TORCH_XCCL_"),
    "ccl": ("CCL_",),
}
# PyTorch reads these, by their earlier names too, and NCCL does not.
_FOR_PYTORCHS_NCCL = re.compile(
    r"TORCH_.*|NCCL_(ASYNC_ERROR_HANDLING|BLOCKING_WAIT|DESYNC_DEBUG|ENABLE_TIMING)"
)
_NAMES_INTERFACE = re.compile(r"(^|,)\s*interface\s*=", re.IGNORECASE)
_interface_taken = ""


class Translation(NamedTuple):
    options: "_backend.Options"
    ignored: list[str]
    has_nccl: bool
    """Whether the nccl plugin carries the group's CUDA tensors."""


def _is_honored(variable: str, has_nccl: bool) -> bool:
    value = os.environ[variable].strip()
    if variable == "GLOO_SOCKET_IFNAME":
        return value in ("", _interface_taken)
    # torchrun sets this for every job. It asks that a failure be reported, as Plait always does.
    if variable.endswith("NCCL_ASYNC_ERROR_HANDLING") and value == "1":
        return True
    return has_nccl and variable.startswith("NCCL_") and not _FOR_PYTORCHS_NCCL.fullmatch(variable)


def describe(pg_options: object) -> str:
    return f"pg_options ({type(pg_options).__qualname__})"


def translate(
    pg_options: object, backends: list[str], on_cuda: bool, is_default: bool
) -> Translation:
    global _interface_taken
    ignored = []
    options = pg_options if isinstance(pg_options, _backend.Options) else _backend.Options()
    if pg_options is not None and pg_options is not options:
        ignored.append(describe(pg_options))

    # A rank listens on one address, which the default group chooses.
    if is_default:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
        own = f"{os.environ.get('PLAIT_OPTIONS', '')},{options.options}"
        is_taken = "gloo" in backends and not _NAMES_INTERFACE.search(own)
        _interface_taken = interface if is_taken else ""
        if _interface_taken:
            options = dataclasses.replace(
                options, options=f"interface={interface},{options.options}"
            )

    plugin = options.backend or os.environ.get("PLAIT_BACKEND", "").strip() or "auto"
    has_nccl = on_cuda and plugin in ("auto", "nccl")
    prefixes = tuple(
        prefix
        for name, each in _VARIABLES.items()
        if any(backend.startswith(name) for backend in backends)
        for prefix in each
    )
    for variable in sorted(os.environ):
        if variable.startswith(prefixes) and not _is_honored(variable, has_nccl):
            is_partly = variable == "GLOO_SOCKET_IFNAME" and _interface_taken
            ignored.append(f"{variable} after its first name" if is_partly else variable)
    return Translation(options, ignored, has_nccl)
