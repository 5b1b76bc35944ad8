"""Experts for many tokens: the routes are sorted by expert, so that a tile of weights serves several of them.

In both stages a block takes one tile of sorted rows and one of output columns, and runs through the depth. The
activations between the stages stay in sorted order. With FP8 weights, they and the input are quantised to FP8 too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import tilings
from flydsl.kernels.experts.projections import FORMATS, Stage, local_expert
from flydsl.kernels.experts.tilings import Tiling
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.preshuffled import Matrices
from flydsl.kernels.routing.sorting import SLOT_SHIFT, SortedRoutes

_SUM_COLUMNS = 512


class _Blocks(NamedTuple):
    """How the sorted rows are shared out."""

    tiling: Tiling
    rows: int  # in a tile
    block_size: int  # of the sort, which `rows` divides
    topk: int
    cache: Literal["default", "stream"]  # for the weights


class _Tile(NamedTuple):
    """One block's work."""

    is_real: fly.Tile  # a tile past the end of the sorted rows has none
    expert: fly.Tile
    rows: fly.Tile  # [rows, 1], as are the next two
    tokens: fly.Tile  # past the last token in the padding
    slots: fly.Tile
    first_column: fly.Tile


def _find_tile(
    entries: fly.Tensor, experts: fly.Tensor, count: fly.Tensor, matrices: Matrices, blocks: _Blocks, early: bool
) -> _Tile:
    across = fly.cdiv(matrices.rows, blocks.tiling.columns)
    first = fly.block_id(0) // across * blocks.rows
    column = fly.block_id(0) % across * blocks.tiling.columns
    rows = first + fly.arange(blocks.rows)[:, None]
    chosen = fly.load(experts, first // blocks.block_size, early=early)
    entry = fly.load(entries, rows, early=early)
    end = fly.load(count, 0, early=early)
    expert, exists = local_expert(chosen, None, matrices.experts)
    slots = entry.view(fly.u32) >> SLOT_SHIFT
    tokens = fly.where(slots < blocks.topk, entry % (1 << SLOT_SHIFT), 1 << SLOT_SHIFT)
    return _Tile(exists & (first < end), expert, rows, tokens, slots, column)


@fly.func
def _multiply(
    x: tuple[fly.Tensor, fly.Tensor | None],
    rows: fly.Tile,
    stage: tuple[fly.Tensor, fly.Tensor | None, fly.Tensor | None],
    matrices: Matrices,
    tile: _Tile,
    blocks: _Blocks,
    early: bool,
) -> list[fly.Tile]:
    """Rows of x, with their scales, times each part of the expert's matrix, plus its bias."""
    values, x_scales = x
    weights, scales, bias = stage
    first = tile.first_column
    tiling = blocks.tiling
    view = matrices.view(weights)
    columns = first + fly.arange(tiling.columns)
    shape = tiling.columns, tiling.depth

    def product(start: fly.Tile, inputs: fly.Tile, factors: fly.Tile | None, part: int, total: fly.Tile) -> fly.Tile:
        where = tile.expert, part, columns[:, None], start + fly.arange(tiling.depth)
        loaded = fly.load(view, where, early=early, cache=blocks.cache)
        scale = None
        if scales is not None and matrices.dtype is fly.f4e2m1:
            scale = matrices.mx_scales(scales, tile.expert, part, (first, start), shape, early).T
        elif scales is not None:
            scale = _block_scales(scales, tile.expert, part * matrices.rows + first, start, tiling, early)
        return fly.dot(inputs, loaded.T, total, a_scale=factors, b_scale=scale)

    totals = [fly.zeros((rows.shape[0], tiling.columns))] * matrices.parts
    for start in fly.range(0, matrices.depth, tiling.depth, stages=tiling.stages):
        inputs = values[rows, start + fly.arange(tiling.depth)]
        factors = None
        if x_scales is not None:
            factors = x_scales[rows, start // fp8.BLOCK + fly.arange(tiling.depth // fp8.BLOCK)]
        totals = [product(start, inputs, factors, part, total) for part, total in enumerate(totals)]
    if bias is None:
        return totals
    return [total + bias[tile.expert, part * matrices.rows + columns] for part, total in enumerate(totals)]


def _block_scales(
    scales: fly.Tensor, expert: fly.Tile, row: fly.Tile, start: fly.Tile, tiling: Tiling, early: bool
) -> fly.Tile:
    """[depth / 128, columns], or one column where a tile has one scale across."""
    steps = tiling.depth // fp8.BLOCK
    across = fly.cdiv(tiling.columns, fp8.BLOCK)
    where = expert, row // fp8.BLOCK + fly.arange(across), start // fp8.BLOCK + fly.arange(steps)[:, None]
    loaded = fly.load(scales, where, early=early)
    return loaded if across == 1 else fly.broadcast_to(loaded[..., None], (steps, across, fp8.BLOCK)).reshape(steps, -1)


@fly.kernel(dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    x_scales: fly.Tensor | None,
    weights: fly.Tensor,
    scales: fly.Tensor | None,
    bias: fly.Tensor | None,
    entries: fly.Tensor,
    experts: fly.Tensor,
    count: fly.Tensor,
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    matrices: fly.Constexpr[Matrices],
    blocks: fly.Constexpr[_Blocks],
    activation: fly.Constexpr[Activation],
    rounded_to: fly.Constexpr[fly.DType],
) -> None:
    early = x_scales is not None  # then the kernel before this one is not the sort, and has waited for it
    tile = _find_tile(entries, experts, count, matrices, blocks, early)
    fly.release_dependents(before_wait=early)  # `down` reads the routing early, which by now is complete
    if tile.is_real:
        gate, up = _multiply((x, x_scales), tile.tokens, (weights, scales, bias), matrices, tile, blocks, early)
        result = activation(gate, up).to(rounded_to)
        columns = tile.first_column + fly.arange(blocks.tiling.columns)
        if hidden_scales is not None:
            result, hidden_scales[tile.rows, tile.first_column // fp8.BLOCK] = fp8.quantize_blocks(result, hidden.dtype)
        hidden[tile.rows, columns] = result


@fly.kernel(dependent_launch=True)
def down(
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    weights: fly.Tensor,
    scales: fly.Tensor | None,
    bias: fly.Tensor | None,
    entries: fly.Tensor,
    route_weights: fly.Tensor,
    experts: fly.Tensor,
    count: fly.Tensor,
    out: fly.Tensor,
    matrices: fly.Constexpr[Matrices],
    blocks: fly.Constexpr[_Blocks],
) -> None:
    """Adds each weighted route to `out` [tokens, width], or stores it in `out` [tokens, slots, width]."""
    fly.release_dependents(before_wait=out.ndim == 3)  # `sum_routes` then follows, and reads nothing early
    tile = _find_tile(entries, experts, count, matrices, blocks, early=True)
    weight = fly.load(route_weights, tile.rows, early=True)
    if tile.is_real:
        stage = weights, scales, bias
        (total,) = _multiply((hidden, hidden_scales), tile.rows, stage, matrices, tile, blocks, early=True)
        result = (total * weight).to(out.dtype)
        columns = tile.first_column + fly.arange(blocks.tiling.columns)
        if out.ndim == 2:
            fly.atomic_add(out, (tile.tokens, columns), result)
        else:
            out[tile.tokens, tile.slots, columns] = result


@fly.kernel(dependent_launch=True)
def sum_routes(
    routes: fly.Tensor,
    ids: fly.Tensor | None,
    expert_map: fly.Tensor | None,
    out: fly.Tensor,
    experts: fly.Constexpr[int],
    topk: fly.Constexpr[int],
    across: fly.Constexpr[int],
) -> None:
    """The routes that `ids` drops were never stored."""
    fly.release_dependents()
    token = fly.block_id(0) // across
    columns = fly.block_id(0) % across * _SUM_COLUMNS + fly.arange(_SUM_COLUMNS)
    total = fly.zeros(_SUM_COLUMNS)
    for slot in fly.static_range(topk):
        counts = True if ids is None else local_expert(ids[token, slot], expert_map, experts)[1]
        total += fly.where(counts, fly.load(routes, (token, slot, columns), cache="stream"), 0).to(fly.f32)
    out[token, columns] = total.to(out.dtype)


def run_grouped_experts(
    x: torch.Tensor,
    stages: tuple[Stage, Stage],
    routes: SortedRoutes,
    block_size: int,
    topk: int,
    activation: Activation,
    tiled: tuple[Tiling, Tiling],
    out: torch.Tensor,
) -> None:
    """`out` is as `down` takes it."""
    first, second = stages
    entries, route_weights, experts, count = routes
    tokens = len(x)
    sorted_rows = min(len(experts), tokens * topk) * block_size
    dtype = x.dtype
    x_scales = None
    hidden_scales = None
    if first.matrices.dtype.bits == 8:
        given = x
        blocks = x.shape[1] // fp8.BLOCK
        x = torch.empty(x.shape, dtype=first.weights.dtype, device=x.device)
        x_scales = x.new_empty(tokens, blocks, dtype=torch.float32)
        hidden_scales = x.new_empty(sorted_rows, first.matrices.rows // fp8.BLOCK, dtype=torch.float32)
        fp8.quantize_rows[fp8.rows_grid(*x.shape)](given, x, x_scales, blocks)
    hidden = x.new_empty(sorted_rows, first.matrices.rows)
    target = fly.target_of(x.device)
    rows = tilings.tile_rows(block_size, FORMATS[first.matrices.dtype.bits], target)
    is_read_once = tokens * topk <= rows * first.matrices.experts

    def launch(
        kernel: fly.Kernel, stage: Stage, tiling: Tiling
    ) -> tuple[Callable[..., None], tuple[Matrices, _Blocks]]:
        tuned = kernel.options(threads=tilings.threads(tiling, target), blocks_per_sm=tiling.blocks_per_sm)
        grid = sorted_rows // rows * fly.cdiv(stage.matrices.rows, tiling.columns)
        return tuned[grid], (
            stage.matrices,
            _Blocks(tiling, rows, block_size, topk, "stream" if is_read_once else "default"),
        )

    run, constants = launch(gate_up, first, tiled[0])
    run(x, x_scales, *first[1:], entries, experts, count, hidden, hidden_scales, *constants, activation, dtype)
    run, constants = launch(down, second, tiled[1])
    run(hidden, hidden_scales, *second[1:], entries, route_weights, experts, count, out, *constants)


@fly.kernel(threads=256)
def _zero_rows(out: fly.Tensor) -> None:
    for start in range(0, out.shape[1], 2048):
        out[fly.block_id(0), start + fly.arange(2048)] = 0


def fill_zeros(matrix: torch.Tensor) -> None:
    _zero_rows[len(matrix)](matrix)


def run_sum_routes(
    routes: torch.Tensor, ids: torch.Tensor | None, expert_map: torch.Tensor | None, experts: int, out: torch.Tensor
) -> None:
    tokens, topk, width = routes.shape
    across = fly.cdiv(width, _SUM_COLUMNS)
    sum_routes.options(threads=64)[tokens * across](routes, ids, expert_map, out, experts, topk, across)
