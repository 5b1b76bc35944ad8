"""The kernels of `sparse_mla_decode`.

A token's two lists are cut into chunks, the window's first. The chunks are dealt to the token's *splits* in turn, so
that the grid depends only on the lists' widths, and the work is even at any lengths. Scores are in base 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flydsl as fly
from flydsl.kernels.deepseek.cache import DIM, GROUP, GROUPS, decode_rows, read_group, read_rows

HEADS = 16  # in a block: the height of a matrix instruction
THREADS = 256
LOG2_E = math.log2(math.e)
_BY_HEAD = f"t{HEADS}@{THREADS // HEADS}"  # the softmax gives a head to 16 neighbouring lanes
_LOWEST = -3e38  # the peak of no scores. It is finite, so that differences from it are never NaN


class Tiling(NamedTuple):
    rows: int  # in a chunk: 16 or 32
    depths: int  # parts of the head dimension, whose scores different waves sum. Fewer parts take more registers


class _List(NamedTuple):
    cache: fly.Tensor
    block_size: int
    indices: fly.Tensor
    length: fly.Tile
    start: Any  # where it starts, were the lists joined with each padded to whole chunks


def _open_lists(token: fly.Tile, rows: int, block_sizes: tuple[int, ...], *tensors: Any) -> list[_List]:
    """`tensors` are each list's cache, indices and lengths."""
    lists: list[_List] = []
    start = 0
    for block_size, cache, indices, lengths in zip(block_sizes, tensors[::3], tensors[1::3], tensors[2::3]):
        width = indices.shape[1].to(fly.u32)
        length = fly.minimum(fly.maximum(fly.load(lengths, token, check=False), 0).to(fly.u32), width)
        lists.append(_List(cache, block_size, indices, length, start))
        start += (width + (rows - 1)) // rows * rows
    return lists


def _listed(lists: list[_List], token: fly.Tile, entries: fly.Tile) -> list[fly.Tile]:
    """Each list's slots at these entries, stale or not: the loads need not wait for the lengths."""
    places = [(each.indices, entries - each.start) for each in lists]
    return [fly.load(x, (token, at), mask=at < x.shape[1].to(fly.u32), check=False) for x, at in places]


@fly.func
def _fetch(
    read: Callable[..., Any], lists: list[_List], first: fly.Tile, entries: fly.Tile, slots: list[fly.Tile], *rest: Any
) -> Any:
    """Reads the chunk that starts at entry `first`, from the cache of the list that it lies in."""

    def from_list(index: int) -> Any:
        each = lists[index]
        current = fly.where(first + entries - each.start < each.length, slots[index], -1)
        return read(each.cache, each.block_size, current, *rest)

    return from_list(0) if len(lists) == 1 or first < lists[1].start else from_list(1)


def _reciprocal(total: fly.Tile, peak: fly.Tile, sink: fly.Tile) -> fly.Tile:
    """Of the softmax's denominator. A sink so far above the peak as to overflow rightly gives 0."""
    return fly.where(total == 0, 0, 1 / (total + fly.exp2(sink * LOG2_E - peak)))


def _report(statistics: fly.Tensor, token: fly.Tile, heads: fly.Tile, split: fly.Tile, peak: Any, total: Any) -> None:
    """Tells `merge` a split's greatest score, and the sum of its weights."""
    both = fly.with_layout(fly.broadcast_to(fly.where(fly.arange(2) == 0, peak, total), (HEADS, 2)), f"{_BY_HEAD}, r2")
    fly.store(statistics, (token, heads, fly.arange(2), split), both, mask=heads < statistics.shape[1], check=False)


def _in_runs(dims: fly.Tile) -> fly.Tile:
    """Where the workspace keeps a dimension: a thread's 8 lie as two runs of 4, so that a wave's stores are dense."""
    return dims // 4 % 2 * (DIM // 2) + dims // 8 * 4 + dims % 4


def _partial_scores(queries: fly.Tile, keys: fly.Tile) -> fly.Tile:
    """[parts, heads, rows], from [parts, heads, depth] and [parts, rows, depth]."""
    if keys.shape[0] < 8:
        return fly.dot(queries, keys.permute(0, 2, 1))
    # With the rows on the instruction's tall side, the waves share out just the parts, and no two hold one query.
    return fly.dot(keys, queries.permute(0, 2, 1)).permute(0, 2, 1)


def _dealt(x: fly.Tile, wave: int, back: bool = False) -> fly.Tile:
    """Reorders 512 columns so that a thread gets neighbours, as `dot` deals columns to lanes and waves in turn."""
    waves = THREADS // wave
    lanes = wave // 4
    halves = 64 // wave
    if back:
        return x.reshape(x.shape[0], -1, waves, halves, lanes).permute(0, 2, 4, 1, 3).reshape(x.shape)
    return x.reshape(x.shape[0], waves, lanes, -1, halves).permute(0, 3, 1, 4, 2).reshape(x.shape)


