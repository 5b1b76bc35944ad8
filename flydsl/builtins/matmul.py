"""`fly.dot`."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import as_tile, broadcast_shape, with_rank
from flydsl.builtins.shapes import broadcast_to, move_axis, zeros
from flydsl.dtypes import DType, bf16, f16, f32
from flydsl.errors import CompileError
from flydsl.tile import Tile, emit

_NARROW = 8  # the least width that any matrix instruction has, on its second operand
_TALL = 64  # the greatest height, on its first


def dot(a: Tile, b: Tile, acc: Tile | None = None, *, a_scale: Tile | None = None, b_scale: Tile | None = None) -> Tile:
    """`acc + a @ b` on the matrix units, accumulated in f32.

    `a` is [..., M, K] and `b` is [..., K, N]; leading axes broadcast, and either may be a vector [K]. A scale has
    its operand's shape with K / G in place of K, and multiplies each run of G elements along K.
    """
    a = as_tile(a)
    b = as_tile(b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise CompileError(f"cannot multiply shapes {a.shape} and {b.shape}: expected [..., M, K] and [..., K, N]")
    compute = _compute_dtype(a.dtype, b.dtype)
    # From here on both operands are [..., rows, K].
    a_rows, a_scale = _as_rows("a", a, a_scale, a.ndim - 1)
    b_rows, b_scale = _as_rows("b", b, b_scale, max(b.ndim - 2, 0))
    batch = broadcast_shape([a_rows.shape[:-2], b_rows.shape[:-2]])
    shape = (*batch, a_rows.shape[-2], b_rows.shape[-2])
    visible = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    start = zeros(shape) if acc is None else broadcast_to(convert_losslessly(acc, f32, "acc"), visible).reshape(shape)
    if _better_swapped(shape[-2], shape[-1], a.dtype, b.dtype):
        transposed = _multiply([b_rows, a_rows], [b_scale, a_scale], _transpose(start), compute, swapped=True)
        return _transpose(transposed).reshape(visible)
    return _multiply([a_rows, b_rows], [a_scale, b_scale], start, compute).reshape(visible)


def _better_swapped(rows: int, columns: int, a: DType, b: DType) -> bool:
    """Matrix instructions are tall on their first operand, and take that one from registers, where it is decoded."""
    if a.bits != b.bits and min(rows, columns) >= _TALL:
        return b.bits < a.bits
    return rows <= _NARROW < columns or (rows % _TALL != 0 and columns % _TALL == 0)


def _transpose(x: Tile) -> Tile:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def _compute_dtype(a: DType, b: DType) -> DType:
    """The narrowest type of the matrix units that holds both operands exactly."""
    for dtype in (a, b):
        if not dtype.is_float or dtype is dtypes.e8m0:
            raise CompileError(f"fly.dot multiplies f32, f16, bf16, FP8 or FP4, not {dtype}: convert with .to(...)")
    return next(t for t in (bf16, f16, f32) if dtypes.holds_exactly(t, a) and dtypes.holds_exactly(t, b))


def _as_rows(name: str, x: Tile, scale: Tile | None, depth_axis: int) -> tuple[Tile, Tile | None]:
    def orient(tile: Tile) -> Tile:
        return move_axis(tile, depth_axis, tile.ndim - 1) if tile.ndim > 1 else tile[None]

    if scale is None:
        return orient(x), None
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
    scale = orient(broadcast_to(scale if scale.dtype is dtypes.e8m0 else scale.to(f32), shape))
    if (repeats := group // (group & -group)) > 1:  # the lowering takes powers of two
        scale = broadcast_to(scale[..., None], (*scale.shape, repeats)).reshape(*scale.shape[:-1], -1)
    return orient(x), scale


def _multiply(
    operands: list[Tile], scales: list[Tile | None], start: Tile, compute: DType, swapped: bool = False
) -> Tile:
    tiles = [*operands, start, *(scale for scale in scales if scale is not None)]
    scaled = tuple(side for side, scale in enumerate(scales) if scale is not None)
    ranked = [with_rank(tile, start.ndim) for tile in tiles]
    return emit("dot", ranked, f32, start.shape, compute=compute, scaled=scaled, swapped=swapped)
