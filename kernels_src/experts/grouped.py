"""Experts for many tokens: the routes are sorted by expert, so that a tile of weights serves several of them.

The activations between the projections stay in sorted order. With FP8 weights, they and the input are quantised to FP8
too. The launches are: the sort, unless the caller has sorted; `convert_rows`, unless the input is as the weights need
it; `gate_up`; `down`; and `sum_routes`, unless `down` adds atomically or the routes are left unsummed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import summing, tilings
from flydsl.kernels.experts.grouped_tiles import Cut, Inputs, Work, for_own_tiles, multiply
from flydsl.kernels.experts.projections import Experts, Result, gates_and_ups
from flydsl.kernels.experts.tilings import Tiling
from flydsl.kernels.experts.tokens import Tokens, as_multiplied
from flydsl.kernels.formats import fp8, paired
from flydsl.kernels.formats.matrices import Matrices, projection_of
from flydsl.kernels.routing.routes import Routing, SortedRoutes, Sorting, most_blocks
from flydsl.kernels.routing.sorting import sort_routes

_NEIGHBOURS = 4  # tiles of the same rows, which so share a cache. More would leave dies idle where few tiles are real


class GroupedPlan(NamedTuple):
    gate_up: Tiling
    down: Tiling
    block_size: int  # to sort into, if the caller has not sorted
    atomic: bool  # each route is added to the result as it comes


class SortedWork(NamedTuple):
    sorting: Sorting
    topk: int
    most_routes: int
    likely_routes: int  # fewer, if only some are this rank's
    short_rows: int | None = None  # if the blocks are larger than most experts need
    counts: torch.Tensor | None = None  # of each expert's tokens, if they come in batches


@fly.kernel(dependent_launch=True, neighbours=_NEIGHBOURS)
def gate_up(
    x: fly.Tensor,
    x_scales: fly.Tensor | None,
    w1: tuple[fly.Tensor, ...],
    routes: tuple[fly.Tensor, ...],
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    matrices: fly.Constexpr[Matrices],
    cut: fly.Constexpr[Cut],
    activation: fly.Constexpr[Activation],
    rounded_to: fly.Constexpr[fly.DType],
) -> None:
    def run(work: Work) -> None:
        rows = (work.expert, work.tokens) if cut.is_batched else (work.tokens,)
        parts = multiply(Inputs(x, x_scales, rows), projection_of(matrices, w1), work, cut)
        result = activation(*gates_and_ups(matrices, parts)).to(rounded_to)
        if hidden_scales is not None:
            result, scale = fp8.quantize_blocks(result, hidden.dtype)
            hidden_scales[work.rows, work.first_column // fp8.BLOCK] = scale
        if cut.is_reordered:
            result = paired.as_if_paired(result)
        hidden[work.rows, work.first_column + fly.arange(cut.tiling.columns)] = result

    for_own_tiles(SortedRoutes(*routes), matrices, cut, run)


@fly.kernel(dependent_launch=True, neighbours=_NEIGHBOURS)
def down(
    hidden: fly.Tensor,
    hidden_scales: fly.Tensor | None,
    w2: tuple[fly.Tensor, ...],
    routes: tuple[fly.Tensor, ...],
    out: fly.Tensor,
    scale: float,
    matrices: fly.Constexpr[Matrices],
    cut: fly.Constexpr[Cut],
) -> None:
    """Adds each weighted route to `out` [tokens, width], or stores it in [tokens, choices, width] or in its batch."""

    def run(work: Work) -> None:
        (total,) = multiply(Inputs(hidden, hidden_scales, (work.rows,)), projection_of(matrices, w2), work, cut)
        result = (total * (work.weights * scale)).to(out.dtype)
        columns = work.first_column + fly.arange(cut.tiling.columns)
        if cut.is_batched:
            out[work.expert, work.tokens, columns] = result
        elif out.ndim == 3:
            out[work.tokens, work.choices, columns] = result
        else:
            fly.atomic_add(out, (work.tokens, columns), result)

    for_own_tiles(SortedRoutes(*routes), matrices, cut, run)


def run_grouped_experts(
    x: Tokens, experts: Experts, routing: Routing, plan: GroupedPlan, result: Result, given: Sorting | None = None
) -> None:
    """If a sorting is `given`, its routes are the ones that count."""
    out = result.out
    tokens, topk = routing.ids.shape
    needs_sum = not plan.atomic and not result.is_unsummed
    stored = out.new_empty(tokens, topk, experts.width) if needs_sum else out
    if given:  # only its entries know which routes are dropped, so theirs must read as zeros
        summing.zero_routes[tokens](stored[:, None] if plan.atomic else stored, None, None, experts.number)
    elif result.is_unsummed:
        summing.zero_routes[tokens](stored, routing.ids, routing.expert_map, experts.number)

    sizes = topk, tokens * topk, routing.local_tokens(experts.number) * topk
    if given:
        work = SortedWork(given, *sizes)
    else:
        target = fly.properties(x.device).target
        block_size = tilings.crowded_rows(plan.block_size, tokens, experts.format, target, [plan.gate_up, plan.down])
        sorting = sort_routes(routing, experts.number, block_size, zeroed=out if plan.atomic else None)
        work = SortedWork(sorting, *sizes, short_rows=plan.block_size)
    launch_projections(x, experts, work, plan, result._replace(out=stored), is_summed_next=needs_sum)
    if needs_sum:
        summing.launch_sum(stored, None if given else routing, experts.number, out)


def _cut(work: SortedWork, experts: Experts, tiling: Tiling, out: torch.Tensor) -> Cut:
    target = fly.properties(out.device).target
    block_size = work.sorting.block_size
    rows = tilings.tile_rows(block_size, experts.format, target)
    short_rows = min(work.short_rows or rows, rows)
    is_read_once = work.likely_routes <= short_rows * experts.number  # an expert has one tile at most, on average
    is_batched = work.counts is not None
    return Cut(
        tiling,
        rows,
        short_rows,
        block_size,
        work.topk,
        cache="stream" if is_read_once else "default",
        is_reordered=tilings.is_reordered(short_rows, experts.format, out.dtype, target),
        is_batched=is_batched,
        # Even a block with no tile takes a multiprocessor's time, so where most would have none, fewer are launched.
        is_looped=is_batched or 2 * work.likely_routes <= work.most_routes,
    )


def launch_projections(
    x: Tokens, experts: Experts, work: SortedWork, plan: GroupedPlan, result: Result, *, is_summed_next: bool = False
) -> None:
    routes, block_size = work.sorting
    cut = _cut(work, experts, plan.gate_up, result.out)
    blocks = min(fly.cdiv(routes.entries.shape[0], block_size), work.most_routes)  # each has a route or more
    inputs = as_multiplied(x, experts, result.out.dtype, work.counts, reorders=cut.is_reordered)
    hidden = inputs.values.new_empty(blocks * block_size, experts.inner)
    hidden_scales = None
    if experts.format == "fp8":
        hidden = hidden.view(experts.down.weights.dtype)
        hidden_scales = hidden.new_empty(hidden.shape[0], fly.cdiv(experts.inner, fp8.BLOCK), dtype=torch.float32)
    if cut.is_looped:
        blocks = min(blocks, most_blocks(work.likely_routes, experts.number, block_size))

    def on_every_tile(kernel: fly.Kernel, matrices: Matrices, cut: Cut) -> Callable[..., None]:
        tiles = blocks * (block_size // cut.rows) * cut.column_tiles(matrices)
        threads = cut.tiling.waves * fly.properties(x.device).wave
        return kernel.options(threads=threads, blocks_per_sm=cut.tiling.blocks_per_sm)[tiles]

    is_converted = inputs is not x  # then the kernel before gate_up is not the sort, and has waited for it
    matrices = experts.gate_up.matrices
    cut = cut._replace(early=is_converted, releases_early=is_converted)
    tensors = experts.gate_up.tensors, tuple(routes), hidden, hidden_scales
    on_every_tile(gate_up, matrices, cut)(*inputs, *tensors, matrices, cut, experts.activation, result.out.dtype)

    matrices = experts.down.matrices
    cut = cut._replace(tiling=plan.down, early=True, releases_early=is_summed_next)  # the sum reads nothing early
    launch = on_every_tile(down, matrices, cut)
    launch(hidden, hidden_scales, experts.down.tensors, tuple(routes), *result, matrices, cut)
