"""The `d_split` variant of `sparse_mla_decode`, which gives each 64 dimensions to a block of their own.

Every chunk is a split. A score needs all the dimensions, so the kernel runs twice: first for each group's part of the
scores, and then for the softmax and the sums. Indices go unchecked as in `attention.py`.
"""

from __future__ import annotations

import functools
import math

import flydsl as fly
from flydsl.kernels.deepseek.cache import GROUP, GROUPS, read_group
from flydsl.kernels.deepseek.lists import join_lists
from flydsl.kernels.deepseek.splits import BY_HEAD, HEAD_LANES, HEADS, THREADS, place_of, store_statistics
from flydsl.kernels.softmax import LOWEST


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
    part_scores: fly.Tensor,
    out: fly.Tensor | None,
    statistics: fly.Tensor | None,
    rows: fly.Constexpr[int],
) -> None:
    """One block for each token, chunk, 16 heads and group of dimensions.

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

    main = main_cache, main_indices, main_lengths
    extra = extra_cache, extra_indices, extra_lengths
    lists = join_lists(token, [main, extra], block_sizes, rows)
    slots = lists.slots_at(first + keys[:, None])
    fly.release_dependents()
    read = functools.partial(read_group, threads=THREADS, group=group, dtype=q.dtype)

    if out is None or statistics is None:
        queries = fly.load(q, (token, heads, dims), mask=is_head, check=False)
        values, exists = lists.read_chunk(read, first, keys[:, None], slots)
        scores = fly.where(exists.T, fly.dot(queries, values.T) * factor, -math.inf)
        part_scores[token, chunk, group, heads, keys] = scores
    else:
        every_group = fly.arange(GROUPS)[:, None, None]
        parts = fly.load(part_scores, (token, chunk, every_group, heads, keys), mask=is_head, check=False)
        values, _ = lists.read_chunk(read, first, keys[:, None], slots)
        parts = fly.with_layout(parts, f"r{GROUPS}, {BY_HEAD}, t{HEAD_LANES}@1 r{rows // HEAD_LANES}")
        scores = fly.sum(parts, axis=0)
        peak = fly.maximum(fly.max(scores, axis=1, keepdims=True), LOWEST)
        weights = fly.exp2(scores - peak)
        sums = fly.dot(weights.to(q.dtype), values)
        sums = fly.with_layout(sums, f"{BY_HEAD}, t{HEAD_LANES}@1 r4")  # a thread stores a whole run
        fly.store(out, (token, heads, chunk, place_of(dims)), sums, mask=is_head, check=False)
        if group == 0:
            total = fly.sum(weights, axis=1, keepdims=True)
            store_statistics(statistics, token, heads, chunk, peak=peak, total=total)
