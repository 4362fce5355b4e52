"""Keeps a `Group` off the port of PyTorch's store."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def beside_pytorch() -> Iterator[None]:
    """A process group keeps MASTER_PORT, which the core avoids by itself only under torchrun."""
    dist = sys.modules.get("torch.distributed")
    taken = os.environ.get("MASTER_PORT", "").strip()
    is_settled = {"PLAIT_STORE_PORT", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
    if is_settled or not (
        taken.isdigit() and dist and dist.is_available() and dist.is_initialized()
    ):
        yield
        return
    # In the range from which the core derives its own ports, and never the same port.
    os.environ["PLAIT_STORE_PORT"] = str(20000 + (int(taken) + 4500 - 20000) % 9000)
    try:
        yield
    finally:
        os.environ.pop("PLAIT_STORE_PORT", None)
