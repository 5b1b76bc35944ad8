"""Experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

For one token the grid of each projection is resident at once on a large GPU, and `down` fetches its first weights while
`gate_up` still runs. The callers check the shapes from which the grids are made, so indices that come from those go
unchecked where the check would delay the first load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts import summing, tilings
from flydsl.kernels.experts.direct_products import STRETCH, GateUp, Quantizing, Share, Turns, Vectors, multiply
from flydsl.kernels.experts.projections import Experts, Result, local_expert
from flydsl.kernels.experts.tilings import WARP, Direct
from flydsl.kernels.experts.tokens import Tokens, as_multiplied
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.matrices import Matrices, Window, projection_of
from flydsl.kernels.formats.preshuffled import BAND
from flydsl.kernels.register_limits import tight_blocks
from flydsl.kernels.routing.routes import Routing, choice_of, token_of
from flydsl.kernels.routing.sorting import sort_routes

# With so few registers to a thread, a multiprocessor holds so many threads.
_LIGHT_REGISTERS = 64
_LIGHT_THREADS = 1024
_LIGHT_WEIGHT_BYTES = 96  # that a thread of `down` can hold in those


class DirectPlan(NamedTuple):
    gate_up: Direct = Direct(warps=8, blocks_per_sm=3)
    down: Direct = Direct(warps=1)
    is_sorted: bool = False  # gate_up takes the routes by expert, so that those which share one find it in the cache
    atomic: bool = False  # each route is added to the result as it comes
    quantized: fly.DType | None = None  # both projections take their inputs as MXFP8 of this type


class PendingRouting(NamedTuple):
    """One token's routing, which is still to be done: by a launch of its own, or by every block of gate_up."""

    launch_alone: Callable[[], None]
    with_gate_up: fly.Kernel  # takes `arguments`, then x, w1's tensors, hidden and a `GateUp`, in one more block
    arguments: Sequence[torch.Tensor]
    hidden: torch.Tensor  # room for the token's activations, in its own type


class Down(NamedTuple):
    """What a block of `down` is compiled for."""

    matrices: Matrices
    quantizing: Quantizing | None
    turns: Turns
    height: int  # how many outputs it makes
    topk: int
    one_token: bool

    @property
    def blocks(self) -> int:
        """For each token, or for each route."""
        return fly.cdiv(self.matrices.rows, self.height)


@fly.kernel(dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    x_scales: fly.Tensor | None,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    entries: fly.Tensor | None,
    counts: fly.Tensor | None,
    w1: tuple[fly.Tensor, ...],
    hidden: fly.Tensor,
    zeroed: fly.Tensor | None,
    work: fly.Constexpr[GateUp],
) -> None:
    """One block for each piece, choice and token. With sorted `entries`, the blocks take the routes in that order."""
    choice = fly.block_id(1)
    token = fly.block_id(2)
    is_tokens_first = choice == 0 and fly.block_id(0) == 0
    if entries is not None and counts is not None:
        place = token * fly.num_blocks(1) + choice
        entry = fly.load(entries, place, mask=place < counts[0])  # a block with no route repeats the very first
        choice = choice_of(entry).to(fly.i64)
        token = token_of(entry).to(fly.i64)
    chosen = fly.load(ids, (token, choice), check=False)
    inputs = work.token(x, x_scales, token)
    expert, is_kept = local_expert(chosen, expert_map, work.matrices.experts)
    if zeroed is not None and is_tokens_first:
        zeroed[fly.block_id(2), fly.arange(work.matrices.depth)] = 0
    # A branch would hold back a token that is loaded ahead. With a map it pays, as most routes are other ranks'.
    if (expert_map is None and inputs.loaded is not None) or is_kept:
        piece = fly.block_id(0) % work.blocks  # changes nothing, but tells the compiler that the rows exist
        share = Share(expert, piece, route=token * fly.num_blocks(1) + choice)
        work.run(inputs, projection_of(work.matrices, w1), share, hidden)


