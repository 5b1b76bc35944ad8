"""Indexing a tile. Positions that are known only at run time go by way of shared memory."""

from __future__ import annotations

from typing import Any

from flydsl import dtypes
from flydsl.builtins import memory
from flydsl.builtins.operands import as_tile, static_axis, static_integer
from flydsl.builtins.shapes import expand_ellipsis, positions_along, reshape, static_slice, window
from flydsl.builtins.tensor import Tensor, shared
from flydsl.errors import CompileError
from flydsl.tile import Tile

__all__ = ["take_along_axis"]


def subscript(x: Tile, key: Any) -> Tile:
    items = expand_ellipsis(key, x.ndim)
    if sum(item is not None for item in items) > x.ndim:
        raise CompileError(f"too many indices for a tile of shape {x.shape}")
    if sum(isinstance(item, Tile) for item in items) > 1:
        raise CompileError("a tile takes one run-time index: for more, put it in a fly.shared tile and index that")
    shape: list[int] = []
    axis = 0
    gather = None
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[axis]
        if isinstance(item, Tile):
            gather = (item, len(shape))
            shape.append(size)
        elif isinstance(item, slice):
            x = window(x, axis, static_slice(item, size))
            shape.append(x.shape[axis])
        else:
            index = static_integer(item, "an index")
            if not -size <= index < size:
                raise CompileError(f"index {index} is outside an axis of size {size}")
            x = window(x, axis, range(index % size, index % size + 1))
        axis += 1
    x = reshape(x, [*shape, *x.shape[axis:]])
    return x if gather is None else _take(x, *gather)


def _in_shared(x: Tile) -> Tensor:
    if x.dtype.bits < 8:  # threads cannot share a byte
        x = x.to(dtypes.f8e4m3fn if x.dtype.is_float else dtypes.i8)
    copy = shared(x.shape, x.dtype)
    memory.store(copy, ..., x)
    return copy


def _take(x: Tile, indices: Tile, axis: int) -> Tile:
    """`x[:, ..., indices]` with the indices on `axis`."""
    return memory.load(_in_shared(x), (*[slice(None)] * axis, indices, ...)).to(x.dtype)


def take_along_axis(x: Tile, indices: Tile, axis: int = -1) -> Tile:
    """For each position of `indices`, the element of `x` that it names along `axis`; zero if there is none."""
    x = as_tile(x)
    indices = as_tile(indices)
    axis = static_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise CompileError(f"indices of shape {indices.shape} must have as many axes as the tile, {x.shape}")
    subscript = tuple(indices if other == axis else positions_along(x.shape, other) for other in range(x.ndim))
    return memory.load(_in_shared(x), subscript).to(x.dtype)
