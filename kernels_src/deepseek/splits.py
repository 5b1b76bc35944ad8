"""The partial results of a token's *splits*, and the kernel that merges them.

Scores are in base 2. For each head, a split with scores s over rows z leaves

    peak = max s        total = Σ 2^(s - peak)        sums = Σ 2^(s - peak) z

The first two are its *statistics*. `merge` brings the splits to one peak, and divides the sums by the total.

The workspace is made for the grid, so the accesses to it go unchecked.
"""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.deepseek.cache import DIM
from flydsl.kernels.sizes import next_power_of_two
from flydsl.kernels.softmax import LOG2_E, LOWEST

HEADS = 16  # in a block that attends: the height of a matrix instruction
THREADS = 256  # likewise
HEAD_LANES = THREADS // HEADS  # its softmax gives a head to so many neighbouring lanes
BY_HEAD = f"t{HEADS}@{HEAD_LANES}"  # the layout of the heads' axis that says so


_PEAK = 0  # where in the statistics
_TOTAL = 1

_Number = fly.Tile | float


def new_workspace(q: torch.Tensor, splits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each split's sums, and its statistics. Those have room for a power of two, which `merge` is compiled for."""
    tokens, heads, _ = q.shape
    capacity = next_power_of_two(splits)
    sums = q.new_empty(tokens, heads, splits, DIM, dtype=torch.float32)
    statistics = q.new_empty(tokens, heads, 2, capacity, dtype=torch.float32)
    return sums, statistics


def place_of(dims: fly.Tile) -> fly.Tile:
    """Where the sums keep a dimension: a thread's 8 lie as two runs of 4, so that a wave's stores are dense."""
    return dims // 4 % 2 * (DIM // 2) + dims // 8 * 4 + dims % 4


def in_stored_order(sums: fly.Tile) -> fly.Tile:
    """[heads, 512], with each dimension moved to `place_of` it."""
    return sums.reshape(HEADS, -1, 2, 4).permute(0, 2, 1, 3).reshape(HEADS, DIM)


def store_statistics(
    statistics: fly.Tensor,
    token: fly.Tile,
    heads: fly.Tile,
    split: fly.Tile,
    *,
    peak: _Number,
    total: _Number,
    layout: str | None = BY_HEAD,
) -> None:
    """`layout` is that of the heads, where the softmax has left them. With None, the compiler chooses."""
    both = fly.broadcast_to(fly.where(fly.arange(2) == _PEAK, peak, total), (HEADS, 2))
    if layout:
        both = fly.with_layout(both, f"{layout}, r2")
    where = token, heads, fly.arange(2), split
    fly.store(statistics, where, both, mask=heads < statistics.shape[1], check=False)


def reciprocal(total: fly.Tile, peak: fly.Tile, sink: fly.Tile) -> fly.Tile:
    """Of the softmax's denominator. A sink so far above the peak as to overflow rightly gives 0."""
    is_empty = total == 0
    sink_weight = fly.exp2(sink * LOG2_E - peak)
    return fly.where(is_empty, 0, 1 / (total + sink_weight))


@fly.kernel(threads=128, dependent_launch=True)
def merge(
    sums: fly.Tensor,
    statistics: fly.Tensor,
    sink: fly.Tensor,
    out: fly.Tensor,
    capacity: fly.Constexpr[int],
    lanes: fly.Constexpr[int],
) -> None:
    """One block for each token, head and 512 / `lanes` dimensions. So many lanes share up to `capacity` splits."""
    token = fly.block_id(0)
    head = fly.block_id(1)
    splits = fly.arange(capacity)[:, None]
    dims = fly.block_id(2) * (DIM // lanes) + fly.arange(DIM // lanes)
    exists = splits < sums.shape[2]

    # Splits without rows wrote no sums. Loading them regardless saves waiting to learn which they are.
    values = fly.load(sums, (token, head, splits, place_of(dims)), mask=exists, check=False)
    # The lanes that share a dimension are in one wave, so the sums over the splits need no shared memory.
    dim_lanes = 32 // lanes
    values = fly.with_layout(values, f"r{capacity // lanes} t{lanes}@{dim_lanes}, t4@32 t{dim_lanes}@1 r4")
    peaks = fly.load(statistics, (token, head, _PEAK, splits), mask=exists, check=False)
    totals = fly.load(statistics, (token, head, _TOTAL, splits), mask=exists, check=False)
    head_sink = fly.load(sink, head, check=False)
    fly.release_dependents()

    peaks = fly.where(exists, peaks, LOWEST)
    peak = fly.max(peaks, axis=0, keepdims=True)
    shrinks = fly.exp2(peaks - peak)
    merged = fly.sum(fly.where(totals == 0, 0, values * shrinks), axis=0, keepdims=True)
    total = fly.sum(totals * shrinks, axis=0, keepdims=True)
    result = merged * reciprocal(total, peak, head_sink)
    fly.store(out, (token, head, dims[None]), result.to(out.dtype), check=False)


def launch_merge(sums: torch.Tensor, statistics: torch.Tensor, sink: torch.Tensor, out: torch.Tensor) -> None:
    tokens, heads, _, capacity = statistics.shape
    thread_splits = 4 if capacity <= 16 else 8  # that one thread adds up
    lanes = fly.cdiv(capacity, thread_splits)
    merge[tokens, heads, lanes](sums, statistics, sink, out, capacity, lanes)
