"""Seeded calls whose arguments are views of a few tensors, for either Plait's RPC or PyTorch's."""

import contextlib
import random

import torch
from torch import nn

TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.uint8]


def view_of(choices, tensor):
    dim = choices.randrange(4)
    length = choices.randint(0, tensor.size(dim))
    # PyTorch's RPC dies of an empty view that starts beyond its storage.
    start = choices.randint(0, tensor.size(dim) - length) if length and tensor.numel() else 0
    views = [
        lambda: tensor.permute(choices.sample(range(4), 4)),
        lambda: tensor.narrow(dim, start, length),
        lambda: tensor[..., ::2],
        lambda: tensor[:1].expand(3, -1, -1, -1) if len(tensor) else tensor,
        tensor.conj,
        tensor.detach,
    ]
    return choices.choice(views)()


def arguments(choices, has_gradients):
    tensors = []
    for _ in range(choices.randint(1, 2)):
        # On both sides of the size from which a small view travels without its storage.
        shape = [choices.choice([1, 2, 3, 8, 16]) for _ in range(4)]
        base = (torch.arange(torch.Size(shape).numel()) % 100).view(shape).to(choices.choice(TYPES))
        if base.is_complex():
            # The second has the negative bit. PyTorch's RPC dies if a storage has two types.
            base = choices.choice([base * (1 + 2j), (base * 1j).conj().imag])
        if choices.random() < 0.3:
            base = base.contiguous(memory_format=torch.channels_last)
        # With gradients off, PyTorch's copy of a small view loses requires_grad. Plait's keeps it.
        is_differentiable = (base.is_floating_point() or base.is_complex()) and (
            has_gradients or base.untyped_storage().nbytes() < 8192
        )
        family = [base.requires_grad_(is_differentiable and choices.random() < 0.5)]
        for _ in range(choices.randint(0, 4)):
            family.append(view_of(choices, choices.choice(family)))
        tensors += choices.choices(family, k=choices.randint(1, 3))
    if choices.random() < 0.2:
        sparse = torch.sparse_coo_tensor(
            [[1, 0, 1]], [1.0, 2.0, 3.0], (3,), requires_grad=True, check_invariants=True
        )
        tensors.append(sparse.coalesce() if choices.random() < 0.5 else sparse)
    if choices.random() < 0.2:
        tensors.append(nn.Parameter(torch.ones(2, 3).t(), requires_grad=False))
        tensors[-1].label = "frozen"
    return tensors


def describe(tensors):
    def geometry(tensor):
        if tensor.is_sparse:
            # Not is_coalesced, which only Plait keeps.
            return tensor._indices().tolist(), tensor._values().tolist()
        storage = tensor.untyped_storage()
        sharers = [not other.is_sparse and other.untyped_storage() is storage for other in tensors]
        values = tensor.detach().resolve_conj().resolve_neg().contiguous().flatten()
        checksum = (values.to(torch.complex128) * torch.arange(len(values))).sum().item()
        # Strides say nothing about a dimension of one element, or about an empty tensor.
        strides = [tensor.stride(dim) for dim, size in enumerate(tensor.shape) if size > 1]
        place = (strides, tensor.storage_offset(), sharers) if tensor.numel() else None
        return place, storage.nbytes(), checksum

    return [
        {
            "kind": (type(each), each.dtype, each.shape, vars(each)),
            "autograd": (each.requires_grad, each.is_leaf),
            "same as": [each is other for other in tensors],
            "geometry": geometry(each),
        }
        for each in tensors
    ]


def change_and_return(tensors):
    before = describe(tensors)
    # A tensor whose elements overlap cannot be written to.
    if 0 not in tensors[0].stride():
        tensors[0].data.add_(1)
    return torch.is_grad_enabled(), before, describe(tensors), tensors


def observe(seed, rpc, autograd):
    choices = random.Random(seed)
    mode = choices.choice(
        [torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode]
    )
    tensors = arguments(choices, mode is torch.enable_grad)
    call = ("w1", change_and_return, (tensors,))
    calls = [
        lambda: rpc.rpc_sync(*call),
        lambda: rpc.rpc_async(*call).wait(),
        lambda: rpc.remote(*call).to_here(),
    ]
    with choices.choice([autograd.context, contextlib.nullcontext])(), mode():
        has_gradients, arrived, changed, back = choices.choice(calls)()
    stages = {
        "arrived": arrived,
        "changed": changed,
        "back": describe(back),
        "kept": describe(tensors),
    }
    return {"the callee's grad mode": has_gradients} | {
        f"{key} of tensor {number}, {stage}": value
        for stage, descriptions in stages.items()
        for number, description in enumerate(descriptions)
        for key, value in description.items()
    }
