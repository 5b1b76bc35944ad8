"""What both grouped kernels do: a block takes a tile of sorted rows and output columns, and runs through the depth."""

from __future__ import annotations

from typing import Literal, NamedTuple

import flydsl as fly
from flydsl.kernels.experts.projections import Projection, local_expert
from flydsl.kernels.experts.tilings import Tiling
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.preshuffled import Matrices, Window
from flydsl.kernels.routing.routes import TOKEN_LIMIT, choice_of, token_of


class Cut(NamedTuple):
    """How a projection is cut into tiles."""

    tiling: Tiling
    rows: int  # in a tile
    block_size: int  # of the sort, which `rows` divides
    topk: int
    cache: Literal["default", "stream"]  # for the weights


class Work(NamedTuple):
    """One block's tile."""

    is_real: fly.Tile  # a tile past the end of the sorted rows is not
    expert: fly.Tile
    rows: fly.Tile  # [rows, 1], as are the next two
    tokens: fly.Tile  # past the last token in the padding
    choices: fly.Tile
    first_column: fly.Tile
    early: bool  # the routing and the weights are read while the previous kernel still runs


class Inputs(NamedTuple):
    """Some rows of a matrix, and of its scales if it is FP8."""

    values: fly.Tensor
    scales: fly.Tensor | None
    rows: fly.Tile


def find_work(
    entries: fly.Tensor, block_experts: fly.Tensor, counts: fly.Tensor, matrices: Matrices, cut: Cut, *, early: bool
) -> Work:
    column_tiles = fly.cdiv(matrices.rows, cut.tiling.columns)
    first_row = fly.block_id(0) // column_tiles * cut.rows
    first_column = fly.block_id(0) % column_tiles * cut.tiling.columns
    rows = first_row + fly.arange(cut.rows)[:, None]
    chosen = fly.load(block_experts, first_row // cut.block_size, early=early)
    entry = fly.load(entries, rows, early=early)
    end = fly.load(counts, 0, early=early)
    expert, exists = local_expert(chosen, None, matrices.experts)
    choices = choice_of(entry.view(fly.u32))
    tokens = fly.where(choices < cut.topk, token_of(entry), TOKEN_LIMIT)
    is_real = exists & (first_row < end)
    return Work(is_real, expert, rows, tokens, choices, first_column, early)


@fly.func
def multiply(inputs: Inputs, projection: Projection[fly.Tensor], work: Work, cut: Cut) -> list[fly.Tile]:
    """The inputs times each part of the expert's matrix, plus its bias."""
    matrices = projection.matrices
    tiling = cut.tiling
    view = matrices.view(projection.weights)
    columns = work.first_column + fly.arange(tiling.columns)

    def add_product(total: fly.Tile, part: int, start: fly.Tile, values: fly.Tile, scales: fly.Tile | None) -> fly.Tile:
        where = work.expert, part, columns[:, None], start + fly.arange(tiling.depth)
        weights = fly.load(view, where, early=work.early, cache=cut.cache)
        window = Window(work.expert, part, work.first_column, start, tiling.columns, tiling.depth)
        weight_scales = _weight_scales(projection, window, work.early)
        return fly.dot(values, weights.T, total, a_scale=scales, b_scale=weight_scales)

    zeros = fly.zeros((cut.rows, tiling.columns))
    totals = [zeros for _ in range(matrices.parts)]
    for start in fly.range(0, matrices.depth, tiling.depth, stages=tiling.stages):
        values = inputs.values[inputs.rows, start + fly.arange(tiling.depth)]
        scales = None
        if inputs.scales is not None:
            scales = inputs.scales[inputs.rows, start // fp8.BLOCK + fly.arange(tiling.depth // fp8.BLOCK)]
        totals = [add_product(total, part, start, values, scales) for part, total in enumerate(totals)]

    bias = projection.bias
    if bias is None:
        return totals
    return [total + bias[work.expert, part * matrices.rows + columns] for part, total in enumerate(totals)]


def _weight_scales(projection: Projection[fly.Tensor], window: Window, early: bool) -> fly.Tile | None:
    """As `fly.dot` takes them for the window's transpose."""
    matrices, _, scales, _ = projection
    if scales is None:
        return None
    if matrices.dtype is fly.f4e2m1:
        return matrices.mx_scales(scales, window, early).T

    # FP8 has a scale for each square of 128 by 128.
    first_row = window.part * matrices.rows + window.first_row
    along_depth = window.depth // fp8.BLOCK
    along_rows = fly.cdiv(window.rows, fp8.BLOCK)
    rows = first_row // fp8.BLOCK + fly.arange(along_rows)
    steps = window.start // fp8.BLOCK + fly.arange(along_depth)[:, None]
    squares = fly.load(scales, (window.expert, rows, steps), early=early)
    if along_rows == 1:
        return squares
    return fly.broadcast_to(squares[..., None], (along_depth, along_rows, fp8.BLOCK)).reshape(along_depth, -1)
