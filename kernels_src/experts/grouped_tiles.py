"""What both grouped kernels do: a block takes a tile of sorted rows and output columns, and runs through the depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.experts.cuts import Cut, Height
from flydsl.kernels.experts.projections import local_expert
from flydsl.kernels.formats import catalogue, fp8, paired
from flydsl.kernels.formats.matrices import (
    Matrices,
    Operand,
    Projection,
    Window,
    load_correction,
    load_window,
    product,
)
from flydsl.kernels.routing.routes import SortedRoutes, choice_of, token_unless_padding


class Work(NamedTuple):
    """One tile."""

    expert: fly.Tile
    height: Height
    first_row: fly.Tile
    tokens: fly.Tile  # [rows, 1], as are the next two. In the padding they are past the last token
    choices: fly.Tile
    weights: fly.Tile
    first_column: fly.Tile

    def rows(self, terms: int = 1) -> fly.Tile:
        """Of a tensor in sorted order, which has so many for each route."""
        return terms * self.first_row + fly.arange(terms * self.height.rows)[:, None]


class Inputs(NamedTuple):
    """Some rows of a tensor, and of its scales if it is FP8."""

    values: fly.Tensor
    scales: fly.Tensor | None
    rows: tuple[fly.Tile, ...]  # an index for each axis but the last
    exists: fly.Tile | None = None  # if the rows are scattered, which of them are in the tensor

    def load(self, start: fly.Tile, depth: int, width: int) -> Operand:
        """Scattered rows are checked against a `width` that is known, which halves the work on their addresses."""

        def stretch(tensor: fly.Tensor, unit: int) -> fly.Tile:
            columns = start // unit + fly.arange(depth // unit)
            if self.exists is None:
                return tensor[(*self.rows, columns)]
            is_inside = self.exists & (columns < fly.cdiv(width, unit))
            return fly.load(tensor, (*self.rows, columns), mask=is_inside, check=False)

        return Operand(stretch(self.values, 1), None if self.scales is None else stretch(self.scales, fp8.BLOCK))


@fly.func
def for_own_tiles(routes: SortedRoutes[fly.Tensor], matrices: Matrices, cut: Cut, run: Callable[[Work], None]) -> None:
    if not cut.is_looped:
        _run_tile(routes, matrices, cut, fly.block_id(0), run)
        return
    tiles = fly.load(routes.counts, 0, early=cut.early) // cut.rows * cut.column_tiles(matrices)
    fly.release_dependents(before_wait=cut.releases_early)
    for tile in fly.range(fly.block_id(0), tiles, fly.num_blocks(0)):
        _run_tile(routes, matrices, cut, tile, run)


@fly.func
def _run_tile(
    routes: SortedRoutes[fly.Tensor], matrices: Matrices, cut: Cut, tile: fly.Tile, run: Callable[[Work], None]
) -> None:
    across = cut.column_tiles(matrices)
    first_row = tile // across * cut.rows
    slab = fly.block_id(1) if cut.slabs > 1 else 0
    first_column = (slab * across + tile % across) * cut.tiling.columns
    chosen = fly.load(routes.experts, first_row // cut.block_size, early=cut.early)
    expert, is_real = local_expert(chosen, None, matrices.experts)

    def work_of(height: Height) -> Work:
        rows = first_row + fly.arange(height.rows)[:, None]
        entries = fly.load(routes.entries, rows, early=cut.early)
        weights = fly.load(routes.weights, rows, early=cut.early)
        choices = choice_of(entries.view(fly.u32))
        tokens = token_unless_padding(entries, cut.topk)
        return Work(expert, height, first_row, tokens, choices, weights, first_column)

    def holds_all(height: Height) -> fly.Tile:
        """Padding comes only at the end of an expert's routes."""
        return choice_of(fly.load(routes.entries, first_row + height.rows, early=cut.early)) >= cut.topk

    # All that a block needs to know is asked for at once, before it branches.
    works = [work_of(height) for height in cut.heights]
    suffices = [holds_all(height) for height in cut.heights[:-1]]
    if cut.slabs > 1:
        is_real &= first_column < matrices.outputs
    if not cut.is_looped:
        is_real &= first_row < fly.load(routes.counts, 0, early=cut.early)
        fly.release_dependents(before_wait=cut.releases_early)
    if is_real:
        _run_shortest(works, suffices, run)


@fly.func
def _run_shortest(works: list[Work], suffices: list[fly.Tile], run: Callable[[Work], None]) -> None:
    """The last always suffices."""
    if not suffices or suffices[0]:
        run(works[0])
    else:
        _run_shortest(works[1:], suffices[1:], run)


@fly.func
def multiply(inputs: Inputs, projection: Projection[fly.Tensor], work: Work, cut: Cut) -> list[fly.Tile]:
    """The inputs times each part of the expert's matrix, plus its bias."""
    matrices = projection.matrices
    depth = work.height.depth
    rows = cut.form.terms * work.height.rows
    height = cut.tiling.columns * matrices.rows_per_output
    first_row = work.first_column * matrices.rows_per_output
    # Matrix units take their first operand from registers, which is where these weights are decoded.
    is_transposed = matrices.layout == catalogue.PAIRED or cut.form.is_reordered

    def add_product(total: fly.Tile, part: int, start: fly.Tile, tokens: Operand) -> fly.Tile:
        window = Window(work.expert, part, first_row, start, height, depth, early=cut.early, cache=cut.cache)
        weights = load_window(projection, window, inputs.values.dtype)
        if cut.form.is_reordered:
            weights = weights._replace(values=paired.as_if_paired(weights.values))
        first, second = (weights, tokens) if is_transposed else (tokens, weights)
        return product(first, second.transposed(), total)

    zeros = fly.zeros((height, rows) if is_transposed else (rows, height))
    totals = [zeros for _ in range(matrices.parts)]
    for start in fly.range(0, matrices.depth, depth, stages=cut.tiling.stages):
        tokens = inputs.load(start, depth, matrices.depth)
        totals = [add_product(total, part, start, tokens) for part, total in enumerate(totals)]

    results = []
    for part, total in enumerate(totals):
        correction = load_correction(projection, work.expert, part, first_row + fly.arange(height))
        results.append(correction.apply(cut.form.joined(total.T if is_transposed else total)))
    return results
