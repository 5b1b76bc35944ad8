"""`fly.dot`."""

from __future__ import annotations

from typing import NamedTuple, get_args

from flydsl import dtypes
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import as_tile, broadcast_shape, natural_dtype, with_rank
from flydsl.builtins.shapes import broadcast_to, move_axis
from flydsl.dtypes import DType, bf16, f16, f32, f64, i32
from flydsl.errors import CompileError
from flydsl.ir import Value, ops
from flydsl.tile import Tile, emit

__all__ = ["dot"]

_NARROW = 8  # the least width that any matrix instruction has, on its second operand
_TALL = 64  # the greatest height, on its first


class _Side(NamedTuple):
    rows: Tile  # [..., rows, K]
    scale: Tile | None  # [..., rows, groups]


class _Arithmetic(NamedTuple):
    compute: DType
    precision: ops.Precision


def dot(
    a: Tile,
    b: Tile,
    acc: Tile | None = None,
    *,
    a_scale: Tile | None = None,
    b_scale: Tile | None = None,
    precision: ops.Precision = "exact",
) -> Tile:
    """`acc + a @ b` on the matrix units, accumulated in f32; in i32 if both are i8 or u8; in f64 if either is.

    `a` is [..., M, K] and `b` is [..., K, N]; leading axes broadcast, and either may be a vector [K]. A scale has
    its operand's shape with K / G in place of K, and multiplies each run of G elements along K. With
    `precision="tf32"`, f32 operands may lose all but 10 bits of their mantissas.
    """
    a = as_tile(a)
    b = as_tile(b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise CompileError(f"cannot multiply shapes {a.shape} and {b.shape}: expected [..., M, K] and [..., K, N]")
    if precision not in get_args(ops.Precision):
        raise CompileError(f'precision must be "exact" or "tf32", not {precision!r}')
    compute = _compute_dtype(a.dtype, b.dtype)
    if compute.is_integer and (a_scale is not None or b_scale is not None):
        raise CompileError("a dot of integers takes no scales: multiply its result by them")
    if compute is f64:
        if a_scale is not None or b_scale is not None:
            raise CompileError("a dot of f64 takes no scales: multiply its operands by them")
        a = a.to(f64)
        b = b.to(f64)
    arithmetic = _Arithmetic(compute, precision if compute is f32 else "exact")
    left = _as_rows("a", a, a_scale, a.ndim - 1)
    right = _as_rows("b", b, b_scale, max(b.ndim - 2, 0))
    batch = broadcast_shape([left.rows.shape[:-2], right.rows.shape[:-2]])
    rows = left.rows.shape[-2]
    columns = right.rows.shape[-2]
    shape = (*batch, rows, columns)
    visible = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])  # without the axis that a vector gained
    start = _start(acc, compute)
    start = broadcast_to(start, shape) if acc is None else broadcast_to(start, visible).reshape(shape)
    if _better_swapped(rows, columns, a.dtype, b.dtype):
        transposed = _multiply(right, left, _transpose(start), arithmetic, swapped=True)
        return _transpose(transposed).reshape(visible)
    return _multiply(left, right, start, arithmetic).reshape(visible)


def _start(acc: Tile | None, compute: DType) -> Tile:
    is_float = compute.is_float or (acc is not None and natural_dtype(acc).is_float)
    return convert_losslessly(0 if acc is None else acc, (f64 if compute is f64 else f32) if is_float else i32, "acc")


def _better_swapped(rows: int, columns: int, a: DType, b: DType) -> bool:
    """Matrix instructions are tall on their first operand, and take that one from registers, where it is decoded."""
    if a.bits != b.bits and min(rows, columns) >= _TALL:
        return b.bits < a.bits
    return rows <= _NARROW < columns or (rows % _TALL != 0 and columns % _TALL == 0)


def _transpose(x: Tile) -> Tile:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def _compute_dtype(a: DType, b: DType) -> DType:
    """The narrowest type of the matrix units that holds both operands exactly."""
    if {a, b} <= {dtypes.i8, dtypes.u8}:
        return dtypes.i8
    for dtype in (a, b):
        if not dtype.is_float or dtype is dtypes.e8m0:
            raise CompileError(
                "fly.dot multiplies f64, f32, f16, bf16, FP8 or FP4, or two of i8 and u8, "
                f"not {dtype} as in {a} by {b}: convert with .to(...)"
            )
    return next(t for t in (bf16, f16, f32, f64) if dtypes.holds_exactly(t, a) and dtypes.holds_exactly(t, b))


def _as_rows(name: str, x: Tile, scale: Tile | None, depth_axis: int) -> _Side:
    def orient(tile: Tile) -> Tile:
        return move_axis(tile, depth_axis, tile.ndim - 1) if tile.ndim > 1 else tile[None]

    if scale is None:
        return _Side(orient(x), None)
    scale = as_tile(scale)
    if not scale.dtype.is_float:
        raise CompileError(f"{name}_scale must be e8m0 or another float, not {scale.dtype}: see .view(fly.e8m0)")
    depth = x.shape[depth_axis]
    groups = scale.shape[depth_axis] if scale.ndim == x.ndim else 0
    shape = (*x.shape[:depth_axis], groups, *x.shape[depth_axis + 1 :])
    if not groups or depth % groups or any(given not in (1, size) for given, size in zip(scale.shape, shape)):
        raise CompileError(
            f"{name}_scale has shape {scale.shape}, but must be {name}'s shape {x.shape} with a divisor of {depth} "
            f"in place of {depth}"
        )
    group = depth // groups
    if group % 16:
        raise CompileError(f"each element of {name}_scale covers {group} elements, which is not a multiple of 16")
    if scale.dtype is not dtypes.e8m0:
        scale = convert_losslessly(scale, f32, f"{name}_scale")
    scale = orient(broadcast_to(scale, shape))
    repeats = group // (group & -group)
    if repeats > 1:  # the lowering takes groups that are powers of two
        scale = broadcast_to(scale[..., None], (*scale.shape, repeats)).reshape(*scale.shape[:-1], -1)
    return _Side(orient(x), scale)


def _multiply(a: _Side, b: _Side, start: Tile, arithmetic: _Arithmetic, swapped: bool = False) -> Tile:
    def ranked(tile: Tile) -> Value:
        return with_rank(tile, start.ndim)._value

    a_rows = ranked(a.rows)
    b_rows = ranked(b.rows)
    a_scale = None if a.scale is None else ranked(a.scale)
    b_scale = None if b.scale is None else ranked(b.scale)
    return emit(
        ops.Dot(a_rows, b_rows, start._value, a_scale, b_scale, arithmetic.compute, swapped, arithmetic.precision)
    )
