"""`fly.topk`, written in the language itself.

It never runs k dependent rounds of arg-max. Split a row into groups: the k-th largest of the groups' maxima is a
lower bound on the row's k-th largest element. Few elements pass that bound, and those are ranked by counting.

Where many threads share a row, what counts is latency. Where each row has just 32, it is the number of instructions, so
a group is then whatever one thread holds.
"""

from __future__ import annotations

import math

from flydsl import dtypes
from flydsl.builtins import reductions
from flydsl.builtins.arithmetic import arithmetic_dtype, cdiv, clamp, isnan, where
from flydsl.builtins.indexing import take_along_axis
from flydsl.builtins.memory import atomic_add, load, store
from flydsl.builtins.operands import as_tile, static_axis, static_integer
from flydsl.builtins.shapes import arange, move_axis, pad, with_layout, zeros
from flydsl.builtins.tensor import shared
from flydsl.dtypes import i32, u32, u64
from flydsl.errors import CompileError
from flydsl.ir import builder
from flydsl.tile import Tile
from flydsl.tracing.source import func

_MAX_PAIRS = 1 << 14  # comparisons in one tile
_LANES = 32


def topk(x: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` largest elements along an axis, largest first, and their positions.

    Ties go to the lowest position, and NaN comes after everything else. The positions are always distinct.
    """
    x = as_tile(x)
    axis = static_axis(axis, x.ndim)
    k = static_integer(k, "k")
    if not 1 <= k <= x.shape[axis]:
        raise CompileError(f"cannot take the top {k} of {x.shape[axis]} elements")
    rows = move_axis(x, axis, x.ndim - 1)
    flat = rows.reshape(-1, x.shape[axis])
    best = _best_by_lanes(flat.to(dtypes.f32), k) if _suits_lanes(flat, k) else _best_positions(_keys(flat), k)
    positions = move_axis(best.reshape(*rows.shape[:-1], k), x.ndim - 1, axis)
    return take_along_axis(x, positions, axis), positions


def _keys(x: Tile) -> Tile:
    """Unsigned integers in the same order as `x`."""
    if arithmetic_dtype([x]).is_float:
        width = dtypes.working(x.dtype).bits
        bits = (x.to(dtypes.working(x.dtype)) + 0.0).view(dtypes.SIGNED[width])  # adding zero makes -0.0 tie with 0.0
        return where(isnan(x), 0, (bits ^ (bits >> width - 1 | -(1 << width - 1))).view(dtypes.UNSIGNED[width]))
    unsigned = u64 if x.dtype.bits == 64 else u32
    return x.to(unsigned) ^ (1 << unsigned.bits - 1) if x.dtype.kind == "int" else x.to(unsigned)


def _may_be_best(keys: Tile, k: int) -> Tile:
    rows, size = keys.shape
    width = 1 << max((4 * size // max(7 * k, 32)).bit_length() - 1, 0)  # leaves 1.75 k groups or more
    groups = cdiv(size, width)
    if groups <= k or rows * groups**2 > _MAX_PAIRS:
        return keys >= 0
    maxima = reductions.max(pad(keys, 1, groups * width, 0).reshape(rows, groups, width), axis=2)
    larger = reductions.sum(maxima[:, None, :] > maxima[:, :, None], axis=2)
    return keys >= reductions.min(where(larger < k, maxima, keys.dtype.integer_range[1]), axis=1, keepdims=True)


@func
def _best_positions(keys: Tile, k: int) -> Tile:
    rows, size = keys.shape
    row = arange(rows)[:, None]
    counts = shared((rows, 1), i32)
    kept_keys, kept_positions = kept = [shared((rows, size + 2 * k), dtype) for dtype in (keys.dtype, i32)]

    counts[...] = 0
    keep = _may_be_best(keys, k)
    slots = atomic_add(counts, (row, 0), 1, mask=keep)
    store(kept_keys, (row, slots), keys, mask=keep, check=False)
    store(kept_positions, (row, slots), arange(size), mask=keep, check=False)

    count = clamp(counts[...], k, size)  # changes nothing, but shows that 32 bits will do
    most = reductions.max(count)
    chunk = min(32 if rows * 32**2 <= _MAX_PAIRS else 8, size)
    window = cdiv(min(2 * k, size + 1), chunk) * chunk

    def read(place: Tile, first: Tile, winners: Tile) -> list[Tile]:
        real = (place < k) | (first + place < count)
        slot = where(place < k, winners, first) + place
        return [real, *(load(each, (row, slot), mask=real, check=False) for each in kept)]

    # Ties can let a whole row pass. So a window slides over the survivors, and its best k, which are put past the end
    # of the row, stand in for the start of the next.
    winners = zeros((), i32)
    for turn in range(clamp(cdiv(most - k, window - k), 1, size)):
        first = as_tile(turn * (window - k)).to(i32)
        next_winners = as_tile(size + turn % 2 * k).to(i32)
        end = window if window == chunk else clamp(most - first, 0, window)
        for own in range(0, end, chunk):
            real, key, position = (tile[:, :, None] for tile in read(own + arange(chunk), first, winners))
            ahead = zeros((rows, chunk, chunk), i32)
            for other in range(0, end, chunk):
                rival, its_key, its_position = (t[:, None, :] for t in read(other + arange(chunk), first, winners))
                ahead += rival & ((its_key > key) | ((its_key == key) & (its_position < position)))
            rank = reductions.sum(ahead, axis=2, keepdims=True)
            for each, value in zip(kept, (key, position)):
                store(each, (row[:, :, None], next_winners + rank), value, mask=real & (rank < k), check=False)
        winners = next_winners
    return load(kept_positions, (row, winners + arange(k)), check=False)


def _suits_lanes(x: Tile, k: int) -> bool:
    rows, size = x.shape
    threads = builder.current().program.options.threads
    fits = 2 * k <= _LANES and size <= 32 * _LANES  # a thread marks its elements in one word
    is_f32 = dtypes.working(arithmetic_dtype([x])) is dtypes.f32
    return fits and rows * _LANES == threads and rows.bit_count() == 1 and is_f32


def _count_bits(word: Tile) -> Tile:
    """In the form that LLVM turns into one instruction."""
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24 & 63).to(i32)


@func
def _best_by_lanes(x: Tile, k: int) -> Tile:
    rows = x.shape[0]
    held = cdiv(x.shape[1], _LANES)
    run = math.gcd(held, 4)  # elements are dealt in runs, as a coalesced load leaves them
    size = held * _LANES
    row = arange(rows)[:, None, None]
    lane = arange(_LANES)[:, None]
    staged = shared((rows, size))
    kept = shared((rows, size + 2 * _LANES), dtypes.u16)

    def by_lane(tile: Tile) -> Tile:
        return with_layout(tile, f"t{rows}, t{_LANES}, r{tile.shape[2]}")

    def position_of(register: Tile) -> Tile:
        return (register // run * _LANES + lane) * run + register % run

    def untied(position: Tile) -> Tile:
        """An element's key and its position, as one number."""
        return _keys(by_lane(load(staged, (row, position), check=False))).to(u64) << 32 | (size - position).to(u64)

    def rank(own: Tile) -> Tile:
        posted = shared((rows, _LANES), own.dtype)  # as reading them all back costs less than shuffling each
        posted[row, lane] = own
        return reductions.sum(by_lane(posted[row, lane.T] > own), axis=2, keepdims=True)

    def mark(values: Tile, top: float) -> tuple[Tile, Tile]:
        """A bit for each of a thread's values that passes the bound, and how many do."""
        largest = reductions.max(values, axis=2, keepdims=True)
        bound = reductions.min(where(rank(largest) < k, largest, top), axis=1, keepdims=True)
        marks = reductions.sum(where(values >= bound, 1 << arange(held).to(u32), 0), axis=2, keepdims=True)
        return marks, _count_bits(marks)

    x = pad(x, 1, size, math.nan).reshape(rows, held // run, _LANES, run).permute(0, 2, 1, 3)
    staged[row, position_of(arange(held))] = x = by_lane(x.reshape(rows, _LANES, held))
    marks, own = mark(where(x > -math.inf, x, -math.inf), math.inf)
    most = reductions.max(reductions.sum(own, axis=1))
    if most > 3 * _LANES:  # ties, as in a batch's rows of padding
        marks, own = mark(untied(position_of(arange(held))), u64.integer_range[1])
        most = reductions.max(reductions.sum(own, axis=1))

    count = reductions.sum(own, axis=1, keepdims=True)
    slot = reductions.cumsum(own, axis=1) - own
    for taken in range(reductions.max(own)):
        rest = marks & marks - 1
        register = ((marks - rest).to(dtypes.f32).view(i32) >> 23) - 127  # the lowest bit's exponent
        store(kept, (row, slot + taken), position_of(register).to(dtypes.u16), mask=marks != 0, check=False)
        marks = rest

    # A window slides over the survivors. Its best k, in order, become the start of the next.
    first = zeros((), i32)
    while first == 0 or first + k < most:
        real = (lane < k) | (first + lane < count)
        position = by_lane(load(kept, (row, first + lane), mask=real, check=False))
        ahead = rank(where(real, untied(position.to(i32)), 0))
        first += _LANES - k
        store(kept, (row, first + ahead), position, mask=ahead < k, check=False)
    return load(kept, (row[:, 0], first + arange(k)), check=False).to(i32)
