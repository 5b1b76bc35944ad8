"""`fly.topk`, written in the language itself.

It never runs k dependent rounds of arg-max. Split a row into groups: the k-th largest of the groups' maxima is a
lower bound on the row's k-th largest element. Few elements pass that bound, and those are ranked by counting.
"""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins import reductions
from flydsl.builtins.arithmetic import arithmetic_dtype, cdiv, clamp, isnan, where
from flydsl.builtins.gather import take_along_axis
from flydsl.builtins.memory import atomic_add, load, store
from flydsl.builtins.operands import as_tile, static_axis, static_integer
from flydsl.builtins.shapes import arange, move_axis, pad, zeros
from flydsl.dtypes import i32, u32
from flydsl.errors import CompileError
from flydsl.tensor import shared
from flydsl.tile import Tile
from flydsl.tracing.rewrite import func

_MAX_PAIRS = 1 << 14  # comparisons in one tile


def topk(x: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` largest elements along an axis, largest first, and their positions.

    Ties go to the lowest position, and NaN comes after everything else. The positions are always distinct.
    """
    x = as_tile(x)
    axis, k = static_axis(axis, x.ndim), static_integer(k, "k")
    if not 1 <= k <= x.shape[axis]:
        raise CompileError(f"cannot take the top {k} of {x.shape[axis]} elements")
    rows = move_axis(x, axis, x.ndim - 1)
    positions = _best_positions(_keys(rows.reshape(-1, x.shape[axis])), k).reshape(*rows.shape[:-1], k)
    positions = move_axis(positions, x.ndim - 1, axis)
    return take_along_axis(x, positions, axis), positions


def _keys(x: Tile) -> Tile:
    """Unsigned integers in the same order as `x`."""
    if arithmetic_dtype([x]).is_float:
        bits = (x.to(dtypes.f32) + 0.0).view(i32)  # adding zero makes -0.0 tie with 0.0
        return where(isnan(x), 0, (bits ^ (bits >> 31 | -(1 << 31))).view(u32))
    unsigned = dtypes.u64 if x.dtype.bits == 64 else u32
    return x.to(unsigned) ^ (1 << unsigned.bits - 1) if x.dtype.kind == "int" else x.to(unsigned)


def _may_be_best(keys: Tile, k: int) -> Tile:
    rows, size = keys.shape
    width = 1 << max((4 * size // max(7 * k, 32)).bit_length() - 1, 0)  # leaves 1.75 k groups or more
    groups = cdiv(size, width)
    if groups <= k or rows * groups**2 > _MAX_PAIRS:
        return keys >= 0
    maxima = reductions.max(pad(keys, 1, groups * width, 0).reshape(rows, groups, width), axis=2)
    larger = reductions.sum(maxima[:, None, :] > maxima[:, :, None], axis=2)
    return keys >= reductions.min(where(larger < k, maxima, keys.dtype.limits[1]), axis=1, keepdims=True)


@func
def _best_positions(keys: Tile, k: int) -> Tile:
    rows, size = keys.shape
    row = arange(rows)[:, None]
    counts, best = shared((rows, 1), i32), shared((rows, k), i32)
    kept_keys, kept_positions = shared((rows, size), keys.dtype), shared((rows, size), i32)

    counts[...] = 0
    keep = _may_be_best(keys, k)
    slots = atomic_add(counts, (row, 0), 1, mask=keep)
    store(kept_keys, (row, slots), keys, mask=keep, check=False)
    store(kept_positions, (row, slots), arange(size), mask=keep, check=False)

    count = clamp(counts[...], 0, size)  # changes nothing, but shows that 32 bits will do
    most = reductions.max(count)
    chunk = min(32 if rows * 32**2 <= _MAX_PAIRS else 8, size)

    def kept(first: Tile) -> tuple[Tile, Tile, Tile]:
        slot = first + arange(chunk)
        real = slot < count
        return real, *(load(kept, (row, slot), mask=real, check=False) for kept in (kept_keys, kept_positions))  # type: ignore[return-value]

    for first in range(0, most, chunk):
        real, key, position = (tile[:, :, None] for tile in kept(first))  # type: ignore[arg-type]
        ahead = zeros((rows, chunk, chunk), i32)
        for other in range(0, most, chunk):
            rival, rival_key, rival_position = (tile[:, None, :] for tile in kept(other))  # type: ignore[arg-type]
            ahead += rival & ((rival_key > key) | ((rival_key == key) & (rival_position < position)))
        store(best, (row[:, :, None], reductions.sum(ahead, axis=2, keepdims=True)), position, mask=real)
    return best[...]
