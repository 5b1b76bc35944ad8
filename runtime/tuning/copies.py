"""Copies of a call's arguments: to spare the caller's tensors, and to keep each call's data out of the cache."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from flydsl.runtime.tuning.dispatch import Arguments

COLD_BYTES = 256 << 20  # several times the largest cache
_MAX_COPIES = 128


def copy_of(arguments: Arguments) -> Arguments:
    """With the same strides and alignment, and the same sharing of memory between its tensors."""
    storages: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in storages:
            storages[address] = storage.clone()  # type: ignore[no-untyped-call]
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())

    copied: Arguments = tree_map_only(torch.Tensor, copy, arguments)
    return copied


def tensors_of(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def copies_needed(size: int) -> int:
    """For a call's `size` bytes to have left the cache by the time that it comes round again."""
    return min(math.ceil(COLD_BYTES / max(size, 1)), _MAX_COPIES)


def cold_copies(arguments: Arguments) -> list[Arguments]:
    size = sum(tensor.nbytes for tensor in tensors_of(arguments))
    return [copy_of(arguments) for _ in range(copies_needed(size))]
