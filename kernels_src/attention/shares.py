"""Shares the rows of a batch evenly between blocks, however its lengths differ, and merges what the blocks leave.

The sequences' *chunks* are numbered one after the other, and each block takes an equal run of them, its *share*. A
sequence that lies within one share needs nothing more. Any other leaves a *part* in each share that it meets: its
result over those rows alone, and the logarithm of their weight. Only a share's first and last sequences can be cut, so
a block has room for two parts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.softmax import LOWEST

_SEQUENCES = 32  # that `plan` takes at a time. Each meets every share, so more would spill
_MERGED = 8192  # elements of the parts, that a block of `merge` holds
_LEAST_OUTPUTS = 32  # of such a block


class Division(NamedTuple):
    """What the kernels are compiled for."""

    rows: int  # in a chunk
    shares: int
    least: int  # chunks in a share. With fewer, merging would cost more than it gains


class Shares(NamedTuple):
    """The division of one batch, in a kernel. A single sequence needs no `plan`, and has neither of its tensors."""

    division: Division
    lengths: fly.Tensor
    capacity: int  # the rows that the table has pages for
    firsts: fly.Tensor | None  # each sequence's first chunk, and then the number of chunks
    spans: fly.Tensor | None  # each share's first sequence, and the one after its last

    def length(self, sequence: fly.Tile | int) -> fly.Tile:
        return fly.clamp(self.lengths[sequence].to(fly.i64), 0, self.capacity).to(fly.i32)

    def chunks(self, sequence: fly.Tile | int) -> fly.Tile:
        return fly.cdiv(self.length(sequence), self.division.rows)

    def first(self, sequence: fly.Tile | int) -> fly.Tile:
        return self.chunks(0) * fly.minimum(sequence, 1).to(fly.i32) if self.firsts is None else self.firsts[sequence]

    def size_for(self, chunks: fly.Tile) -> fly.Tile:
        return fly.maximum(fly.cdiv(chunks, self.division.shares), self.division.least)

    def size(self) -> fly.Tile:
        """Of a share."""
        return self.size_for(self.first(self.lengths.shape[0]))

    def span(self, share: fly.Tile) -> tuple[fly.Tile | int, fly.Tile | int]:
        return (0, 1) if self.spans is None else (self.spans[0, share], self.spans[1, share])


def side_of(first: fly.Tile, share_start: fly.Tile) -> fly.Tile:
    """Which of a share's two parts is that of a sequence with this first chunk."""
    return (first > share_start).to(fly.i32)


@fly.kernel(threads=256, dependent_launch=True)
def plan(
    lengths: fly.Tensor, capacity: int, firsts: fly.Tensor, spans: fly.Tensor, division: fly.Constexpr[Division]
) -> None:
    fly.release_dependents()
    shares = Shares(division, lengths, capacity, None, None)
    batch = lengths.shape[0]
    total = fly.zeros((), fly.i32)
    for start in range(0, batch, _SEQUENCES):
        total += fly.sum(shares.chunks(start + fly.arange(_SEQUENCES)))
    size = shares.size_for(total)
    every_share = fly.arange(division.shares)
    share_start = every_share[:, None] * size

    before = fly.zeros((), fly.i32)
    ended = fly.zeros(division.shares, fly.i32)
    begun = fly.zeros(division.shares, fly.i32)
    for start in range(0, batch, _SEQUENCES):
        sequences = start + fly.arange(_SEQUENCES)
        chunks = shares.chunks(sequences)
        ends = before + fly.cumsum(chunks)
        firsts[sequences + 1] = ends
        exists = sequences < batch
        ended += fly.sum(exists & (ends <= share_start), axis=1)
        begun += fly.sum(exists & (ends - chunks < share_start + size), axis=1)
        before += fly.sum(chunks)
    firsts[0] = 0
    spans[0, every_share] = ended
    spans[1, every_share] = begun


class _Merging(NamedTuple):
    """A block's tile."""

    parts: int
    heads: int
    dims: int


@fly.kernel(dependent_launch=True)
def merge(
    lengths: fly.Tensor,
    capacity: int,
    firsts: fly.Tensor | None,
    parts: fly.Tensor,
    weights: fly.Tensor,
    out: fly.Tensor,
    division: fly.Constexpr[Division],
    tile: fly.Constexpr[_Merging],
) -> None:
    """Writes the results of the sequences that are cut, and the zeros of those with no rows."""
    fly.release_dependents()
    sequence = fly.block_id(0)
    heads = fly.block_id(1) * tile.heads + fly.arange(tile.heads)[:, None]
    dims = fly.block_id(2) * tile.dims + fly.arange(tile.dims)
    shares = Shares(division, lengths, capacity, firsts, None)
    size = shares.size()
    first = shares.first(sequence)
    end = shares.first(sequence + 1)
    first_share = first // size
    end_share = fly.where(end > first, fly.cdiv(end, size), first_share)
    if end_share == first_share + 1:
        return

    peak = fly.full((tile.heads, 1), LOWEST)
    total = fly.zeros((tile.heads, 1))
    sums = fly.zeros((tile.heads, tile.dims))
    for start in range(first_share, end_share, tile.parts):
        share = start + fly.arange(tile.parts)[:, None, None]
        place = share, side_of(first, share * size), heads
        values = fly.load(parts, (*place, dims), mask=share < end_share)
        logarithms = fly.load(weights, place, mask=share < end_share, other=-math.inf)
        new_peak = fly.maximum(peak, fly.max(logarithms, axis=0))
        factors = fly.exp2(logarithms - new_peak)
        fade = fly.exp2(peak - new_peak)
        peak = new_peak
        total = fly.fma(total, fade, fly.sum(factors, axis=0))
        sums = fly.fma(sums, fade, fly.sum(factors * values, axis=0))
    out[sequence, heads, dims] = (sums * fly.where(total == 0, 0, 1 / total)).to(out.dtype)


def new_plan(lengths: torch.Tensor, capacity: int, division: Division) -> tuple[torch.Tensor | None, ...]:
    """The `firsts` and the `spans` of `Shares`."""
    if lengths.shape[0] == 1:
        return None, None
    firsts = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)
    spans = lengths.new_empty(2, division.shares, dtype=torch.int32)
    plan[1](lengths, capacity, firsts, spans, division)
    return firsts, spans


def merging(out: torch.Tensor, division: Division) -> tuple[tuple[int, int, int], _Merging]:
    """The grid and the tile: one that takes an even batch's parts at once, in enough blocks to fill the GPU."""
    batch, heads, dim = out.shape
    parts = division.shares if batch == 1 else _power_of_two(fly.cdiv(division.shares, batch) + 1)
    spread = _power_of_two(fly.cdiv(out.numel(), 4 * fly.properties(out.device).multiprocessors))
    outputs = max(min(spread, _MERGED // _power_of_two(parts)), _LEAST_OUTPUTS)
    tile = _Merging(parts, max(outputs // dim, 1), min(outputs, dim))
    return (batch, fly.cdiv(heads, tile.heads), fly.cdiv(dim, tile.dims)), tile


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
