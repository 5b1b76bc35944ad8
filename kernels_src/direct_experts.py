"""MXFP4 experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

For one token the grid of each stage is resident at once on a large GPU. A block asks for all of its weights before it
uses any. The callers check the shapes from which the grids are made, so indices that come from those go unchecked.
"""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.fp8 import quantize_mx
from flydsl.kernels.mxfp4 import GROUP
from flydsl.kernels.preshuffled import Matrices, scale_view, weight_view
from flydsl.kernels.sorting import SLOT_SHIFT, sort_routes
from flydsl.kernels.stages import Stage, local_expert
from flydsl.kernels.tilings import Direct

ROWS = 16  # of a weight matrix in one block: the height of a matrix instruction
_USUAL_BLOCKS = Direct(8, 3), Direct(1)


def _load_rows(
    weights: fly.Tensor, scales: fly.Tensor, matrices: Matrices, expert: fly.Tile, rows: fly.Tile, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """Whole rows of preshuffled MXFP4 matrices, and their scales."""
    experts, count, depth = matrices.experts, matrices.parts * matrices.rows, matrices.depth
    scales = scale_view(scales.view(fly.e8m0), experts, count, depth // GROUP)
    weights = weight_view(weights.view(fly.f4e2m1), experts, count, depth)
    factors = fly.load(scales, (expert, rows, fly.arange(depth // GROUP)), early=early)
    return fly.load(weights, (expert, rows, fly.arange(depth)), cache="stream", early=early), factors


@fly.kernel(threads=256, blocks_per_sm=3, dependent_launch=True)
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
    matrices: fly.Constexpr[Matrices],
    activation: fly.Constexpr[Activation],
    quantized: fly.Constexpr[fly.DType | None],
) -> None:
    """One block for each route and 16 of its activations. `order` lists the `count` routes that exist, by expert."""
    inner, width = matrices.rows, matrices.depth
    rows = fly.block_id(0) % (inner // ROWS) * ROWS + fly.arange(ROWS)
    route, token = fly.block_id(1), fly.block_id(2)
    is_first = route == 0 and fly.block_id(0) == 0
    if order is not None and count is not None:
        place = token * fly.num_blocks(1) + route
        entry = fly.load(order, place, mask=place < count[0])  # a block with no route repeats the first token's first
        route, token = (entry >> SLOT_SHIFT).to(fly.i64), (entry % (1 << SLOT_SHIFT)).to(fly.i64)
    expert, counts = local_expert(fly.load(ids, (token, route), check=False), expert_map, matrices.experts)
    # Only now: `down` reads the routing early, and the load above has waited until the routing is complete.
    fly.release_dependents()
    if zeroed is not None and is_first:
        zeroed[fly.block_id(2), fly.arange(width)] = 0
    if expert_map is not None and not counts:  # most routes then belong to other ranks
        return
    inputs, factors = fly.load(x, (token, fly.arange(width)), check=False), None
    parts = fly.arange(2)[:, None]
    weights, scales = _load_rows(w1, w1_scale, matrices, expert, matrices.stored_row(parts, rows)[:, :, None])
    if quantized is not None:
        inputs, factors = quantize_mx(inputs, quantized, "R")
    both = fly.dot(weights, inputs, a_scale=scales, b_scale=factors)
    gate, up = both if bias is None else both + bias[expert, parts * inner + rows]
    fly.store(hidden, (token, route, rows), activation(gate, up).to(hidden.dtype), check=False)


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
) -> None:
    """One block for 16 outputs of every route, which it sums in their order; or else for 256 outputs of one route."""
    height = ROWS * ROWS if atomic else ROWS
    rows = fly.block_id(0) % fly.cdiv(matrices.rows, height) * height + fly.arange(height)[:, None]
    token, routes = fly.block_id(2), fly.arange(1 if atomic else topk)[:, None, None]
    routes = routes + fly.block_id(1) if atomic else routes
    # Everything but `hidden` is on its way while `gate_up` still runs.
    chosen = fly.load(ids, (token, routes), early=True, check=False)
    weight = fly.load(route_weights, (token, routes), early=True, check=False)
    expert, counts = local_expert(chosen, expert_map, matrices.experts, early=True)
    weights, scales = _load_rows(w2, w2_scale, matrices, expert, rows, early=True)
    inputs, factors = fly.load(hidden, (token, routes, fly.arange(matrices.depth)[:, None]), check=False), None
    fly.release_dependents()
    if quantized is not None:
        inputs, factors = (part[..., None] for part in quantize_mx(inputs[..., 0], quantized, "F"))
    products = fly.dot(weights, inputs, a_scale=scales, b_scale=factors)
    products = products if bias is None else products + bias[expert, rows]
    if atomic:
        fly.atomic_add(out, (token, rows), (products * weight).to(out.dtype)[0], mask=counts[0])
        return
    # A dropped route may have read anything, and its weight may be anything.
    results, shares, total = fly.shared((topk, ROWS, 1)), fly.shared((topk, 1, 1)), fly.zeros((ROWS, 1))
    shares[...], results[...] = fly.where(counts, weight, 0), fly.where(counts, products, 0)
    for route in fly.static_range(topk):
        total = fly.fma(shares[route, 0, 0], results[route, :, :], total)
    out[token, rows] = total.to(out.dtype)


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
) -> None:
    """With a `quantized` type, both stages take their inputs as MXFP8 of that type.

    If `is_sorted`, the first stage takes the routes by expert, so that those which share one find it in the cache.
    """
    (first, second), (tokens, topk), order, count = stages, ids.shape, None, None
    inner, width = first.matrices.rows, first.matrices.depth
    if is_sorted:
        order, _, _, count = sort_routes(ids, route_weights, first.matrices.experts, 1, expert_map=expert_map)
    hidden = x.new_empty(tokens, topk, inner, dtype=torch.float32 if quantized else x.dtype)
    tuned = gate_up.options(threads=32 * blocks[0].warps, blocks_per_sm=blocks[0].blocks_per_sm)
    arguments = *first[1:], hidden, out if atomic else None, first.matrices, activation, quantized
    tuned[inner // ROWS, topk, tokens](x, ids, expert_map, order, count, *arguments)

    grid = (fly.cdiv(width, ROWS * ROWS), topk, tokens) if atomic else (width // ROWS, 1, tokens)
    threads, is_light = 512 if atomic else 32 * topk * blocks[1].warps, inner <= 384 * blocks[1].warps
    tuned = down.options(threads=threads, blocks_per_sm=max(1024 // threads, 1) if is_light else None)  # 64 registers
    tuned[grid](hidden, ids, expert_map, route_weights, *second[1:], out, second.matrices, quantized, topk, atomic)
