"""MXFP4 experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

For one token the grid of each stage is resident at once on a large GPU. The callers check the shapes from which the
grids are made, so indices that come from those go unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts.direct_gate_up import STRETCH, GateUp
from flydsl.kernels.experts.projections import Stage, local_expert
from flydsl.kernels.experts.tilings import Direct
from flydsl.kernels.formats.fp8 import quantize_mx
from flydsl.kernels.formats.preshuffled import BAND, Matrices
from flydsl.kernels.routing.sorting import SLOT_SHIFT, sort_routes

_USUAL_BLOCKS = Direct(8, 3), Direct(1)


class Router(NamedTuple):
    """One token's routing, which is still to be done."""

    alone: Callable[[], None]
    with_gate_up: fly.Kernel  # takes `arguments`, then x, w1, w1_scale, hidden and a `GateUp`, in one more block
    arguments: Sequence[torch.Tensor]
    hidden: torch.Tensor  # room for the token's activations, in its own type


@fly.kernel(dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    order: fly.Tensor | None,
    count: fly.Tensor | None,
    w1: fly.Tensor,
    w1_scale: fly.Tensor,
    bias: fly.Tensor | None,
    hidden: fly.Tensor,
    zeroed: fly.Tensor | None,
    work: fly.Constexpr[GateUp],
) -> None:
    """`order` lists the `count` routes that exist, by expert."""
    route = fly.block_id(1)
    token = fly.block_id(2)
    is_first = route == 0 and fly.block_id(0) == 0
    if order is not None and count is not None:
        place = token * fly.num_blocks(1) + route
        entry = fly.load(order, place, mask=place < count[0])  # a block with no route repeats the first token's first
        route = (entry >> SLOT_SHIFT).to(fly.i64)
        token = (entry % (1 << SLOT_SHIFT)).to(fly.i64)
    chosen = fly.load(ids, (token, route), check=False)
    inputs = work.load_inputs(x, token)
    expert, counts = local_expert(chosen, expert_map, work.matrices.experts)
    if zeroed is not None and is_first:
        zeroed[fly.block_id(2), fly.arange(work.matrices.depth)] = 0
    if expert_map is None or counts:  # with a map, most routes belong to other ranks
        work.run(
            inputs, w1, w1_scale, bias, expert, fly.block_id(0) % work.blocks, hidden, token * fly.num_blocks(1) + route
        )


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
    """One block for 16 outputs of every route, which it sums in their order; or else for 256 outputs of one route."""
    height = BAND * BAND if atomic else BAND
    rows = fly.block_id(0) % fly.cdiv(matrices.rows, height) * height + fly.arange(height)[:, None]
    # Knowing the token spares the last steps a wait for strides that have not been read before.
    token = 0 if one_token else fly.block_id(2)
    routes = fly.arange(1 if atomic else topk)[:, None, None]
    routes = routes + fly.block_id(1) if atomic else routes
    # Everything but `hidden` is on its way while `gate_up` still runs.
    chosen = fly.load(ids, (token, routes), early=True, check=False)
    weight = fly.load(route_weights, (token, routes), early=True, check=False)
    expert, counts = local_expert(chosen, expert_map, matrices.experts, early=True)
    weights, scales = matrices.mx_rows(w2, w2_scale, expert, rows, early=True)
    results = fly.shared((topk, BAND, 1))
    shares = fly.shared((topk, 1, 1))
    shares[...] = fly.where(counts, weight, 0)  # a dropped route's weight may be anything
    places = (token * topk + routes) * matrices.depth + fly.arange(matrices.depth)[:, None]
    inputs = fly.load(hidden, places, check=False)
    factors = None
    fly.release_dependents()
    if quantized is not None:
        inputs, factors = (part[..., None] for part in quantize_mx(inputs[..., 0], quantized, "F"))
    products = fly.dot(weights, inputs, a_scale=scales, b_scale=factors)
    products = products if bias is None else products + bias[expert, rows]
    if atomic:
        fly.atomic_add(out, (token, rows), (products * weight).to(out.dtype)[0], mask=counts[0])
        return
    results[...] = fly.where(counts, products, 0)
    total = fly.zeros((BAND, 1))
    for route in fly.static_range(topk):
        total = fly.fma(shares[route, 0, 0], results[route, :, :], total)
    fly.store(out, (token, rows), total.to(out.dtype), check=False)


def run_direct_experts(
    x: torch.Tensor,
    stages: tuple[Stage, Stage],
    ids: torch.Tensor,
    route_weights: torch.Tensor,
    activation: Activation,
    out: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    atomic: bool = False,
    quantized: fly.DType | None = None,
    is_sorted: bool = False,
    blocks: tuple[Direct, Direct] = _USUAL_BLOCKS,
    router: Router | None = None,
) -> None:
    """With a `quantized` type, both stages take their inputs as MXFP8 of that type.

    If `is_sorted`, the first stage takes the routes by expert, so that those which share one find it in the cache.
    """
    first, second = stages
    tokens, topk = ids.shape
    order = None
    count = None
    inner = first.matrices.rows
    width = first.matrices.depth
    is_fused = not (is_sorted or atomic) and expert_map is None and first.bias is None
    if router and not is_fused:
        router.alone()
    if is_sorted:
        order, _, _, count = sort_routes(ids, route_weights, first.matrices.experts, 1, expert_map=expert_map)
    if router and not quantized:
        hidden = router.hidden
    else:
        hidden = x.new_empty(tokens * topk * inner, dtype=torch.float32 if quantized else x.dtype)
    work = GateUp(first.matrices, activation, quantized, blocks[0].bands)
    options = {"threads": 32 * blocks[0].warps, "blocks_per_sm": blocks[0].blocks_per_sm}
    if work.bands:  # with so few registers, it leaves room for a block of `down`
        options = {"threads": 32 * width // STRETCH, "max_registers": 64}
    if router and is_fused:
        tuned = router.with_gate_up.options(**options)
        tuned[topk * work.blocks + 1](*router.arguments, x, first.weights, first.scales, hidden, work)
    else:
        arguments = x, ids, expert_map, order, count, *first[1:], hidden, out if atomic else None, work
        gate_up.options(**options)[work.blocks, topk, tokens](*arguments)

    grid = (fly.cdiv(width, BAND * BAND), topk, tokens) if atomic else (width // BAND, 1, tokens)
    threads = 512 if atomic else 32 * topk * blocks[1].warps
    is_light = inner <= 384 * blocks[1].warps
    tuned = down.options(threads=threads, blocks_per_sm=max(1024 // threads, 1) if is_light else None)  # 64 registers
    constants = second.matrices, quantized, topk, atomic, tokens == 1
    tuned[grid](hidden, ids, expert_map, route_weights, *second[1:], out, *constants)
