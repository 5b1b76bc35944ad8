"""What both grouped kernels do: a block takes a tile of sorted rows and output columns, and runs through the depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.experts.projections import local_expert
from flydsl.kernels.experts.tilings import Tiling
from flydsl.kernels.formats import catalogue, fp8, paired
from flydsl.kernels.formats.matrices import (
    Cache,
    Matrices,
    Operand,
    Projection,
    Window,
    load_correction,
    load_window,
    product,
)
from flydsl.kernels.routing.routes import TOKEN_LIMIT, SortedRoutes, choice_of, token_of


class Cut(NamedTuple):
    """How a projection is cut into tiles."""

    tiling: Tiling
    rows: int  # in a tile
    short_rows: int  # in a tile that has no more routes than this
    block_size: int  # of the sort, which `rows` divides
    topk: int
    cache: Cache  # for the weights
    is_reordered: bool  # the inputs' rows are as `paired.as_if_paired` gives them
    is_batched: bool  # each expert has a batch of tokens of its own
    is_looped: bool  # there may be fewer blocks than tiles
    early: bool = False  # the routing and the weights are read while the previous kernel still runs
    releases_early: bool = False  # the next kernel may start before the previous one has ended

    @property
    def tall_depth(self) -> int:
        """Of a tile that is not short. With larger stages, a multiprocessor would hold fewer of the usual ones."""
        return max(self.tiling.depth // 2, min(self.tiling.depth, fp8.BLOCK))

    def column_tiles(self, matrices: Matrices) -> int:
        return fly.cdiv(matrices.outputs, self.tiling.columns)


class Work(NamedTuple):
    """One tile."""

    expert: fly.Tile
    rows: fly.Tile  # [rows, 1], as are the next three
    tokens: fly.Tile  # past the last token in the padding
    choices: fly.Tile
    weights: fly.Tile
    first_column: fly.Tile
    depth: int  # of each turn


class Inputs(NamedTuple):
    """Some rows of a tensor, and of its scales if it is FP8."""

    values: fly.Tensor
    scales: fly.Tensor | None
    rows: tuple[fly.Tile, ...]  # an index for each axis but the last


@fly.func
def for_own_tiles(routes: SortedRoutes[fly.Tensor], matrices: Matrices, cut: Cut, run: Callable[[Work], None]) -> None:
    if not cut.is_looped:
        _run_tile(routes, matrices, cut, fly.block_id(0), run)
        return
    tiles = routes.counts[0] // cut.rows * cut.column_tiles(matrices)
    fly.release_dependents()
    for tile in fly.range(fly.block_id(0), tiles, fly.num_blocks(0)):
        _run_tile(routes, matrices, cut, tile, run)


@fly.func
def _run_tile(
    routes: SortedRoutes[fly.Tensor], matrices: Matrices, cut: Cut, tile: fly.Tile, run: Callable[[Work], None]
) -> None:
    first_row = tile // cut.column_tiles(matrices) * cut.rows
    first_column = tile % cut.column_tiles(matrices) * cut.tiling.columns
    chosen = fly.load(routes.experts, first_row // cut.block_size, early=cut.early)
    expert, exists = local_expert(chosen, None, matrices.experts)

    def work_of(height: int, depth: int) -> Work:
        rows = first_row + fly.arange(height)[:, None]
        entries = fly.load(routes.entries, rows, early=cut.early)
        weights = fly.load(routes.weights, rows, early=cut.early)
        choices = choice_of(entries.view(fly.u32))
        tokens = fly.where(choices < cut.topk, token_of(entries), TOKEN_LIMIT)
        return Work(expert, rows, tokens, choices, weights, first_column, depth)

    # All that a block needs to know is asked for at once, before it branches.
    short = work_of(cut.short_rows, cut.tiling.depth)
    tall = work_of(cut.rows, cut.tall_depth)
    is_short: fly.Tile | bool = True
    if cut.short_rows < cut.rows:  # padding comes only at the end of an expert's routes
        is_short = choice_of(fly.load(routes.entries, first_row + cut.short_rows, early=cut.early)) >= cut.topk
    is_real = exists & (first_row < fly.load(routes.counts, 0, early=cut.early))
    if not cut.is_looped:
        fly.release_dependents(before_wait=cut.releases_early)
    if is_real:
        if is_short:
            run(short)
        else:
            run(tall)


@fly.func
def multiply(inputs: Inputs, projection: Projection[fly.Tensor], work: Work, cut: Cut) -> list[fly.Tile]:
    """The inputs times each part of the expert's matrix, plus its bias."""
    matrices = projection.matrices
    depth = work.depth
    rows = work.rows.shape[0]
    height = cut.tiling.columns * matrices.rows_per_output
    first_row = work.first_column * matrices.rows_per_output
    # Matrix units take their first operand from registers, which is where these weights are decoded.
    is_transposed = matrices.layout == catalogue.PAIRED or cut.is_reordered

    def add_product(total: fly.Tile, part: int, start: fly.Tile, tokens: Operand) -> fly.Tile:
        window = Window(work.expert, part, first_row, start, height, depth, early=cut.early, cache=cut.cache)
        weights = load_window(projection, window, inputs.values.dtype)
        if cut.is_reordered:
            weights = weights._replace(values=paired.as_if_paired(weights.values))
        first, second = (weights, tokens) if is_transposed else (tokens, weights)
        return product(first, second.transposed(), total)

    zeros = fly.zeros((height, rows) if is_transposed else (rows, height))
    totals = [zeros for _ in range(matrices.parts)]
    for start in fly.range(0, matrices.depth, depth, stages=cut.tiling.stages):
        values = inputs.values[(*inputs.rows, start + fly.arange(depth))]
        scales = None
        if inputs.scales is not None:
            scales = inputs.scales[(*inputs.rows, start // fp8.BLOCK + fly.arange(depth // fp8.BLOCK))]
        totals = [add_product(total, part, start, Operand(values, scales)) for part, total in enumerate(totals)]

    results = []
    for part, total in enumerate(totals):
        correction = load_correction(projection, work.expert, part, first_row + fly.arange(height))
        results.append(correction.apply(total.T if is_transposed else total))
    return results
