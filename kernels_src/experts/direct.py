"""MXFP4 experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

For one token the grid of each projection is resident at once on a large GPU. The callers check the shapes from which
the grids are made, so indices that come from those go unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts.direct_gate_up import STRETCH, GateUp, Share
from flydsl.kernels.experts.projections import Experts, Projection, local_expert
from flydsl.kernels.experts.tilings import WARP, Direct
from flydsl.kernels.formats import mxfp4
from flydsl.kernels.formats.fp8 import quantize_mx
from flydsl.kernels.formats.preshuffled import BAND, Matrices
from flydsl.kernels.routing.routes import Routing, choice_of, token_of
from flydsl.kernels.routing.sorting import sort_routes

# A block of `down` that adds one route's outputs atomically.
_ATOMIC_ROWS = 16 * BAND
_ATOMIC_THREADS = 512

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
    with_gate_up: fly.Kernel  # takes `arguments`, then x, w1, w1_scale, hidden and a `GateUp`, in one more block
    arguments: Sequence[torch.Tensor]
    hidden: torch.Tensor  # room for the token's activations, in its own type


@fly.kernel(dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    entries: fly.Tensor | None,
    counts: fly.Tensor | None,
    w1: fly.Tensor,
    w1_scale: fly.Tensor | None,
    bias: fly.Tensor | None,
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
    inputs = work.load_inputs(x, token)
    expert, is_kept = local_expert(chosen, expert_map, work.matrices.experts)
    if zeroed is not None and is_tokens_first:
        zeroed[fly.block_id(2), fly.arange(work.matrices.depth)] = 0
    if expert_map is None or is_kept:  # with a map, most routes belong to other ranks
        piece = fly.block_id(0) % work.blocks  # changes nothing, but tells the compiler that the rows exist
        route = token * fly.num_blocks(1) + choice
        work.run(inputs, Projection(work.matrices, w1, w1_scale, bias), Share(expert, piece, route), hidden)


@fly.kernel(threads=512, blocks_per_sm=2, dependent_launch=True)
def down(
    hidden: fly.Tensor,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    route_weights: fly.Tensor,
    w2: fly.Tensor,
    w2_scale: fly.Tensor,
    bias: fly.Tensor | None,
    out: fly.Tensor,
    matrices: fly.Constexpr[Matrices],
    quantized: fly.Constexpr[fly.DType | None],
    topk: fly.Constexpr[int],
    atomic: fly.Constexpr[bool],
    one_token: fly.Constexpr[bool],
) -> None:
    """A block makes 16 outputs of all a token's routes and sums them in order, or if `atomic` adds 256 of one route."""
    height = _ATOMIC_ROWS if atomic else BAND
    piece = fly.block_id(0) % fly.cdiv(matrices.rows, height)  # as in `gate_up`
    rows = piece * height + fly.arange(height)[:, None]
    # Knowing the token spares the last steps a wait for strides that have not been read before.
    token = 0 if one_token else fly.block_id(2)
    choices = fly.arange(1 if atomic else topk)[:, None, None]
    if atomic:
        choices += fly.block_id(1)

    # Everything but `hidden` is on its way while `gate_up` still runs.
    chosen = fly.load(ids, (token, choices), early=True, check=False)
    route_weight = fly.load(route_weights, (token, choices), early=True, check=False)
    expert, is_kept = local_expert(chosen, expert_map, matrices.experts, early=True)
    weights, scales = matrices.mx_rows(w2, w2_scale, expert, rows, early=True)
    results = fly.shared((topk, BAND, 1))
    kept_weights = fly.shared((topk, 1, 1))
    kept_weights[...] = fly.where(is_kept, route_weight, 0)  # a dropped route's weight may be anything

    routes = token * topk + choices
    inputs = fly.load(hidden, routes * matrices.depth + fly.arange(matrices.depth)[:, None], check=False)
    input_scales = None
    fly.release_dependents()
    if quantized is not None:
        inputs, input_scales = quantize_mx(inputs[..., 0], quantized, "nearest")
        inputs = inputs[..., None]
        input_scales = input_scales[..., None]
    products = fly.dot(weights, inputs, a_scale=scales, b_scale=input_scales)
    if bias is not None:
        products = products + bias[expert, rows]

    if atomic:
        weighted = (products * route_weight).to(out.dtype)
        fly.atomic_add(out, (token, rows), weighted[0], mask=is_kept[0])
        return
    results[...] = fly.where(is_kept, products, 0)
    total = fly.zeros((BAND, 1))
    for choice in fly.static_range(topk):
        total = fly.fma(kept_weights[choice, 0, 0], results[choice, :, :], total)
    fly.store(out, (token, rows), total.to(out.dtype), check=False)


