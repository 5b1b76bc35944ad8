"""The main kernel of `sparse_mla_decode`.

A token's chunks are dealt to its splits in turn, so that the grid depends only on the lists' widths, and the work is
even at any lengths. A block keeps a running softmax over its chunks, in the terms that `splits.py` defines.

The op's signature ties every tensor to the sizes from which the grid is made, so only the heads need a test.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.deepseek.cache import DIM, GROUP, GROUPS, decode_rows, read_rows
from flydsl.kernels.deepseek.lists import join_lists
from flydsl.kernels.deepseek.splits import (
    BY_HEAD,
    HEAD_LANES,
    HEADS,
    THREADS,
    in_stored_order,
    reciprocal,
    store_statistics,
)
from flydsl.kernels.softmax import LOWEST


class Tiling(NamedTuple):
    rows: int  # in a chunk: 16 or 32
    parts: int  # of the head dimension, whose scores different waves sum. Fewer parts take more registers


def _shared_rows(rows: int, dtype: fly.DType) -> fly.Tensor:
    """Room for a decoded chunk, [rows, 512].

    A wave reads neighbouring rows together for the scores, and rows a quarter of the chunk apart for the values. The
    two paddings put either on different banks.
    """
    row_pitch = DIM + 32
    quarter_pitch = rows // 4 * row_pitch + 16
    return fly.shared((4, quarter_pitch), dtype).as_strided(((4, rows // 4), DIM), ((quarter_pitch, row_pitch), 1))


def _partial_scores(queries: fly.Tile, keys: fly.Tile) -> fly.Tile:
    """[parts, heads, rows], from [parts, heads, depth] and [parts, rows, depth]."""
    if keys.shape[0] < 8:
        return fly.dot(queries, keys.permute(0, 2, 1))
    # With the rows on the instruction's tall side, the waves share out just the parts, and no two hold one query.
    return fly.dot(keys, queries.permute(0, 2, 1)).permute(0, 2, 1)


class _Dealing(NamedTuple):
    """How `fly.dot` deals a result's 512 columns: one to each of `lanes` in turn, and then to each of the `waves`.

    A thread's columns thus lie far apart, and it would read and write them one by one. So the values' columns are
    reordered before the product, such that it gets neighbours, and the result's are put back after.
    """

    waves: int
    halves: int  # of 16 columns, which take two matrix instructions if a wave has 32 lanes
    lanes: int

    @staticmethod
    def of(wave: int) -> _Dealing:
        return _Dealing(waves=THREADS // wave, halves=64 // wave, lanes=wave // 4)

    def reordered(self, x: fly.Tile) -> fly.Tile:
        by_thread = x.reshape(x.shape[0], self.waves, self.lanes, -1, self.halves)
        return by_thread.permute(0, 3, 1, 4, 2).reshape(x.shape)

    def restored(self, x: fly.Tile) -> fly.Tile:
        as_dealt = x.reshape(x.shape[0], -1, self.waves, self.halves, self.lanes)
        return as_dealt.permute(0, 2, 4, 1, 3).reshape(x.shape)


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

    `factor` takes a product to a score. With `statistics`, `out` takes each split's sums for `merge`. Unless `looped`,
    a split has just one chunk.
    """
    rows, parts = tiling
    token = fly.block_id(0)
    split = fly.block_id(1)
    heads = fly.block_id(2) * HEADS + fly.arange(HEADS)[:, None]
    first = (split * rows).to(fly.u32)  # the entry at which this block's chunk starts
    stride = (fly.num_blocks(1) * rows).to(fly.u32)  # from there to its next

    main = main_cache, main_indices, main_lengths
    extra = extra_cache, extra_indices, extra_lengths
    lists = join_lists(token, [main, extra], block_sizes, rows)
    chunk_rows = fly.arange(rows).to(fly.u32)[:, None, None]
    second = first + stride
    slots = lists.slots_at(first + chunk_rows)
    next_slots = lists.slots_at(second + chunk_rows)
    fly.release_dependents()

    dims_by_part = fly.arange(DIM).reshape(parts, 1, -1)
    is_head = heads < q.shape[1]
    queries = fly.load(q, (token, heads, dims_by_part), mask=is_head, check=False)
    sinks = sink[heads]
    read = functools.partial(read_rows, threads=THREADS)
    stored, exists = lists.read_chunk(read, first, chunk_rows, slots)
    end = lists.end()
    if statistics is not None and first >= end:
        store_statistics(statistics, token, heads, split, peak=LOWEST, total=0.0)
        return

    # The products and the softmax share out their tiles in different ways, so these pass between them.
    decoded = _shared_rows(rows, q.dtype)
    masks = fly.shared(rows)
    part_scores = fly.shared((parts, HEADS, rows + 32 // parts))  # padded, for the sake of the banks
    shared_weights = fly.shared((HEADS, rows), q.dtype)
    shared_shrink = fly.shared((HEADS, 1))
    keys = fly.arange(rows)
    softmax_layout = f"r{parts}, {BY_HEAD}, t{HEAD_LANES}@1 r{rows // HEAD_LANES}"
    dealing = _Dealing.of(wave)

    peak = fly.full((HEADS, 1), LOWEST)
    totals = fly.zeros((HEADS, rows))  # summed over the rows only at the end
    sums = fly.zeros((HEADS, DIM))
    chunks = fly.range((fly.maximum(end, first) - first + stride - 1) // stride) if looped else fly.static_range(1)
    for _ in chunks:
        decoded[chunk_rows, fly.arange(DIM).reshape(GROUPS, GROUP)] = decode_rows(stored, q.dtype)
        masks[chunk_rows] = fly.where(exists, 0.0, -math.inf)
        if looped:  # the next chunk's rows, and the slots of the one after, travel during this one's products
            first += stride
            stored, exists = lists.read_chunk(read, first, chunk_rows, next_slots)
            next_slots = lists.slots_at(first + stride + chunk_rows)

        part_scores[:, :, :rows] = _partial_scores(queries, decoded[keys[:, None], dims_by_part])
        products = fly.sum(fly.with_layout(part_scores[:, :, :rows], softmax_layout), axis=0)
        scores = fly.fma(products, factor, masks[keys])

        new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
        weights = fly.exp2(scores - new_peak)
        shrink = fly.exp2(peak - new_peak)
        peak = new_peak
        totals = fly.fma(totals, shrink, weights)

        shared_weights[:, :] = weights.to(q.dtype)
        if looped:
            shared_shrink[:, :] = shrink
            sums *= shared_shrink[:, :]
        sums = fly.dot(shared_weights[:, :], dealing.reordered(decoded[:, :]), sums)

    total = fly.sum(totals, axis=1, keepdims=True)
    sums = dealing.restored(sums)
    if statistics is None:
        result = (sums * reciprocal(total, peak, sinks)).to(out.dtype)
        fly.store(out, (token, heads, fly.arange(DIM)), result, mask=is_head, check=False)
    else:
        sums = in_stored_order(sums)
        fly.store(out, (token, heads, split, fly.arange(DIM)), sums, mask=is_head, check=False)
        store_statistics(statistics, token, heads, split, peak=peak, total=total)
