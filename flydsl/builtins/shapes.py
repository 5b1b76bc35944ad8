"""Making tiles, and rearranging their elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.builtins.arithmetic import where
from flydsl.builtins.casts import convert
from flydsl.builtins.operands import (
    as_tile,
    broadcast_shape,
    count_axes,
    natural_dtype,
    static_axis,
    static_integer,
    static_shape,
    with_rank,
)
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import ops
from flydsl.layout_notation import parse_layout
from flydsl.layouts import Shape
from flydsl.tile import Operand, Tile, emit

__all__ = ["arange", "broadcast_to", "concatenate", "full", "stack", "with_layout", "zeros"]


def arange(start: int, stop: int | None = None, step: int = 1, *, dtype: DType = dtypes.i32) -> Tile:
    """The integers of a compile-time range. Add a scalar to start at a run-time position."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, Tile):
        raise CompileError("fly.arange cannot start at a run-time value: write start + fly.arange(N)")
    named = {"start": start, "stop": stop, "step": step}
    numbers = range(*(static_integer(number, f"the {name} of fly.arange") for name, number in named.items()))
    if not numbers:
        raise CompileError(f"{numbers} is empty, and a tile has at least one element")
    dtype = dtypes.as_dtype(dtype)
    if not dtype.is_float:
        for end in (numbers[0], numbers[-1]):
            convert(end, dtype)  # which refuses one that does not fit
    counts = emit(ops.Iota(len(numbers)))
    if numbers.start == 0 and step == 1:
        return counts.to(dtype)
    return (counts.to(dtypes.i64) * step + numbers.start).to(dtype)


def full(shape: int | Sequence[int], value: Operand, dtype: DType | None = None) -> Tile:
    return broadcast_to(convert(value, natural_dtype(value) if dtype is None else dtype), shape)


def zeros(shape: int | Sequence[int], dtype: DType = dtypes.f32) -> Tile:
    return full(shape, 0, dtype)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tile:
    tile = as_tile(x)
    sizes = static_shape(shape)
    if broadcast_shape([tile.shape, sizes]) != sizes:
        raise CompileError(f"shape {tile.shape} does not broadcast to {sizes}")
    return tile if tile.shape == sizes else emit(ops.Broadcast(with_rank(tile, len(sizes))._value, sizes))


def reshape(x: Tile, shape: Sequence[int]) -> Tile:
    sizes = [static_integer(size, "a size") for size in shape]
    count = math.prod(x.shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    if math.prod(sizes) != count:
        raise CompileError(f"cannot reshape {x.shape} to {tuple(shape)}")
    new = static_shape(sizes)
    if not x.shape:
        return broadcast_to(x, new)
    return x if new == x.shape else emit(ops.Reshape(x._value, new))


def permute(x: Tile, order: Sequence[int]) -> Tile:
    axes = tuple(static_axis(axis, x.ndim) for axis in order)
    if sorted(axes) != list(range(x.ndim)):
        raise CompileError(f"{tuple(order)} is not an order of the {count_axes(x.ndim)} of shape {x.shape}")
    if axes == tuple(range(x.ndim)):
        return x
    return emit(ops.Permute(x._value, axes))


def move_axis(x: Tile, source: int, destination: int) -> Tile:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return permute(x, order)


def window(x: Tile, axis: int, positions: range) -> Tile:
    """The elements at `positions` along an axis. Those outside the tile are arbitrary."""
    if positions == range(x.shape[axis]):
        return x
    return emit(ops.Slice(x._value, axis, positions))


def positions_along(shape: Shape, axis: int) -> Tile:
    return arange(shape[axis]).reshape([size if index == axis else 1 for index, size in enumerate(shape)])


def pad(x: Tile, axis: int, size: int, value: Operand) -> Tile:
    if size == x.shape[axis]:
        return x
    longer = window(x, axis, range(size))
    return where(positions_along(longer.shape, axis) < x.shape[axis], longer, value)


def expand_ellipsis(subscript: Any, rank: int) -> list[Any]:
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    for position, item in enumerate(items):
        if item is Ellipsis:
            items[position : position + 1] = [slice(None)] * (rank - sum(i is not None for i in items) + 1)
            break
    return items


def static_slice(item: slice, size: int) -> range:
    parts = (None if n is None else static_integer(n, "a slice's bound") for n in (item.start, item.stop, item.step))
    positions = range(size)[slice(*parts)]
    if not positions:
        raise CompileError(f"this slice of an axis of size {size} is empty")
    return positions


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    if not tiles:
        raise CompileError("there are no tiles to join")
    tiles = [as_tile(tile) for tile in tiles]
    axis = static_axis(axis, tiles[0].ndim)
    if len({(tile.ndim, tile.shape[:axis], tile.shape[axis + 1 :]) for tile in tiles}) > 1:
        raise CompileError(f"cannot join shapes {', '.join(str(tile.shape) for tile in tiles)} along axis {axis}")
    total = sum(tile.shape[axis] for tile in tiles)
    joined = window(tiles[0], axis, range(total))
    start = tiles[0].shape[axis]
    for tile in tiles[1:]:
        placed = window(tile, axis, range(-start, total - start))
        joined = where(positions_along(joined.shape, axis) < start, joined, placed)
        start += tile.shape[axis]
    return joined


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    parts = [as_tile(tile) for tile in tiles]
    return concatenate([_with_new_axis(part, axis) for part in parts], axis)


def _with_new_axis(x: Tile, axis: int) -> Tile:
    axis = static_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def with_layout(x: Tile, layout: str) -> Tile:
    """The same values, held as `layout` says instead of as the compiler would choose."""
    x = as_tile(x)
    parsed = parse_layout(layout)
    if len(parsed.axes) != x.ndim or any(covered < size for covered, size in zip(parsed.extents, x.shape)):
        raise CompileError(f"the layout {layout!r} spans {parsed.extents}, which does not cover shape {x.shape}")
    return emit(ops.WithLayout(x._value, parsed))