def run_direct_experts(
    x: torch.Tensor,
    experts: Experts,
    routing: Routing,
    plan: DirectPlan,
    out: torch.Tensor,
    pending: PendingRouting | None = None,
) -> None:
    """If the routing is `pending`, this also fills it in."""
    _, ids, expert_map = routing
    matrices, w1, w1_scale, bias = experts.gate_up
    tokens, topk = ids.shape
    if pending and not plan.quantized:
        hidden = pending.hidden
    else:
        hidden = x.new_empty(tokens * topk * matrices.rows, dtype=torch.float32 if plan.quantized else x.dtype)
    work = GateUp(matrices, experts.activation, plan.quantized, plan.gate_up.bands)
    options = _gate_up_options(plan.gate_up, matrices.depth)

    can_fuse_routing = not plan.is_sorted and not plan.atomic and expert_map is None and bias is None
    if pending and can_fuse_routing:
        kernel = pending.with_gate_up.options(**options)
        kernel[topk * work.blocks + 1](*pending.arguments, x, w1, w1_scale, hidden, work)
    else:
        if pending:
            pending.launch_alone()
        entries = None
        counts = None
        if plan.is_sorted:
            entries, _, _, counts = sort_routes(routing, matrices.experts, block_size=1).routes
        zeroed = out if plan.atomic else None
        launch = gate_up.options(**options)[work.blocks, topk, tokens]
        launch(x, ids, expert_map, entries, counts, w1, w1_scale, bias, hidden, zeroed, work)
    _launch_down(hidden, experts.down, routing, plan, out)


def _gate_up_options(variant: Direct, width: int) -> dict[str, Any]:
    if variant.bands:  # with so few registers, it leaves room for a block of `down`
        return {"threads": WARP * width // STRETCH, "max_registers": _LIGHT_REGISTERS}
    return {"threads": WARP * variant.warps, "blocks_per_sm": variant.blocks_per_sm}


def _launch_down(
    hidden: torch.Tensor, projection: Projection[torch.Tensor], routing: Routing, plan: DirectPlan, out: torch.Tensor
) -> None:
    matrices, w2, w2_scale, bias = projection
    assert w2_scale is not None, "the direct variants take only MXFP4"
    route_weights, ids, expert_map = routing
    tokens, topk = ids.shape
    route_threads = WARP * plan.down.warps
    if plan.atomic:
        grid = fly.cdiv(matrices.rows, _ATOMIC_ROWS), topk, tokens
        threads = _ATOMIC_THREADS
    else:
        grid = matrices.rows // BAND, 1, tokens
        threads = topk * route_threads
    band_bytes = BAND * matrices.depth // mxfp4.PER_BYTE
    is_light = band_bytes <= _LIGHT_WEIGHT_BYTES * route_threads
    blocks_per_sm = max(_LIGHT_THREADS // threads, 1) if is_light else None
    launch = down.options(threads=threads, blocks_per_sm=blocks_per_sm)[grid]
    constants = matrices, plan.quantized, topk, plan.atomic, tokens == 1
    launch(hidden, ids, expert_map, route_weights, w2, w2_scale, bias, out, *constants)
