"""Reductions and scans with a function of the author's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

from flydsl.builtins.functions import Closure, trace_function
from flydsl.builtins.operands import as_tile, broadcast_shape, static_axis, static_flag
from flydsl.builtins.shapes import broadcast_to
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.tile import Tile

__all__ = ["associative_scan", "reduce"]

Combine = Callable[..., Any]


@overload
def reduce(x: Tile, axis: int | None, combine: Combine, *, keepdims: bool = False) -> Tile: ...
@overload
def reduce(x: Sequence[Tile], axis: int | None, combine: Combine, *, keepdims: bool = False) -> tuple[Tile, ...]: ...
def reduce(x: Any, axis: int | None, combine: Combine, *, keepdims: bool = False) -> Any:
    """Combines the elements along an axis, or with None all of them in row-major order.

    `x` is a tile, or a tuple of tiles that broadcast together. `combine` takes an element of each from the left, then
    one of each from the right, and returns one of each. It must be associative. It need not commute.
    """
    tiles = _together(x)
    shape = tiles[0].shape
    reduced: Sequence[int]
    if axis is None:
        reduced = range(len(shape))
        tiles = [tile.reshape(math.prod(shape)) for tile in tiles]
        axis = 0
    else:
        axis = static_axis(axis, len(shape))
        reduced = [axis]
    function, captured = _trace(combine, tiles)
    results = builder.current().append(ops.ReduceWith([tile._value for tile in tiles], captured, axis, function))
    if static_flag(keepdims, "keepdims"):
        kept = [1 if number in reduced else size for number, size in enumerate(shape)]
    else:
        kept = [size for number, size in enumerate(shape) if number not in reduced]
    return _like(x, [Tile(result).reshape(kept) for result in results])


@overload
def associative_scan(x: Tile, axis: int, combine: Combine, reverse: bool = False) -> Tile: ...
@overload
def associative_scan(x: Sequence[Tile], axis: int, combine: Combine, reverse: bool = False) -> tuple[Tile, ...]: ...
def associative_scan(x: Any, axis: int, combine: Combine, reverse: bool = False) -> Any:
    """For each position along an axis, the `reduce` of the elements up to and including it.

    With `reverse`, it is as if the axis were flipped before and after: the left values come from the later positions.
    """
    tiles = _together(x)
    axis = static_axis(axis, tiles[0].ndim)
    reverse = static_flag(reverse, "reverse")
    function, captured = _trace(combine, tiles)
    results = builder.current().append(ops.Scan([tile._value for tile in tiles], captured, axis, function, reverse))
    return _like(x, list(map(Tile, results)))


def _together(x: Any) -> list[Tile]:
    tiles = [as_tile(each) for each in (x if isinstance(x, tuple | list) else [x])]
    if not tiles:
        raise CompileError("there are no tiles to combine")
    shape = broadcast_shape([tile.shape for tile in tiles])
    return [broadcast_to(tile, shape) for tile in tiles]


def _trace(combine: Combine, tiles: Sequence[Tile]) -> Closure:
    dtypes = [tile.dtype for tile in tiles]
    return trace_function(combine, "`combine`", arguments=[*dtypes, *dtypes], results=dtypes)


def _like(x: Any, results: list[Tile]) -> Any:
    return tuple(results) if isinstance(x, tuple | list) else results[0]
