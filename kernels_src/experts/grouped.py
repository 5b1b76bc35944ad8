"""Experts for many tokens: the routes are sorted by expert, so that a tile of weights serves several of them.

The activations between the projections stay in sorted order. With FP8 weights, they and the input are quantised to FP8
too. The launches are: the sort, unless the caller has sorted; `convert_rows` or `gather_rows`, unless the input is as
the weights need it; `gate_up`; `quantize_rows`, if its tiles are too narrow to do that; `down`; and `sum_routes`,
unless `down` adds atomically or the routes are left unsummed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import sorted_rows, summing
from flydsl.kernels.experts.cuts import Cut, SortedWork, crowded_rows, cuts_of
from flydsl.kernels.experts.grouped_tiles import Inputs, Work, for_own_tiles, multiply
from flydsl.kernels.experts.projections import Experts, Result, gates_and_ups
from flydsl.kernels.experts.tilings import Tiling
from flydsl.kernels.experts.tokens import Tokens, as_multiplied
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.matrices import Matrices, projection_of
from flydsl.kernels.routing.routes import Routing, SortedRoutes, Sorting
from flydsl.kernels.routing.sorting import sort_routes

_NEIGHBOURS = 4  # tiles of the same rows, which so share a cache. More would leave dies idle where few tiles are real


class GroupedPlan(NamedTuple):
    gate_up: Tiling
    down: Tiling
    block_size: int  # to sort into, if the caller has not sorted
    atomic: bool  # each route is added to the result as it comes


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
        tokens = cut.form.rows_of(work.tokens)
        inputs = Inputs(x, x_scales, (work.expert, tokens) if cut.is_batched else (tokens,), tokens < x.shape[-2])
        if cut.is_gathered:
            inputs = Inputs(x, x_scales, (work.rows(),))
        parts = multiply(inputs, projection_of(matrices, w1), work, cut)
        result = activation(*gates_and_ups(matrices, parts)).to(rounded_to)
        if hidden_scales is not None:
            result, scale = fp8.quantize_blocks(result, hidden.dtype)
            hidden_scales[work.rows(), work.first_column // fp8.BLOCK] = scale
        cut.form.store(hidden, (work.rows(),), work.first_column + fly.arange(cut.tiling.columns), result)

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
        inputs = Inputs(hidden, hidden_scales, (work.rows(cut.form.terms),))
        (total,) = multiply(inputs, projection_of(matrices, w2), work, cut)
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
        block_size = crowded_rows(plan.block_size, tokens, experts.format, target, [plan.gate_up, plan.down])
        sorting = sort_routes(routing, experts.number, block_size, zeroed=out if plan.atomic else None)
        work = SortedWork(sorting, *sizes, short_rows=plan.block_size)
    launch_projections(x, experts, work, plan, result._replace(out=stored), is_summed_next=needs_sum)
    if needs_sum:
        summing.launch_sum(stored, None if given else routing, experts.number, out)


def _on_every_tile(kernel: fly.Kernel, work: SortedWork, matrices: Matrices, cut: Cut) -> Callable[..., None]:
    threads = cut.tiling.waves * fly.properties(work.sorting.routes.entries.device).wave
    return kernel.options(threads=threads, blocks_per_sm=cut.tiling.blocks_per_sm)[cut.grid(work, matrices)]


def _activations(x: Tokens, experts: Experts, work: SortedWork, cut: Cut, dtype: torch.dtype) -> Tokens:
    """In sorted order, as `down` multiplies them."""
    if cut.is_gathered:
        inputs = sorted_rows.gathered(x.values, work.sorting, work.topk, work.blocks)
    else:
        inputs = as_multiplied(x, experts, dtype, work.counts, cut.form)
    is_converted = inputs is not x  # then the kernel before gate_up is not the sort, and has waited for it
    cut = cut._replace(early=is_converted, releases_early=is_converted)
    matrices = experts.gate_up.matrices
    rows = cut.form.terms * work.blocks * cut.block_size

    def make(hidden: Tokens) -> Tokens:
        launch = _on_every_tile(gate_up, work, matrices, cut)
        routes = tuple(work.sorting.routes)
        launch(*inputs, experts.gate_up.tensors, routes, *hidden, matrices, cut, experts.activation, dtype)
        return hidden

    if experts.format != "fp8":
        return make(Tokens(inputs.values.new_empty(rows, experts.inner)))
    values = x.values.new_empty(rows, experts.inner, dtype=experts.down.weights.dtype)
    quantized = Tokens(values, values.new_empty(rows, fly.cdiv(experts.inner, fp8.BLOCK), dtype=torch.float32))
    if cut.tiling.columns == fp8.BLOCK:
        return make(quantized)
    wide = make(Tokens(values.new_empty(rows, experts.inner, dtype=dtype)))
    sorted_rows.quantize_sorted(wide.values, work.sorting, work.topk, quantized)
    return quantized


def launch_projections(
    x: Tokens, experts: Experts, work: SortedWork, plan: GroupedPlan, result: Result, *, is_summed_next: bool = False
) -> None:
    first, second = cuts_of(work, experts, [plan.gate_up, plan.down], result.out)
    if x.scales is not None:  # it must be expanded, which gathering does not do
        first = first._replace(is_gathered=False)
    hidden = _activations(x, experts, work, first, result.out.dtype)
    matrices = experts.down.matrices
    cut = second._replace(early=True, releases_early=is_summed_next)  # the sum reads nothing early
    launch = _on_every_tile(down, work, matrices, cut)
    launch(*hidden, experts.down.tensors, tuple(work.sorting.routes), *result, matrices, cut)
