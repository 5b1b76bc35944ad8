"""Shares the rows of a batch evenly between blocks, however its lengths differ, and merges what the blocks leave.

The sequences' *chunks* are numbered one after the other, and each block takes an equal run of them, its *share*. A
sequence that lies within one share needs nothing more. Any other leaves a *part* in each share that it meets: its
result over those rows alone, and the logarithm of their weight. Only a share's first and last sequences can be cut, so
there are at most twice as many parts as shares.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.sizes import next_power_of_two
from flydsl.kernels.softmax import LOWEST

_SEQUENCES = 32  # that `plan` takes at a time. Each meets every share, so more would spill
_FEW = 1, 4, 16  # sequences: up to here, going through their lengths takes a block less time than a launch would
_MERGED = 8192  # elements of the parts, that a block of `merge` holds
_LEAST_OUTPUTS = 32  # of such a block


class Division(NamedTuple):
    """What the kernels are compiled for."""

    rows: int  # in a chunk
    shares: int
    least: int  # chunks in a share. With fewer, merging would cost more than it gains
    few: int  # a bound on the batch, if each block works out its own share. With 0, `plan` does so for all

    def size_for(self, chunks: fly.Tile) -> fly.Tile:
        """Of a share, if there are so many chunks in all."""
        return fly.maximum(fly.cdiv(chunks, self.shares), self.least)


class Lengths(NamedTuple):
    """The lengths of a batch's sequences, in a kernel."""

    given: fly.Tensor
    capacity: Any  # the rows that the table has pages for
    chunk_rows: int
    early: bool = False  # whether they are loaded before the previous kernel ends

    def rows(self, sequence: fly.Tile | int) -> fly.Tile:
        given = fly.load(self.given, sequence, early=self.early)
        return fly.minimum(fly.maximum(given, 0), self.capacity.to(given.dtype)).to(fly.i32)

    def chunks(self, sequence: fly.Tile | int) -> fly.Tile:
        return ((self.rows(sequence).to(fly.u32) + (self.chunk_rows - 1)) // self.chunk_rows).to(fly.i32)


class Span(NamedTuple):
    """Where a share lies in its batch."""

    size: fly.Tile  # of every share
    sequence: fly.Tile  # the first that it meets
    end: fly.Tile  # the one after its last
    first: fly.Tile  # the number of that first sequence's first chunk


def span_of(share: fly.Tile, lengths: Lengths, spans: fly.Tensor | None, division: Division) -> Span:
    """From the plan's `spans`, or else from the lengths: with scalars alone, so that a producer wave can follow."""
    if spans is not None:
        return Span(*(spans[share, field] for field in range(len(Span._fields))))
    chunks = [lengths.chunks(sequence) for sequence in range(division.few)]
    ends = list(itertools.accumulate(chunks))
    size = division.size_for(ends[-1])
    start = share * size
    ended = begun = first = fly.zeros((), fly.i32)
    for own, end in zip(chunks, ends):
        ended += (end <= start).to(fly.i32)
        begun += (end - own < start + size).to(fly.i32)
        first = fly.where(end <= start, end, first)
    return Span(size, ended, fly.minimum(begun, lengths.given.shape[0]).to(fly.i32), first)


def slot_of(share: fly.Tile, first_share: fly.Tile) -> fly.Tile:
    """Where a part is kept, of a sequence that begins in `first_share`.

    One that is cut, and runs from share a to share b, takes slots 2a to a + b. The next then starts at 2b or later.
    """
    return first_share + share


@fly.kernel(threads=256, dependent_launch=True)
def plan(
    lengths: fly.Tensor, capacity: int, firsts: fly.Tensor, spans: fly.Tensor, division: fly.Constexpr[Division]
) -> None:
    """Writes the tensors that `new_plan` returns."""
    fly.release_dependents()
    batch = Lengths(lengths, capacity, division.rows)
    total = fly.zeros((), fly.i32)
    for start in range(0, lengths.shape[0], _SEQUENCES):
        total += fly.sum(batch.chunks(start + fly.arange(_SEQUENCES)))
    size = division.size_for(total)
    every_share = fly.arange(division.shares)
    share_start = every_share[:, None] * size

    before = fly.zeros((), fly.i32)
    ended = begun = first = fly.zeros(division.shares, fly.i32)
    for start in range(0, lengths.shape[0], _SEQUENCES):
        sequences = start + fly.arange(_SEQUENCES)
        chunks = batch.chunks(sequences)
        ends = before + fly.cumsum(chunks)
        firsts[sequences + 1] = ends
        exists = sequences < lengths.shape[0]
        ended += fly.sum(exists & (ends <= share_start), axis=1)
        begun += fly.sum(exists & (ends - chunks < share_start + size), axis=1)
        first += fly.sum(fly.where(ends <= share_start, chunks, 0), axis=1)
        before += fly.sum(chunks)
    firsts[0] = 0
    for field, value in enumerate(Span(size, ended, begun, first)):
        spans[every_share, field] = value


def _chunks_before(
    sequences: Sequence[fly.Tile], lengths: Lengths, firsts: fly.Tensor | None, few: int
) -> list[fly.Tile]:
    """How many chunks come before each of these sequences.

    The kernel that attends writes neither the lengths nor the plan, so both are read early.
    """
    if firsts is not None:
        return [fly.load(firsts, sequence, early=True) for sequence in sequences]
    chunks = lengths.chunks(fly.arange(few))
    return [fly.sum(fly.where(fly.arange(few) < sequence, chunks, 0)) for sequence in sequences]


class _Merging(NamedTuple):
    """What `merge` is compiled for. A block's tile is [parts, heads, dims]."""

    parts: int
    heads: int
    dims: int
    releases_early: bool  # the next kernel reads nothing early but weights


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
    """Writes the results of the sequences that are cut, and the zeros of those with no rows.

    The workspace has a slot for every part, so the loads from it go unchecked.
    """
    fly.release_dependents(before_wait=tile.releases_early)
    sequence = fly.block_id(0)
    heads = fly.block_id(1) * tile.heads + fly.arange(tile.heads)[:, None]
    dims = fly.block_id(2) * tile.dims + fly.arange(tile.dims)
    batch = Lengths(lengths, capacity, division.rows, early=True)
    first, end, total_chunks = _chunks_before((sequence, sequence + 1, lengths.shape[0]), batch, firsts, division.few)
    size = division.size_for(total_chunks)
    first_share = first // size
    count = fly.where(end > first, fly.cdiv(end, size) - first_share, 0)
    if count == 1:
        return

    peak = fly.full((tile.heads, 1), LOWEST)
    total = fly.zeros((tile.heads, 1))
    sums = fly.zeros((tile.heads, tile.dims))
    step = fly.arange(tile.parts)[:, None, None]
    for turn in fly.static_range(1) if tile.parts >= division.shares else fly.range(fly.cdiv(count, tile.parts)):
        start = turn * tile.parts
        slot = slot_of(first_share + start, first_share) + step
        exists = (step < (count - start).to(fly.i32)) & (heads < out.shape[1])
        values = fly.load(parts, (slot, heads, dims), mask=exists, check=False)
        logarithms = fly.load(weights, (slot, heads), mask=exists, other=-math.inf, check=False)
        new_peak = fly.maximum(peak, fly.max(logarithms, axis=0))
        factors = fly.exp2(logarithms - new_peak)
        fade = fly.exp2(peak - new_peak)
        peak = new_peak
        total = fly.fma(total, fade, fly.sum(factors, axis=0))
        sums = fly.fma(sums, fade, fly.sum(factors * values, axis=0))
    out[sequence, heads, dims] = (sums * fly.where(total == 0, 0, 1 / total)).to(out.dtype)


def bound_if_few(batch: int) -> int:
    """For `Division.few`."""
    return next((bound for bound in _FEW if batch <= bound), 0)


def new_plan(lengths: torch.Tensor, capacity: int, division: Division) -> tuple[torch.Tensor | None, ...]:
    """Each sequence's first chunk, and then the number of chunks; and each share's `Span`."""
    if division.few:
        return None, None
    firsts = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)
    spans = lengths.new_empty(division.shares, len(Span._fields), dtype=torch.int32)
    plan[1](lengths, capacity, firsts, spans, division)
    return firsts, spans


def merging(out: torch.Tensor, division: Division, releases_early: bool) -> tuple[tuple[int, int, int], _Merging]:
    """The grid and the tile: one that takes an even batch's parts at once, in enough blocks to fill the GPU."""
    batch, heads, dim = out.shape
    parts = division.shares if batch == 1 else next_power_of_two(fly.cdiv(division.shares, batch) + 1)
    spread = next_power_of_two(fly.cdiv(out.numel(), 4 * fly.properties(out.device).multiprocessors))
    outputs = max(min(spread, _MERGED // next_power_of_two(parts)), _LEAST_OUTPUTS)
    tile = _Merging(parts, max(outputs // dim, 1), min(outputs, dim), releases_early)
    return (batch, fly.cdiv(heads, tile.heads), fly.cdiv(dim, tile.dims)), tile
