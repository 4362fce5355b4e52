"""Backward passes across workers, in place of torch.distributed.autograd."""

from collections.abc import Sequence

import torch

from plait.rpc._agent import current

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


class context:
    """Records the calls made within it, and gives its id. Leaving it releases it everywhere."""

    def __enter__(self) -> int:
        self._inner = current().inner.new_context()
        return self._inner.id()

    def __exit__(self, *exception: object) -> None:
        self._inner.end()


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """The gradients are kept in the context on each worker, and not in `.grad`."""
    current().inner.backward(context_id, list(roots), retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The context's gradients that are on this worker."""
    return dict(current().inner.gradients(context_id))
