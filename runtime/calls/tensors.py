"""Where a torch tensor's elements lie in memory."""

from __future__ import annotations

from typing import NamedTuple

import torch

from flydsl.runtime.calls import dry_run

_ADDRESS_BITS = 64


class Geometry(NamedTuple):
    """In elements."""

    sizes: list[int]
    strides: list[int]


def geometry_of(tensor: torch.Tensor) -> Geometry:
    """One of torch's FP4 elements is two of ours."""
    sizes = list(tensor.shape)
    strides = list(tensor.stride())
    if tensor.dtype is torch.float4_e2m1fn_x2:
        sizes[-1] *= 2
        strides = [2 * stride for stride in strides[:-1]] + [1]
    return Geometry(sizes, strides)


def span_bytes(tensor: torch.Tensor) -> int:
    """From the start of its first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


def address_of(tensor: torch.Tensor) -> int:
    """Meta tensors all start at zero, so each of their storages is given a stretch of its own."""
    if tensor.is_meta and tensor.numel():
        start = int(tensor.untyped_storage()._cdata) << _ADDRESS_BITS
        return start + int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def overlaps(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory from each tensor's first element to its last have a byte in common."""
    dry_run.forbid_replay("it asks whether tensors overlap")
    distance = address_of(b) - address_of(a)
    lower, upper = (a, b) if distance >= 0 else (b, a)
    return abs(distance) < span_bytes(lower) and upper.numel() > 0 and a.device == b.device
