"""How the grouped kernels cut a projection into tiles, once its variants are chosen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts import tilings
from flydsl.kernels.experts.projections import Experts
from flydsl.kernels.experts.tilings import WARP, Tiling, bits_of, takes_tall_tiles
from flydsl.kernels.experts.tokens import RowForm
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.matrices import Cache, Matrices
from flydsl.kernels.routing.routes import Sorting, most_blocks

_LEAST_REORDERED_ROWS = 24
_SUMS_OF_A_CROWD = 64  # in one thread's registers
_COMPUTE_BOUND_ROWS = {4: 64, 8: 64, 16: 128}  # the least of a tile that is, by the bits of a weight
_TRIMMED_ROWS = 16  # between one height and the next
_LEAST_GATHERED_INNER = 2048  # from which gate_up gains more from a sorted copy of the tokens than that costs
_SLAB_TILES = 16  # across a slab of gate_up, at most
# A slab of down is at least so many times as wide as a tile, and as the activations, which each slab reads again.
_SLAB_SHARE = 4


class SortedWork(NamedTuple):
    sorting: Sorting
    topk: int
    most_routes: int
    likely_routes: int  # fewer, if only some are this rank's
    short_rows: int | None = None  # if the blocks are larger than most experts need
    counts: torch.Tensor | None = None  # of each expert's tokens, if they come in batches

    @property
    def blocks(self) -> int:
        """At most. Each has a route or more."""
        routes, block_size = self.sorting
        return min(fly.cdiv(routes.entries.shape[0], block_size), self.most_routes)

    @property
    def is_sparse(self) -> bool:
        """Whether most of those are likely to be empty."""
        return self.counts is not None or 2 * self.likely_routes <= self.most_routes


class Height(NamedTuple):
    """One kind of tile. A block takes the shortest kind that holds its routes."""

    rows: int
    depth: int  # of each turn


class Cut(NamedTuple):
    """What a grouped kernel is compiled for, besides its matrices."""

    tiling: Tiling
    heights: tuple[Height, ...]  # from the shortest
    block_size: int  # of the sort, which the tallest divides
    topk: int
    cache: Cache  # for the weights
    form: RowForm  # of the inputs and the activations
    is_batched: bool  # each expert has a batch of tokens of its own
    is_looped: bool  # there may be fewer blocks than tiles
    is_gathered: bool = False  # gate_up's inputs are in sorted order
    slabs: int = 1  # of columns. All the experts' tiles of one slab come before any of the next
    early: bool = False  # the routing and the weights are read while the previous kernel still runs
    releases_early: bool = False  # the next kernel may start before the previous one has ended

    @property
    def rows(self) -> int:
        return self.heights[-1].rows

    def column_tiles(self, matrices: Matrices) -> int:
        """In one slab."""
        return fly.cdiv(matrices.outputs, self.tiling.columns * self.slabs)

    def grid(self, work: SortedWork, matrices: Matrices) -> tuple[int, int]:
        """Even a block with no tile takes a multiprocessor's time, so a kernel that loops is given few of those."""
        blocks = work.blocks
        if work.is_sparse:
            blocks = min(blocks, most_blocks(work.likely_routes, matrices.experts, self.block_size))
        elif self.is_looped:
            blocks = min(blocks, max(fly.cdiv(work.likely_routes, self.block_size), matrices.experts))
        return blocks * (self.block_size // self.rows) * self.column_tiles(matrices), self.slabs


def crowded_rows(rows: int, tokens: int, weights: str, target: str, chosen: Sequence[Tiling]) -> int:
    """The height of a second kind of tile, for an expert that has far more routes than is usual; or else `rows`.

    Skewed routes would otherwise have its weights fetched, and decoded, once for every few tokens.
    """
    if not takes_tall_tiles(target) or tokens < 16 * rows:
        return rows
    tallest = 16 if bits_of(weights) == 4 else 64
    gate_up, down = chosen
    columns_per_wave = max(2 * gate_up.columns // gate_up.waves, down.columns // down.waves)
    return max(min(tallest, _SUMS_OF_A_CROWD * WARP // columns_per_wave), rows)


def _row_form(shortest: int, tallest: int, experts: Experts, chosen: Sequence[Tiling], out: torch.Tensor) -> RowForm:
    """For tiles with so many rows."""
    gpu = fly.properties(out.device)
    gate_up, down = chosen
    parts = 2 if experts.is_gated else 1
    terms = tilings.terms(tallest, experts.format, out.dtype is torch.float16, gpu.target)
    has_room = gate_up.holds(parts * terms * tallest, gpu.wave) and down.holds(terms * tallest, gpu.wave)
    if not has_room:
        terms = 1
    is_bf16 = out.dtype is torch.bfloat16 or terms > 1
    can_reorder = experts.format == "mxfp4" and takes_tall_tiles(gpu.target) and is_bf16
    return RowForm(terms, is_reordered=can_reorder and terms * shortest >= _LEAST_REORDERED_ROWS)


def _trimmed(rows: int) -> list[int]:
    """The heights for an expert's last tile: each near the top, where even routes end, and one for skewed routes."""
    least = max(2 * rows // 3, rows - 3 * _TRIMMED_ROWS)
    half = fly.cdiv(rows // 2, _TRIMMED_ROWS) * _TRIMMED_ROWS
    return [each for each in range(half, rows, _TRIMMED_ROWS) if each == half or each >= least] + [rows]


def cuts_of(work: SortedWork, experts: Experts, chosen: Sequence[Tiling], out: torch.Tensor) -> tuple[Cut, Cut]:
    """For gate_up and down, whose tilings are `chosen`."""
    gpu = fly.properties(out.device)
    bits = bits_of(experts.format)
    block_size = work.sorting.block_size
    rows = tilings.tile_rows(block_size, experts.format, gpu.target)
    short_rows = min(work.short_rows or rows, rows)
    is_read_once = work.likely_routes <= short_rows * experts.number  # an expert has one tile at most, on average
    has_many_tiles = work.likely_routes > tilings.MANY_TILES * rows * experts.number
    is_tall = takes_tall_tiles(gpu.target) and short_rows >= _COMPUTE_BOUND_ROWS[bits] and rows % _TRIMMED_ROWS == 0
    may_trim = is_tall and not has_many_tiles and bits != 8  # FP8's tiles have no registers to spare for more kinds
    form = _row_form(short_rows, rows, experts, chosen, out)

    def cut_for(tiling: Tiling, outputs: int) -> Cut:
        heights = [Height(short_rows, tiling.depth)]
        if short_rows < rows:  # with larger stages, a multiprocessor would hold fewer of the usual tiles
            heights.append(Height(rows, max(tiling.depth // 2, min(tiling.depth, fp8.BLOCK))))
        # Tiles that all run at once take as long as the tallest.
        elif may_trim and work.likely_routes * fly.cdiv(outputs, tiling.columns) > rows * gpu.multiprocessors:
            heights = [Height(each, tiling.depth) for each in _trimmed(rows)]
        return Cut(
            tiling,
            tuple(heights),
            block_size,
            work.topk,
            cache="stream" if is_read_once else "default",
            form=form,
            is_batched=work.counts is not None,
            is_looped=work.is_sparse or (is_tall and bits == 4),
        )

    gate_up = cut_for(chosen[0], experts.inner)
    down = cut_for(chosen[1], experts.width)
    if not is_tall:
        return gate_up, down

    # Reordering takes a launch in any case. If that also gathers, the copy engine can fetch the tokens' tiles.
    if form == RowForm(is_reordered=True) and not work.is_sparse and experts.inner >= _LEAST_GATHERED_INNER:
        gate_up = gate_up._replace(is_gathered=True)
    if has_many_tiles:  # so that the blocks which run together share both their operands
        gate_up = gate_up._replace(slabs=fly.cdiv(experts.inner, _SLAB_TILES * gate_up.tiling.columns))
    if out.ndim == 2:  # so that the part of the result that is being added to stays in the cache
        narrowest = _SLAB_SHARE * max(experts.inner, down.tiling.columns)
        down = down._replace(slabs=max(experts.width // narrowest, 1))
    return gate_up, down