@fly.kernel(threads=THREADS, dependent_launch=True)
def attend(
    q: fly.Tensor,
    main_cache: fly.Tensor,
    main_indices: fly.Tensor,
    main_lengths: fly.Tensor,
    extra_cache: fly.Tensor | None,
    extra_indices: fly.Tensor | None,
    extra_lengths: fly.Tensor | None,
    block_sizes: fly.Constexpr[tuple[int, ...]],
    factor: float,
    sink: fly.Tensor,
    out: fly.Tensor,
    statistics: fly.Tensor | None,
    tiling: fly.Constexpr[Tiling],
    looped: fly.Constexpr[bool],
    wave: fly.Constexpr[int],
) -> None:
    """One block for each token, split and 16 heads. Each row is decoded once, into shared memory, for both products.

    With `statistics`, `out` takes each split's sums for `merge`. Unless `looped`, a split has just one chunk.
    """
    rows, depths = tiling
    token = fly.block_id(0)
    split = fly.block_id(1)
    heads = fly.block_id(2) * HEADS + fly.arange(HEADS)[:, None]
    first = (split * rows).to(fly.u32)
    stride = (fly.num_blocks(1) * rows).to(fly.u32)
    tensors = main_cache, main_indices, main_lengths, extra_cache, extra_indices, extra_lengths
    lists = _open_lists(token, rows, block_sizes, *tensors)
    entries = fly.arange(rows).to(fly.u32)[:, None, None]
    slots, next_slots = (_listed(lists, token, start + entries) for start in (first, first + stride))
    fly.release_dependents()
    depth = fly.arange(DIM).reshape(depths, 1, -1)
    is_head = heads < q.shape[1]
    queries = fly.load(q, (token, heads, depth), mask=is_head, check=False)
    sinks = sink[heads]
    stored, exists = _fetch(read_rows, lists, first, entries, slots, THREADS)
    end = lists[-1].start + lists[-1].length
    if statistics is not None and first >= end:
        _report(statistics, token, heads, split, _LOWEST, 0.0)
        return

    # A wave reads neighbouring rows together for the scores, and rows a quarter of the chunk apart for the values.
    # The two paddings put either on different banks.
    pitch = DIM + 32
    quarter = rows // 4 * pitch + 16
    decoded = fly.shared((4, quarter), q.dtype).as_strided(((4, rows // 4), DIM), ((quarter, pitch), 1))
    masks = fly.shared(rows)
    parts = fly.shared((depths, HEADS, rows + 32 // depths))
    weights = fly.shared((HEADS, rows), q.dtype)
    shrinks = fly.shared((HEADS, 1))
    keys = fly.arange(rows)
    by_head = f"r{depths}, {_BY_HEAD}, t16@1 r{rows // 16}"

    peak = fly.full((HEADS, 1), _LOWEST)
    total = fly.zeros((HEADS, rows))
    sums = fly.zeros((HEADS, DIM))
    steps = fly.range((fly.maximum(end, first) - first + stride - 1) // stride) if looped else [0]
    for _ in steps:
        decoded[entries, fly.arange(DIM).reshape(GROUPS, GROUP)] = decode_rows(stored, q.dtype)
        masks[entries] = fly.where(exists, 0.0, -math.inf)
        if looped:  # the next chunk's rows, and the slots of the one after, travel during this one's products
            first += stride
            stored, exists = _fetch(read_rows, lists, first, entries, next_slots, THREADS)
            next_slots = _listed(lists, token, first + stride + entries)
        parts[:, :, :rows] = _partial_scores(queries, decoded[keys[:, None], depth])
        scores = fly.sum(fly.with_layout(parts[:, :, :rows], by_head), axis=0)
        scores = fly.fma(scores, factor, masks[keys])
        raised = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
        powers = fly.exp2(scores - raised)
        shrink = fly.exp2(peak - raised)
        peak = raised
        total = fly.fma(total, shrink, powers)
        weights[:, :] = powers.to(q.dtype)
        if looped:
            shrinks[:, :] = shrink
            sums *= shrinks[:, :]
        sums = fly.dot(weights[:, :], _dealt(decoded[:, :], wave), sums)

    total = fly.sum(total, axis=1, keepdims=True)
    sums = _dealt(sums, wave, back=True)
    if statistics is None:
        result = (sums * _reciprocal(total, peak, sinks)).to(out.dtype)
        fly.store(out, (token, heads, fly.arange(DIM)), result, mask=is_head, check=False)
    else:
        runs = sums.reshape(HEADS, -1, 2, 4).permute(0, 2, 1, 3).reshape(HEADS, DIM)  # as `_in_runs` has them
        fly.store(out, (token, heads, split, fly.arange(DIM)), runs, mask=is_head, check=False)
        _report(statistics, token, heads, split, peak, total)


@fly.kernel(threads=THREADS, dependent_launch=True)
def attend_group(
    q: fly.Tensor,
    main_cache: fly.Tensor,
    main_indices: fly.Tensor,
    main_lengths: fly.Tensor,
    extra_cache: fly.Tensor | None,
    extra_indices: fly.Tensor | None,
    extra_lengths: fly.Tensor | None,
    block_sizes: fly.Constexpr[tuple[int, ...]],
    factor: float,
    parts: fly.Tensor,
    out: fly.Tensor | None,
    statistics: fly.Tensor | None,
    rows: fly.Constexpr[int],
) -> None:
    """The d-split: a block for each token, chunk, 16 heads and 64 dimensions.

    Without `out` it writes its part of the scores. With it, it adds the parts up, and writes its sums for `merge`.
    """
    token = fly.block_id(0)
    chunk = fly.block_id(1)
    group = fly.block_id(2) % GROUPS
    heads = fly.block_id(2) // GROUPS * HEADS + fly.arange(HEADS)[:, None]
    dims = group * GROUP + fly.arange(GROUP)
    first = (chunk * rows).to(fly.u32)
    keys = fly.arange(rows).to(fly.u32)
    is_head = heads < q.shape[1]
    tensors = main_cache, main_indices, main_lengths, extra_cache, extra_indices, extra_lengths
    lists = _open_lists(token, rows, block_sizes, *tensors)
    slots = _listed(lists, token, first + keys[:, None])
    fly.release_dependents()
    if out is None or statistics is None:
        queries = fly.load(q, (token, heads, dims), mask=is_head, check=False)
        values, exists = _fetch(read_group, lists, first, keys[:, None], slots, THREADS, group, q.dtype)
        parts[token, chunk, group, heads, keys] = fly.where(exists.T, fly.dot(queries, values.T) * factor, -math.inf)
    else:
        scores = fly.load(
            parts, (token, chunk, fly.arange(GROUPS)[:, None, None], heads, keys), mask=is_head, check=False
        )
        values, _ = _fetch(read_group, lists, first, keys[:, None], slots, THREADS, group, q.dtype)
        scores = fly.sum(fly.with_layout(scores, f"r{GROUPS}, {_BY_HEAD}, t16@1 r{rows // 16}"), axis=0)
        peak = fly.maximum(fly.max(scores, axis=1, keepdims=True), _LOWEST)
        powers = fly.exp2(scores - peak)
        sums = fly.with_layout(fly.dot(powers.to(q.dtype), values), f"{_BY_HEAD}, t16@1 r4")
        fly.store(out, (token, heads, chunk, _in_runs(dims)), sums, mask=is_head, check=False)
        if group == 0:
            _report(statistics, token, heads, chunk, peak, fly.sum(powers, axis=1, keepdims=True))


@fly.kernel(threads=128, dependent_launch=True)
def merge(
    sums: fly.Tensor,
    statistics: fly.Tensor,
    sink: fly.Tensor,
    out: fly.Tensor,
    capacity: fly.Constexpr[int],
    lanes: fly.Constexpr[int],
) -> None:
    """One block for each token, head and 512 / `lanes` dimensions, whose lanes share up to `capacity` splits."""
    token = fly.block_id(0)
    head = fly.block_id(1)
    splits = fly.arange(capacity)[:, None]
    dims = fly.block_id(2) * (DIM // lanes) + fly.arange(DIM // lanes)
    across = 32 // lanes
    exists = splits < sums.shape[2]
    # Splits without rows wrote no sums. Loading them regardless saves waiting to learn which they are.
    values = fly.load(sums, (token, head, splits, _in_runs(dims)), mask=exists, check=False)
    values = fly.with_layout(values, f"r{capacity // lanes} t{lanes}@{across}, t4@32 t{across}@1 r4")
    peaks, totals = (fly.load(statistics, (token, head, i, splits), mask=exists, check=False) for i in (0, 1))
    sinks = fly.load(sink, head, check=False)
    fly.release_dependents()
    peaks = fly.where(exists, peaks, _LOWEST)
    peak = fly.max(peaks, axis=0, keepdims=True)
    shares = fly.exp2(peaks - peak)
    result = fly.sum(fly.where(totals == 0, 0, values * shares), axis=0, keepdims=True)
    result *= _reciprocal(fly.sum(totals * shares, axis=0, keepdims=True), peak, sinks)
    fly.store(out, (token, head, dims[None]), result.to(out.dtype), check=False)