@fly.kernel(dependent_launch=True)
def down(
    hidden: fly.Tensor,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    route_weights: fly.Tensor,
    w2: tuple[fly.Tensor, ...],
    out: fly.Tensor,
    scale: float,
    work: fly.Constexpr[Down],
) -> None:
    """A block makes some outputs of all a token's routes, and sums them in order."""
    matrices = work.matrices
    first_row = fly.block_id(0) % work.blocks * work.height  # as in `gate_up`
    # Knowing the token spares the last steps a wait for strides that have not been read before.
    token = 0 if work.one_token else fly.block_id(2)
    choices = fly.arange(work.topk)[:, None, None]

    # Everything but `hidden` is on its way while `gate_up` still runs.
    chosen = fly.load(ids, (token, choices), early=True, check=False)
    route_weight = fly.load(route_weights, (token, choices), early=True, check=False)
    expert, is_kept = local_expert(chosen, expert_map, matrices.experts, early=True)
    results = fly.shared((work.topk, work.height, 1))
    kept_weights = fly.shared((work.topk, 1, 1))
    kept_weights[...] = fly.where(is_kept, route_weight * scale, 0)  # a dropped route's weight may be anything

    fly.release_dependents()
    mask = is_kept if work.turns.stages else None  # a few weights are fetched sooner than they are masked
    window = Window(expert, 0, first_row, 0, work.height, work.turns.depth, mask, early=True, cache="stream")
    inputs = Vectors(hidden, None, token * work.topk + choices[..., 0], matrices.depth, work.quantizing)
    results[...] = fly.where(is_kept, multiply(projection_of(matrices, w2), window, inputs, work.turns.stages), 0)
    total = fly.zeros((work.height, 1))
    for choice in fly.static_range(work.topk):
        total = fly.fma(kept_weights[choice, 0, 0], results[choice, :, :], total)
    fly.store(out, (token, window.every_row()), total.to(out.dtype), check=matrices.rows % work.height != 0)


@fly.kernel(dependent_launch=True)
def down_by_route(
    hidden: fly.Tensor,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    route_weights: fly.Tensor,
    w2: tuple[fly.Tensor, ...],
    out: fly.Tensor,
    scale: float,
    work: fly.Constexpr[Down],
) -> None:
    """A block makes some outputs of one route, and adds them to `out` or stores them in [tokens, choices, width]."""
    first_row = fly.block_id(0) % work.blocks * work.height
    choice = fly.block_id(1)
    token = fly.block_id(2)
    chosen = fly.load(ids, (token, choice), early=True)
    route_weight = fly.load(route_weights, (token, choice), early=True)
    expert, is_kept = local_expert(chosen, expert_map, work.matrices.experts, early=True)
    window = Window(expert, 0, first_row, 0, work.height, work.turns.depth, early=True, cache="stream")
    if is_kept:
        fly.release_dependents()
        inputs = Vectors(hidden, None, token * work.topk + choice, work.matrices.depth, work.quantizing)
        products = multiply(projection_of(work.matrices, w2), window, inputs, work.turns.stages)
        result = (products * (route_weight * scale)).to(out.dtype)
        if out.ndim == 3:
            out[token, choice, window.every_row()] = result
        else:
            fly.atomic_add(out, (token, window.every_row()), result)
    elif out.ndim == 3:
        out[token, choice, window.every_row()] = 0


