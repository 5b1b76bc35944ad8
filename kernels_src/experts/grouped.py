"""Experts for many tokens: the routes are sorted by expert, so that a tile of weights serves several of them.

The activations between the projections stay in sorted order. With FP8 weights, they and the input are quantised to FP8
too. The launches are: the sort, unless the caller has sorted; for FP8 `quantize_rows`; `gate_up`; `down`; and
`sum_routes`, unless `down` adds atomically.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts.grouped_tiles import Cut, Inputs, find_work, multiply
from flydsl.kernels.experts.projections import Experts, Projection, local_expert
from flydsl.kernels.experts.tilings import Tiling, tile_rows
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.preshuffled import Matrices
from flydsl.kernels.routing.routes import Routing, Sorting
from flydsl.kernels.routing.sorting import sort_routes

_SUMMED_COLUMNS = 512  # by one block
_ZEROED_COLUMNS = 2048  # at once


class GroupedPlan(NamedTuple):
    gate_up: Tiling
    down: Tiling
    block_size: int  # to sort into, if the caller has not sorted
    atomic: bool  # each route is added to the result as it comes


@fly.kernel(dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    x_scales: fly.Tensor | None,
    weights: fly.Tensor,
    scales: fly.Tensor | None,
    bias: fly.Tensor | None,
    entries: fly.Tensor,
    block_experts: fly.Tensor,
    counts: fly.Tensor,
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    matrices: fly.Constexpr[Matrices],
    cut: fly.Constexpr[Cut],
    activation: fly.Constexpr[Activation],
    rounded_to: fly.Constexpr[fly.DType],
) -> None:
    early = x_scales is not None  # then the kernel before this one is not the sort, and has waited for it
    work = find_work(entries, block_experts, counts, matrices, cut, early=early)
    fly.release_dependents(before_wait=early)  # `down` reads the routing early, which by now is complete
    if work.is_real:
        projection = Projection(matrices, weights, scales, bias)
        gate, up = multiply(Inputs(x, x_scales, work.tokens), projection, work, cut)
        result = activation(gate, up).to(rounded_to)
        columns = work.first_column + fly.arange(cut.tiling.columns)
        if hidden_scales is not None:
            result, scale = fp8.quantize_blocks(result, hidden.dtype)
            hidden_scales[work.rows, work.first_column // fp8.BLOCK] = scale
        hidden[work.rows, columns] = result


@fly.kernel(dependent_launch=True)
def down(
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    weights: fly.Tensor,
    scales: fly.Tensor | None,
    bias: fly.Tensor | None,
    entries: fly.Tensor,
    route_weights: fly.Tensor,
    block_experts: fly.Tensor,
    counts: fly.Tensor,
    out: fly.Tensor,
    matrices: fly.Constexpr[Matrices],
    cut: fly.Constexpr[Cut],
) -> None:
    """Adds each weighted route to `out` [tokens, width], or stores it in `out` [tokens, choices, width]."""
    atomic = out.ndim == 2
    fly.release_dependents(before_wait=not atomic)  # `sum_routes` then follows, and reads nothing early
    work = find_work(entries, block_experts, counts, matrices, cut, early=True)
    route_weight = fly.load(route_weights, work.rows, early=True)
    if work.is_real:
        projection = Projection(matrices, weights, scales, bias)
        (total,) = multiply(Inputs(hidden, hidden_scales, work.rows), projection, work, cut)
        result = (total * route_weight).to(out.dtype)
        columns = work.first_column + fly.arange(cut.tiling.columns)
        if atomic:
            fly.atomic_add(out, (work.tokens, columns), result)
        else:
            out[work.tokens, work.choices, columns] = result


@fly.kernel(threads=64, dependent_launch=True)
def sum_routes(
    results: fly.Tensor,
    ids: fly.Tensor | None,
    expert_map: fly.Tensor | None,
    out: fly.Tensor,
    experts: fly.Constexpr[int],
    topk: fly.Constexpr[int],
    token_blocks: fly.Constexpr[int],
) -> None:
    """Sums `results` [tokens, choices, width] in order. The routes that `ids` drops were never stored."""
    fly.release_dependents()
    token = fly.block_id(0) // token_blocks
    columns = fly.block_id(0) % token_blocks * _SUMMED_COLUMNS + fly.arange(_SUMMED_COLUMNS)
    total = fly.zeros(_SUMMED_COLUMNS)
    for choice in fly.static_range(topk):
        is_kept: fly.Tile | bool = True
        if ids is not None:
            _, is_kept = local_expert(ids[token, choice], expert_map, experts)
        result = fly.load(results, (token, choice, columns), cache="stream")
        total += fly.where(is_kept, result, 0).to(fly.f32)
    out[token, columns] = total.to(out.dtype)


@fly.kernel(threads=256)
def _zero_rows(out: fly.Tensor) -> None:
    for start in range(0, out.shape[1], _ZEROED_COLUMNS):
        out[fly.block_id(0), start + fly.arange(_ZEROED_COLUMNS)] = 0


def run_grouped_experts(
    x: torch.Tensor,
    experts: Experts,
    routing: Routing,
    plan: GroupedPlan,
    out: torch.Tensor,
    given: Sorting | None = None,
) -> None:
    """If a sorting is `given`, its routes are the ones that count."""
    tokens, width = x.shape
    topk = routing.ids.shape[1]
    results = out if plan.atomic else x.new_empty(tokens, topk, width)
    if given:  # only its entries know which routes are dropped, so theirs must read as zeros
        rows = results.flatten(0, -2)
        _zero_rows[len(rows)](rows)
        sorting = given
    else:
        sorting = sort_routes(routing, experts.number, plan.block_size, zeroed=out if plan.atomic else None)

    _launch_projections(x, experts, sorting, topk, plan, results)

    if not plan.atomic:
        ids = None if given else routing.ids
        token_blocks = fly.cdiv(width, _SUMMED_COLUMNS)
        sum_routes[tokens * token_blocks](results, ids, routing.expert_map, out, experts.number, topk, token_blocks)


def _launch_projections(
    x: torch.Tensor, experts: Experts, sorting: Sorting, topk: int, plan: GroupedPlan, results: torch.Tensor
) -> None:
    entries, route_weights, block_experts, counts = sorting.routes
    w1_matrices, w1, w1_scale, w1_bias = experts.gate_up
    w2_matrices, w2, w2_scale, w2_bias = experts.down
    inner = w1_matrices.rows
    routes = x.shape[0] * topk
    sorted_rows = min(block_experts.shape[0], routes) * sorting.block_size  # a block has one route or more

    inputs = x
    input_scales = None
    hidden_scales = None
    if experts.format == "fp8":
        inputs, input_scales = fp8.quantized_rows(x, w1.dtype)
        hidden_scales = x.new_empty(sorted_rows, inner // fp8.BLOCK, dtype=torch.float32)
    hidden = inputs.new_empty(sorted_rows, inner)

    gpu = fly.properties(x.device)
    rows = tile_rows(sorting.block_size, experts.format, gpu.target)
    is_read_once = routes <= rows * w1_matrices.experts  # an expert's routes fill no more than one tile, on average
    cache: Literal["default", "stream"] = "stream" if is_read_once else "default"

    def on_every_tile(kernel: fly.Kernel, matrices: Matrices, tiling: Tiling) -> Callable[..., None]:
        tiles = sorted_rows // rows * fly.cdiv(matrices.rows, tiling.columns)
        return kernel.options(threads=tiling.waves * gpu.wave, blocks_per_sm=tiling.blocks_per_sm)[tiles]

    cut = Cut(plan.gate_up, rows, sorting.block_size, topk, cache)
    tensors = inputs, input_scales, w1, w1_scale, w1_bias, entries, block_experts, counts, hidden, hidden_scales
    on_every_tile(gate_up, w1_matrices, plan.gate_up)(*tensors, w1_matrices, cut, experts.activation, x.dtype)

    cut = Cut(plan.down, rows, sorting.block_size, topk, cache)
    tensors = hidden, hidden_scales, w2, w2_scale, w2_bias, entries, route_weights, block_experts, counts, results
    on_every_tile(down, w2_matrices, plan.down)(*tensors, w2_matrices, cut)
