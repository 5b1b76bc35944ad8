"""MXFP4 experts for a token at a time: each route reads its own expert's weights, so nothing needs sorting.

The grid of each stage is resident at once on a large GPU, and a block asks for all of its weights before it uses any.
"""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.activations import situ
from flydsl.kernels.mxfp4 import GROUP
from flydsl.kernels.preshuffled import scale_view, weight_view

ROWS = 16  # of a weight matrix in one block: the height of a matrix instruction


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
    expert = fly.clamp(ids[token, route], 0, experts - 1)  # `down` drops a route whose id is out of range
    # Only now: `down` reads the routing early, and the load above has waited until the routing is complete.
    fly.release_dependents()
    activations = x[token, fly.arange(width)]
    both = (fly.arange(2)[:, None] * inner + rows)[:, :, None]
    scales = scale_view(w1_scale, experts, 2 * inner, width // GROUP)[expert, both, fly.arange(width // GROUP)]
    weights = fly.load(weight_view(w1, experts, 2 * inner, width), (expert, both, fly.arange(width)), cache="stream")
    gate, up = fly.dot(weights, activations, a_scale=scales)
    hidden[token, route, rows] = situ(gate, up, *betas).to(hidden.dtype)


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
    chosen = fly.load(ids, (token, routes), early=True)
    weight = fly.load(route_weights, (token, routes), early=True)
    expert = fly.clamp(chosen, 0, experts - 1)
    scale_index = expert, rows[:, None], fly.arange(inner // GROUP)
    scales = fly.load(scale_view(w2_scale, experts, width, inner // GROUP), scale_index, early=True)
    weights = fly.load(weight_view(w2, experts, width, inner), (expert, rows[:, None], fly.arange(inner)), early=True)
    activations = hidden[token, routes, fly.arange(inner)[:, None]]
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
    shape, hidden = (experts, topk, width, inner), x.new_empty(tokens, topk, inner)
    gate_up[inner // ROWS, topk, tokens](x, ids, w1, w1_scale, hidden, shape, betas)
    down[width // ROWS, tokens](hidden, ids, route_weights, w2, w2_scale, out, shape)