def run_direct_experts(
    x: Tokens,
    experts: Experts,
    routing: Routing,
    plan: DirectPlan,
    result: Result,
    pending: PendingRouting | None = None,
) -> None:
    """If the routing is `pending`, this also fills it in."""
    _, ids, expert_map = routing
    matrices = experts.gate_up.matrices
    tokens, topk = ids.shape
    if x.scales is not None:  # the kernels quantise for themselves, but do not expand
        x = as_multiplied(x, experts, result.out.dtype)
    if pending and not plan.quantized:
        hidden = pending.hidden
    else:
        hidden = result.out.new_empty(tokens * topk * experts.inner, dtype=torch.float32 if plan.quantized else None)
    variant = plan.gate_up
    turns = _turns(variant, matrices, matrices.parts * matrices.rows_per_output * BAND)
    work = GateUp(matrices, experts.activation, _quantizing(experts, plan, "fit"), turns, variant.bands)
    options = {"threads": WARP * variant.warps, "blocks_per_sm": variant.blocks_per_sm}
    if variant.bands:  # with so few registers, it leaves room for a block of `down`
        options = {"threads": WARP * matrices.depth // STRETCH, "max_registers": _LIGHT_REGISTERS}

    w1 = experts.gate_up.tensors
    if pending and not plan.is_sorted and not plan.atomic and expert_map is None:
        pending.with_gate_up.options(**options)[topk * work.blocks + 1](*pending.arguments, x.values, w1, hidden, work)
    else:
        if pending:
            pending.launch_alone()
        entries = None
        counts = None
        if plan.is_sorted:
            entries, _, _, counts = sort_routes(routing, matrices.experts, block_size=1).routes
        zeroed = result.out if plan.atomic else None
        launch = gate_up.options(**options)[work.blocks, topk, tokens]
        launch(*x, ids, expert_map, entries, counts, w1, hidden, zeroed, work)
    _launch_down(hidden, experts, routing, plan, result)


def _quantizing(experts: Experts, plan: DirectPlan, mx_rule: fp8.MxRule) -> Quantizing | None:
    if plan.quantized:
        return Quantizing(plan.quantized, mx_rule)
    return Quantizing(fp8.TYPES[experts.down.weights.dtype]) if experts.format == "fp8" else None


def _turns(variant: Direct, matrices: Matrices, rows: int) -> Turns:
    """For a block that takes so many rows at a time."""
    return Turns(tilings.turn_depth(variant, matrices.format, rows, matrices.depth), variant.stages)


def _launch_down(hidden: torch.Tensor, experts: Experts, routing: Routing, plan: DirectPlan, result: Result) -> None:
    matrices = experts.down.matrices
    route_weights, ids, expert_map = routing
    tokens, topk = ids.shape
    variant = plan.down
    quantizing = _quantizing(experts, plan, "nearest")
    arguments = hidden, ids, expert_map, route_weights, experts.down.tensors

    # With a map most routes are other ranks', and a block for all of a token's would spend its time on those.
    if plan.atomic or result.is_unsummed or (expert_map is not None and variant.stages):
        variant = variant if variant.stages else tilings.BY_ROUTE
        height = tilings.route_height(matrices.format, matrices.depth)
        work = Down(matrices, quantizing, _turns(variant, matrices, height), height, topk, tokens == 1)
        needs_sum = not plan.atomic and not result.is_unsummed
        stored = result.out.new_empty(tokens, topk, matrices.rows, dtype=torch.float32) if needs_sum else result.out
        launch = down_by_route.options(threads=WARP * variant.warps)[work.blocks, topk, tokens]
        launch(*arguments, stored, result.scale, work)
        if needs_sum:
            summing.launch_sum(stored, None, experts.number, result.out)
        return

    work = Down(matrices, quantizing, _turns(variant, matrices, topk * BAND), BAND, topk, tokens == 1)
    threads = WARP * variant.warps
    blocks_per_sm = variant.blocks_per_sm
    if not variant.stages:
        gpu = fly.properties(hidden.device)
        is_light = BAND * matrices.depth * matrices.bits // 8 <= _LIGHT_WEIGHT_BYTES * threads
        threads *= topk
        blocks_per_sm = tight_blocks(max(_LIGHT_THREADS // threads, 1), gpu) if is_light else None
    down.options(threads=threads, blocks_per_sm=blocks_per_sm)[work.blocks, 1, tokens](*arguments, *result, work)
