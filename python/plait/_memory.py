"""Tensors in memory that the ranks of a host can map."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from plait._arrays import shared_buffer
from plait._exceptions import LimitError


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, requires_grad: bool = False
) -> torch.Tensor:
    """As `torch.empty` on the CPU. If every rank passes such a tensor, shm copies nothing.

    It takes whole pages and a mapping of its own, so use it for large, lasting tensors.
    """
    # PyTorch reads the arguments, so that they mean the same.
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    if like.nbytes == 0:
        return torch.empty_like(like, device="cpu", requires_grad=requires_grad)
    # Not through the adapter, whose build would then come before the ranks have met.
    try:
        flat = torch.frombuffer(shared_buffer(like.nbytes), dtype=like.dtype)
    except LimitError as error:
        raise dist.DistBackendError(f"Plait limit error: {error}") from None
    # Unlike view(), this leaves a tensor that is no view.
    return flat.resize_(like.shape).requires_grad_(requires_grad)
