"""Where a torch tensor's elements lie in memory."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

from flydsl.runtime.calls import dry_run

_ADDRESS_BITS = 64


class Strided(Protocol):
    """A tensor, or a replay's description of one."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def stride(self) -> Any: ...
    def numel(self) -> int: ...
    def element_size(self) -> int: ...
    def is_contiguous(self) -> bool: ...


class Geometry(NamedTuple):
    """In elements."""

    sizes: list[int]
    strides: list[int]


def geometry_of(tensor: Strided) -> Geometry:
    """One of torch's FP4 elements is two of ours."""
    sizes = list(tensor.shape)
    strides = list(tensor.stride())
    if tensor.dtype is torch.float4_e2m1fn_x2:
        sizes[-1] *= 2
        strides = [2 * stride for stride in strides[:-1]] + [1]
    return Geometry(sizes, strides)


def span_bytes(tensor: Strided) -> int:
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
    notes = dry_run.current.get()
    if notes and notes.tape and notes.tape.tensors.are_apart(a, b):
        return False
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    distance = address_of(b) - address_of(a)
    # Neither is negative. As one test, it does not make a replay depend on which tensor lies first.
    return (span_bytes(a) - 1 - distance | span_bytes(b) - 1 + distance) >= 0
