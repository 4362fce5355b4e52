"""Gives Plait's errors the attribute `lost_ranks`."""

import re

import torch.distributed as dist

# As DistributedError in csrc/interpreter.cc words it. Only the message survives PyTorch's own
# translation of exceptions, as in a backward pass.
_HEADING = re.compile(r"Plait \w+ error(?: \(lost ranks: ([\d, ]+)\))?: ")


def _lost_ranks(error: dist.DistBackendError) -> list[int]:
    heading = _HEADING.search(str(error))
    if heading is None:
        raise AttributeError("only Plait's errors have lost_ranks")
    return [int(rank) for rank in heading[1].split(",")] if heading[1] else []


def add_lost_ranks() -> None:
    dist.DistBackendError.lost_ranks = property(_lost_ranks)  # type: ignore[attr-defined]
