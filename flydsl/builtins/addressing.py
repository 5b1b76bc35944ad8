"""From a tensor's subscript to the operands of a load, a store or an atomic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flydsl import dtypes
from flydsl.builtins.arithmetic import as_mask
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import as_tile, broadcast_shape, count_axes, natural_dtype, static_integer, with_rank
from flydsl.builtins.shapes import arange, expand_ellipsis, static_slice
from flydsl.errors import CompileError
from flydsl.ir import Value, builder, ops
from flydsl.layouts import Shape
from flydsl.tile import Operand, Tile

Size = Any  # an int, or a run-time integer scalar


@dataclass(frozen=True, eq=False)
class Digit:
    """An axis, or one part of a nested axis."""

    size: Size
    stride: Size


@dataclass(frozen=True, eq=False)
class View:
    """What an access needs to know of a tensor."""

    name: str
    value: Value  # of its `View` op
    axes: Sequence[Sequence[Digit]]
    shape: tuple[Size, ...]
    exists: Tile | None = None  # for a tensor that a run-time index chose: whether that was in range


class Operands(NamedTuple):
    """Those that are not scalars have the rank of `shape`."""

    mask: Value
    indices: list[Value]  # one for each digit
    values: list[Value]
    shape: Shape


def unambiguous(subscript: Any) -> Any:
    """Refuses `x[rows, cols]`, which pairs the indices up where most authors mean every combination."""
    if isinstance(subscript, list):  # to NumPy it is several positions along one axis
        raise CompileError("a list is not a subscript: write x[i, j] for two axes, or index one axis with a tile")
    items = subscript if isinstance(subscript, tuple) else ()
    tiles = [item for item in items if isinstance(item, Tile)]
    vectors = {tile._value for tile in tiles if tile.ndim == 1}
    if len(vectors) > 1 and all(tile.ndim <= 1 for tile in tiles):
        raise CompileError(
            "two 1-D tiles as subscripts are ambiguous: write x[rows[:, None], cols] for every combination, "
            "or fly.load(x, (rows, cols)) and fly.store(x, (rows, cols), value) for pairs"
        )
    return subscript


def _indices(view: View, subscript: Any) -> list[Tile]:
    """One index for each axis."""
    rank = len(view.axes)
    items = expand_ellipsis(tuple(subscript) if isinstance(subscript, list) else subscript, rank)
    if len(items) != rank:
        raise CompileError(f"{view.name} has {count_axes(rank)}, and takes one index for each axis: got {len(items)}")
    for item in items:
        if not isinstance(item, slice) and (item is None or not natural_dtype(item).is_integer):
            raise CompileError(f"an index must be an integer or a tile of integers, not {item!r}")
        if not isinstance(item, slice | Tile) and item < 0:
            raise CompileError(f"index {item} does not count from the end in a kernel: write x.shape[axis] - {-item}")
    if not any(isinstance(item, slice) for item in items):
        return [as_tile(item) for item in items]
    if sum(isinstance(item, Tile) and item.ndim > 0 for item in items) > 1:
        raise CompileError("slices combine with one tile of indices at most: use fly.arange for the other axes")
    tiles = [_slice(item, size) if isinstance(item, slice) else as_tile(item) for item, size in zip(items, view.shape)]
    indices = []
    for axis, tile in enumerate(tiles):  # each slice has an axis of the result to itself
        later_axes = sum(later.ndim for later in tiles[axis + 1 :])
        indices.append(tile.reshape(*tile.shape, *[1] * later_axes) if tile.shape else tile)
    return indices


def _slice(item: slice, size: Any) -> Tile:
    if isinstance(size, Tile):
        descends = item.step is not None and static_integer(item.step, "a slice's step") < 0
        if descends and item.start is not None and item.stop is None:
            return _slice(item, static_integer(item.start, "a slice's bound") + 1)
        if item.stop is None or (descends and item.start is None):
            raise CompileError("this axis's size is not known at compile time: index it with fly.arange(N)")
        stop = static_integer(item.stop, "a slice's bound (write start + fly.arange(N) instead)")
        start = static_integer(0 if item.start is None else item.start, "a slice's bound")
        if min(start, stop) < 0:
            raise CompileError("a slice does not count from the end of an axis whose size is a run-time value")
        size = max(start + 1, stop)
    positions = static_slice(item, size)
    return arange(positions.start, positions.stop, positions.step)


def _digits(index: Tile, axis: Sequence[Digit]) -> list[Tile]:
    """Splits the index of a nested axis, most significant first."""
    minor: list[Tile] = []
    for digit in reversed(axis[1:]):
        index = index.to(dtypes.i64)
        minor.insert(0, index % digit.size)
        index = index // digit.size
    return [index, *minor]


def check_fits(tile: Tile, shape: Shape, what: str) -> None:
    trailing = zip(reversed(tile.shape), [*reversed(shape), *[1] * tile.ndim])
    if any(size not in (1, room) for size, room in trailing):
        raise CompileError(f"the {what} has shape {tile.shape}, which does not broadcast to the indices' {shape}")


def operands(
    view: View, subscript: Any, mask: Operand | None, values: Sequence[Operand] = (), is_store: bool = False
) -> Operands:
    """The indices alone give a store its shape. Any other access may broadcast them against its mask or values."""
    indices = _indices(view, subscript)
    converted = [convert_losslessly(value, view.value.dtype, view.name) for value in values]
    enabled = as_mask(True if mask is None else mask, "a mask")
    if view.exists is not None:
        enabled &= view.exists
    shape = broadcast_shape([index.shape for index in indices])
    if is_store:
        check_fits(converted[0], shape, "value")
        check_fits(enabled, shape, "mask")
    shape = broadcast_shape([shape, enabled.shape, *(tile.shape for tile in converted)])
    digits = [digit for index, axis in zip(indices, view.axes) for digit in _digits(index, axis)]

    def ranked(tile: Tile) -> Value:
        return with_rank(tile, len(shape))._value

    return Operands(ranked(enabled), list(map(ranked, digits)), list(map(ranked, converted)), shape)


def store(
    view: View,
    subscript: Any,
    value: Operand,
    mask: Operand | None = True,
    check: bool = True,
    cache: ops.Cache = "default",
) -> None:
    enabled, indices, (stored,), shape = operands(view, subscript, mask, [value], is_store=True)
    builder.current().append(ops.Store(view.value, enabled, indices, shape, check, stored, cache))
