"""Tensors in memory that the ranks of a host can map."""

from collections.abc import Sequence

import torch

from plait._extension import native


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, requires_grad: bool = False
) -> torch.Tensor:
    """As `torch.empty` on the CPU. If every rank passes such a tensor, shm copies nothing.

    It takes whole pages and a mapping of its own, so use it for large, lasting tensors.
    """
    # PyTorch reads the arguments, so that they mean the same.
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    return native.shared_tensor(list(like.shape), like.dtype).requires_grad_(requires_grad)
