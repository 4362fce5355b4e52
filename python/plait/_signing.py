"""Shares bytes that will be unpickled. A backend's sockets may let a stranger send data."""

import hmac

import torch
import torch.distributed as dist

from plait._backend import backend_of

_MAC_BYTES = 32


def broadcast_signed(
    data: bytes, group: dist.ProcessGroup, root: int, device: torch.device
) -> bytes:
    """A collective. Returns the root's `data`, or raises if what came is not from a member."""
    backend = backend_of(group)
    assert backend is not None
    key = hmac.digest(backend.key(), b"plait.broadcast_signed", "sha256")
    is_root = group.rank() == root
    size = torch.tensor([len(data)]).to(device)
    dist.broadcast(size, group=group, group_src=root)
    signed = bytearray(
        hmac.digest(key, data, "sha256") + data if is_root else _MAC_BYTES + int(size.cpu())
    )
    on_host = torch.frombuffer(signed, dtype=torch.uint8)
    on_device = on_host.to(device)
    dist.broadcast(on_device, group=group, group_src=root)
    if is_root:
        return data
    on_host.copy_(on_device)
    data = bytes(memoryview(signed)[_MAC_BYTES:])
    if not hmac.compare_digest(signed[:_MAC_BYTES], hmac.digest(key, data, "sha256")):
        raise dist.DistBackendError(
            f"a broadcast in the name of rank {root} was forged or altered; "
            "check who can reach the backend's ports"
        )
    return data
