"""The kernel of `sparse_mla_decode` for long lists, where the matrix unit reads its operands from shared memory itself.

On such lists `attention.py` is bound by shared memory, from which its threads fetch each row twice. Here the rows are
the tall side of both products, so that a decoded chunk is stored once and left to the unit. Both leave the same splits.
"""

from __future__ import annotations

import functools
import math

import flydsl as fly
from flydsl.kernels.deepseek.cache import DIM, decode_rows, read_rows
from flydsl.kernels.deepseek.lists import join_lists
from flydsl.kernels.deepseek.splits import HEADS, in_stored_order, reciprocal, store_statistics
from flydsl.kernels.softmax import LOWEST

ROWS = 64  # in a chunk
_THREADS = 128


@fly.kernel(threads=_THREADS, blocks_per_sm=2, dependent_launch=True)
def attend_long(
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
) -> None:
    """One block for each token, split and 16 heads. Its tiles have a column for each head."""
    token = fly.block_id(0)
    split = fly.block_id(1)
    heads = fly.block_id(2) * HEADS + fly.arange(HEADS)[:, None]
    first = (split * ROWS).to(fly.u32)
    stride = (fly.num_blocks(1) * ROWS).to(fly.u32)

    main = main_cache, main_indices, main_lengths
    extra = extra_cache, extra_indices, extra_lengths
    lists = join_lists(token, [main, extra], block_sizes, ROWS)
    chunk_rows = fly.arange(ROWS).to(fly.u32)[:, None, None]
    slots = lists.slots_at(first + chunk_rows)
    next_slots = lists.slots_at(first + stride + chunk_rows)
    fly.release_dependents()
    read = functools.partial(read_rows, threads=_THREADS)
    stored, exists = lists.read_chunk(read, first, chunk_rows, slots)
    queries = q[token, heads, fly.arange(DIM)]

    peak = fly.full((1, HEADS), LOWEST)
    totals = fly.zeros((ROWS, HEADS))
    sums = fly.zeros((DIM, HEADS))
    for _ in fly.range((fly.maximum(lists.end(), first) - first + stride - 1) // stride):
        values = decode_rows(stored, q.dtype).reshape(ROWS, DIM)
        masks = fly.where(exists[:, 0], 0.0, -math.inf)
        first += stride
        stored, exists = lists.read_chunk(read, first, chunk_rows, next_slots)
        next_slots = lists.slots_at(first + stride + chunk_rows)

        scores = fly.fma(fly.dot(values, queries.T), factor, masks)
        new_peak = fly.maximum(peak, fly.max(scores, axis=0, keepdims=True))
        weights = fly.exp2(scores - new_peak)
        shrink = fly.exp2(peak - new_peak)
        peak = new_peak
        totals = fly.fma(totals, shrink, weights)
        sums = fly.dot(values.T, weights.to(q.dtype), sums * shrink)

    total = fly.sum(totals, axis=0)[:, None]
    if statistics is None:
        out[token, heads, fly.arange(DIM)] = (sums.T * reciprocal(total, peak.T, sink[heads])).to(out.dtype)
    else:
        out[token, heads, split, fly.arange(DIM)] = in_stored_order(sums.T)
        store_statistics(statistics, token, heads, split, peak=peak.T, total=total, layout=None)
