"""Indexing a tile with run-time positions, by way of shared memory."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins import memory
from flydsl.builtins.operands import as_tile, static_axis
from flydsl.builtins.shapes import positions_along
from flydsl.builtins.tensor import Tensor, shared
from flydsl.errors import CompileError
from flydsl.tile import Tile


def _staged(x: Tile) -> Tensor:
    x = x.to(dtypes.f8e4m3fn) if x.dtype is dtypes.f4e2m1 else x  # threads cannot share a byte
    staged = shared(x.shape, x.dtype)
    memory.store(staged, ..., x)
    return staged


def take(x: Tile, indices: Tile, axis: int) -> Tile:
    """`x[:, ..., indices]` with the indices on `axis`."""
    return memory.load(_staged(x), (*[slice(None)] * axis, indices, ...)).to(x.dtype)


def take_along_axis(x: Tile, indices: Tile, axis: int = -1) -> Tile:
    """For each position of `indices`, the element of `x` that it names along `axis`; zero if there is none."""
    x = as_tile(x)
    indices = as_tile(indices)
    axis = static_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise CompileError(f"indices of shape {indices.shape} must have as many axes as the tile, {x.shape}")
    subscript = tuple(indices if other == axis else positions_along(x.shape, other) for other in range(x.ndim))
    return memory.load(_staged(x), subscript).to(x.dtype)
