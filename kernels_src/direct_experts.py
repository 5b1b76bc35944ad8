"""MXFP4 experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

The grid of each stage is resident at once on a large GPU, and a block asks for all of its weights before it uses any.
The ops' signatures check the shapes from which the grids are made, so indices that come from those go unchecked.
"""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.activations import situ
from flydsl.kernels.mxfp4 import GROUP
from flydsl.kernels.preshuffled import scale_view, weight_view

ROWS = 16  # of a weight matrix in one block: the height of a matrix instruction


def _load_rows(
    weights: fly.Tensor,
    scales: fly.Tensor,
    shape: tuple[int, int, int],
    expert: fly.Tile,
    rows: fly.Tile,
    early: bool = False,
) -> tuple[fly.Tile, fly.Tile]:
    """Whole rows of preshuffled MXFP4 matrices, and their scales."""
    experts, count, depth = shape
    scales = scale_view(scales.view(fly.e8m0), experts, count, depth // GROUP)
    weights = weight_view(weights.view(fly.f4e2m1), experts, count, depth)
    factors = fly.load(scales, (expert, rows, fly.arange(depth // GROUP)), early=early)
    return fly.load(weights, (expert, rows, fly.arange(depth)), cache="stream", early=early), factors


@fly.kernel(threads=256, blocks_per_sm=3, dependent_launch=True)
def gate_up(
    x: fly.Tensor,
    ids: fly.Tensor,
    w1: fly.Tensor,
    w1_scale: fly.Tensor,
    hidden: fly.Tensor,
    shape: fly.Constexpr[tuple[int, int, int, int]],
    betas: fly.Constexpr[tuple[float, float]],
) -> None:
    """One block for each route and 16 of its activations."""
    experts, _, width, inner = shape
    rows = fly.block_id(0) % (inner // ROWS) * ROWS + fly.arange(ROWS)
    route, token = fly.block_id(1), fly.block_id(2)
    expert = fly.clamp(fly.load(ids, (token, route), check=False), 0, experts - 1)  # `down` drops such routes
    # Only now: `down` reads the routing early, and the load above has waited until the routing is complete.
    fly.release_dependents()
    activations = fly.load(x, (token, fly.arange(width)), check=False)
    both = (fly.arange(2)[:, None] * inner + rows)[:, :, None]
    weights, scales = _load_rows(w1, w1_scale, (experts, 2 * inner, width), expert, both)
    gate, up = fly.dot(weights, activations, a_scale=scales)
    fly.store(hidden, (token, route, rows), situ(gate, up, *betas).to(hidden.dtype), check=False)


@fly.kernel(threads=512, blocks_per_sm=2, dependent_launch=True)
def down(
    hidden: fly.Tensor,
    ids: fly.Tensor,
    route_weights: fly.Tensor,
    w2: fly.Tensor,
    w2_scale: fly.Tensor,
    out: fly.Tensor,
    shape: fly.Constexpr[tuple[int, int, int, int]],
) -> None:
    """One block for 16 outputs of every route, so that the routes are summed in a fixed order, with no atomics."""
    experts, topk, width, inner = shape
    rows, token = fly.block_id(0) % (width // ROWS) * ROWS + fly.arange(ROWS), fly.block_id(1)
    routes = fly.arange(topk)[:, None, None]
    # Everything but `hidden` is on its way while `gate_up` still runs.
    chosen = fly.load(ids, (token, routes), early=True, check=False)
    weight = fly.load(route_weights, (token, routes), early=True, check=False)
    expert = fly.clamp(chosen, 0, experts - 1)
    weights, scales = _load_rows(w2, w2_scale, (experts, width, inner), expert, rows[:, None], early=True)
    activations = fly.load(hidden, (token, routes, fly.arange(inner)[:, None]), check=False)
    fly.release_dependents()
    products = fly.dot(weights, activations, a_scale=scales)
    out[token, rows[:, None]] = fly.sum(fly.where(chosen == expert, products * weight, 0), axis=0).to(out.dtype)


def run_direct_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    route_weights: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    betas: tuple[float, float],
    out: torch.Tensor,
) -> None:
    """Weights are in layout W and scales in layout S, with the gate's rows before the up projection's."""
    (tokens, topk), (experts, width, inner_bytes) = ids.shape, w2.shape
    inner = 2 * inner_bytes
    if width % GROUP or inner % GROUP:
        raise ValueError(f"the experts' widths must be multiples of {GROUP}, got {width} and {inner}")
    shape, hidden = (experts, topk, width, inner), x.new_empty(tokens, topk, inner)
    gate_up[inner // ROWS, topk, tokens](x, ids, w1, w1_scale, hidden, shape, betas)
    down[width // ROWS, tokens](hidden, ids, route_weights, w2, w2_scale, out, shape)
