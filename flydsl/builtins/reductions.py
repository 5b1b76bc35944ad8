"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.builtins.arithmetic import arithmetic_dtype, binary, isnan, where
from flydsl.builtins.combining import associative_scan
from flydsl.builtins.operands import as_tile, static_axis
from flydsl.builtins.shapes import positions_along
from flydsl.errors import CompileError
from flydsl.ir import ops
from flydsl.tile import Tile, emit

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "max",
    "min",
    "nanmax",
    "nanmin",
    "prod",
    "sum",
]

Axes = int | Sequence[int] | None

_NAMES = {"min": ("min", "minimum"), "max": ("max", "maximum"), "fmin": ("nanmin", "fmin"), "fmax": ("nanmax", "fmax")}
_ON_INTEGERS: dict[ops.Combiner, ops.Combiner] = {"fmin": "min", "fmax": "max"}


def _accumulable(x: Tile) -> Tile:
    """Floats as f32 or f64, and integers with at least 32 bits."""
    x = as_tile(x)
    dtype = arithmetic_dtype([x])
    if dtype.is_float:
        return x.to(dtypes.working(dtype))
    return x if dtype.bits >= 32 else x.to(dtypes.u32 if dtype.kind == "uint" else dtypes.i32)


def _reduce(kind: ops.Combiner, x: Tile, axis: Axes, keepdims: bool) -> Tile:
    x = _accumulable(x)
    if axis is None:
        axis = range(x.ndim)
    listed = axis if isinstance(axis, Sequence) else [axis]
    axes = {static_axis(number, x.ndim) for number in listed}
    if len(axes) != len(listed):
        raise CompileError(f"an axis is repeated in {axis}")
    for number in sorted(axes, reverse=True):
        if x.shape[number] > 1:
            x = emit(ops.Reduce(x._value, number, kind))
    return x if keepdims else x.reshape([size for number, size in enumerate(x.shape) if number not in axes])


def sum(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Floats give f32, or f64; bools and narrow integers give 32 bits."""
    return _reduce("add", x, axis, keepdims)


def prod(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    return _reduce("mul", x, axis, keepdims)


def _extreme(kind: ops.Combiner, x: Tile, axis: Axes, keepdims: bool) -> Tile:
    x = as_tile(x)
    if isinstance(axis, Tile | float) or (isinstance(axis, int) and not x.shape):
        reduction, pairwise = _NAMES[kind]
        raise CompileError(
            f"fly.{reduction} reduces one tile, and its second argument is a compile-time axis: "
            f"to compare two values, write fly.{pairwise}(a, b)"
        )
    if not x.dtype.is_float:
        kind = _ON_INTEGERS.get(kind, kind)
    return _reduce(kind, x, axis, keepdims).to(x.dtype)


def max(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """NaN if any element is NaN."""
    return _extreme("max", x, axis, keepdims)


def min(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """NaN if any element is NaN."""
    return _extreme("min", x, axis, keepdims)


def nanmax(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """NaN only if every element is NaN."""
    return _extreme("fmax", x, axis, keepdims)


def nanmin(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """NaN only if every element is NaN."""
    return _extreme("fmin", x, axis, keepdims)


def any(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    return sum(as_tile(x).to(dtypes.bool), axis, keepdims=keepdims) > 0


def all(x: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    return ~any(~as_tile(x).to(dtypes.bool), axis, keepdims=keepdims)


def _reaches(x: Tile, best: Tile, kind: ops.Combiner) -> Tile:
    """Where a float equals the extreme or is NaN. One comparison with the extreme's neighbour finds both."""
    peak = best if kind == "max" else -best
    bits = peak.view(dtypes.SIGNED[x.dtype.bits])
    below = where(peak > 0, bits - 1, (bits | bits.dtype.integer_range[0]) + 1).view(x.dtype)  # which for -inf is NaN
    runner_up = where(isnan(peak), math.inf, below)
    return ~(x <= runner_up if kind == "max" else x >= -runner_up)


def _first_extreme(kind: ops.Combiner, x: Tile, axis: int | None, keepdims: bool) -> Tile:
    x = _accumulable(x)
    best = _reduce(kind, x, axis, True)
    extreme = _reaches(x, best, kind) if x.dtype.is_float else x == best
    if axis is None:
        positions = positions_along(x.reshape(-1).shape, 0).reshape(x.shape)
    else:
        positions = positions_along(x.shape, static_axis(axis, x.ndim))
    return min(where(extreme, positions, dtypes.i32.integer_range[1]), axis, keepdims=keepdims)


def argmax(x: Tile, axis: int | None = None, *, keepdims: bool = False) -> Tile:
    """The position of the first largest element, or of the first NaN."""
    return _first_extreme("max", x, axis, keepdims)


def argmin(x: Tile, axis: int | None = None, *, keepdims: bool = False) -> Tile:
    """The position of the first smallest element, or of the first NaN."""
    return _first_extreme("min", x, axis, keepdims)


def _scan(kind: ops.Combiner, x: Tile, axis: int | None) -> Tile:
    x = _accumulable(x)
    if axis is None:
        x = x.reshape(-1)
        axis = 0
    return associative_scan(x, axis, functools.partial(binary, kind))


def cumsum(x: Tile, axis: int | None = None) -> Tile:
    """Inclusive, in the type of `sum`. With no axis, the tile is flattened first."""
    return _scan("add", x, axis)


def cumprod(x: Tile, axis: int | None = None) -> Tile:
    return _scan("mul", x, axis)


def cummax(x: Tile, axis: int | None = None) -> Tile:
    return _scan("max", x, axis).to(as_tile(x).dtype)


def cummin(x: Tile, axis: int | None = None) -> Tile:
    return _scan("min", x, axis).to(as_tile(x).dtype)
