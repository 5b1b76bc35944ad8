"""Routers: each token's best experts by a score of its logits, and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.routing.sorting import Plan, Routes, launch_sort, place_chunk

_LARGEST = torch.finfo(torch.float32).max
_SMALLEST = torch.finfo(torch.float32).tiny

FUSED_TOKENS = 4  # up to here, routing in every block of the sort costs less than a second launch

Score = Callable[[fly.Tile], fly.Tile]


def _softmax(row: fly.Tile) -> Score:
    def finite(x: fly.Tile) -> fly.Tile:
        return fly.clamp(x, -_LARGEST, _LARGEST)

    row = fly.where(fly.isnan(row), -math.inf, finite(row))
    largest = finite(fly.max(row, axis=1, keepdims=True))
    share = 1 / fly.sum(fly.exp(row - largest), axis=1, keepdims=True)
    return lambda x: fly.exp(finite(x) - largest) * share


def _sqrt_softplus(x: fly.Tile) -> fly.Tile:
    small = fly.exp(-abs(x))
    rounded = 1 + small
    # The last term restores what adding 1 rounded away, which is all there is when x is far below zero.
    return fly.sqrt(fly.clamp(x, 0, _LARGEST) + (fly.log(rounded) + (small - (rounded - 1))))


# From rows of logits to the function that scores any logit of theirs.
SCORINGS: dict[str, Callable[[fly.Tile], Score]] = {
    "sigmoid": lambda _: fly.sigmoid,
    "softmax": _softmax,
    "sqrtsoftplus": lambda _: _sqrt_softplus,
}


class Router(NamedTuple):
    """What the kernels are compiled for."""

    experts: int
    topk: int
    scoring: str
    groups: int
    topk_groups: int
    renormalize: bool


def normalised(scores: fly.Tile) -> fly.Tile:
    """Along the last axis. Scores that have all underflowed stay zero."""
    total = fly.sum(scores, axis=-1, keepdims=scores.ndim > 1)
    return scores / fly.maximum(total, _SMALLEST)


def _in_best_groups(merit: fly.Tile, router: Router, by_two: bool) -> fly.Tile:
    """The merits, with NaN, which ranks last, for the experts of every other group."""
    members = fly.where(fly.isnan(merit), -math.inf, merit).reshape(merit.shape[0], router.groups, -1)
    worth = fly.max(members, axis=2, keepdims=True)
    if by_two and members.shape[2] > 1:
        runner_up = fly.max(fly.where(members == worth, -math.inf, members), axis=2, keepdims=True)
        worth += fly.where(fly.sum(members == worth, axis=2, keepdims=True) > 1, worth, runner_up)
    rivals = worth.permute(0, 2, 1)
    group = fly.arange(router.groups)
    ahead = (rivals > worth) | ((rivals == worth) & (group < group[:, None]))
    kept = fly.sum(ahead, axis=2, keepdims=True) < router.topk_groups
    return fly.where(kept, members, math.nan).reshape(merit.shape)


def _pick(
    logits: fly.Tensor, bias: fly.Tensor | None, tokens: fly.Tile, scale: float, router: Router
) -> tuple[fly.Tile, fly.Tile]:
    """The weights and ids for a column of tokens."""
    experts = fly.arange(router.experts)
    merit = fly.load(logits, (tokens, experts), check=False).to(fly.f32)
    score = SCORINGS[router.scoring](merit)
    if bias is not None:  # without one, the logits are in the scores' order, and do not saturate
        merit = score(merit) + fly.load(bias, experts, check=False).to(fly.f32)
    if router.topk_groups < router.groups:
        merit = _in_best_groups(merit, router, by_two=bias is not None)
    _, ids = fly.topk(merit, router.topk)
    fly.release_dependents()
    # Scoring the winners again costs less than keeping every score.
    scores = score(fly.load(logits, (tokens, ids), check=False).to(fly.f32))
    scores = fly.where(fly.isnan(scores), 0, scores)
    weights = (normalised(scores) if router.renormalize else scores) * scale
    if router.scoring == "sqrtsoftplus" and not router.renormalize:  # the only weights that exceed the scale
        weights = fly.clamp(weights, -_LARGEST, _LARGEST)
    return weights, ids


@fly.kernel(dependent_launch=True)
def route(
    logits: fly.Tensor,
    bias: fly.Tensor | None,
    weights: fly.Tensor,
    ids: fly.Tensor,
    scale: float,
    router: fly.Constexpr[Router],
    rows: fly.Constexpr[int],
) -> None:
    if fly.num_blocks(0) > 64:  # a small grid measures faster if it lets the next kernel in once it has picked
        fly.release_dependents()
    tokens = fly.block_id(0) * rows + fly.arange(rows)[:, None]
    slots = fly.arange(router.topk)
    picked = _pick(logits, bias, fly.minimum(tokens, logits.shape[0] - 1), scale, router)
    weights[tokens, slots], ids[tokens, slots] = picked


@fly.kernel(dependent_launch=True)
def route_and_place(
    logits: fly.Tensor,
    bias: fly.Tensor | None,
    weights: fly.Tensor,
    ids: fly.Tensor,
    sorted_token_ids: fly.Tensor,
    sorted_weights: fly.Tensor,
    sorted_expert_ids: fly.Tensor,
    num_valid_ids: fly.Tensor,
    scale: float,
    router: fly.Constexpr[Router],
    plan: fly.Constexpr[Plan],
) -> None:
    """Every block routes every token, so that none waits for another."""
    rows = plan.span // router.topk
    live = logits.shape[0].to(fly.i32)
    tokens = fly.arange(rows)[:, None]
    slots = fly.arange(router.topk)
    own_weights = fly.shared((rows, router.topk))
    own_ids = fly.shared((rows, router.topk), fly.i32)
    own_weights[...], own_ids[...] = picked = _pick(logits, bias, fly.minimum(tokens, live - 1), scale, router)
    if fly.block_id(0) == 0:
        weights[tokens, slots], ids[tokens, slots] = picked
    out = sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids
    place_chunk(Routes(own_ids, live, None), own_weights, live, None, out, plan)


def launch_route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    scale: float,
    router: Router,
) -> None:
    tokens = len(logits)
    if tokens == 1 or router.topk > 16:
        kernel = route.options(threads=256)
        rows = 1
    elif tokens <= 1024:  # `fly.topk` takes fewest instructions with 32 threads to a row
        kernel = route.options(threads=32)
        rows = 1
    else:
        kernel = route.options(threads=128, blocks_per_sm=8)
        rows = 4
    kernel[fly.cdiv(tokens, rows)](logits, bias, weights, ids, scale, router, rows)


def _refuse_fused(call: fly.Call) -> str | None:
    return None if 0 < call.tokens <= FUSED_TOKENS else f"every block would route more than {FUSED_TOKENS} tokens"


@fly.autotune(
    "flydsl::moe_route_sort",
    stages={
        "fused": [
            fly.Variant("yes", True, refuse=_refuse_fused, fast_path="fused_route_sort"),
            fly.Variant("no", False),
        ]
    },
    key=lambda logits, *rest: {"tokens": len(logits)},
    tune_on_first_call=False,
)
def launch_route_and_sort(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    out: Sequence[torch.Tensor],
    scale: float,
    router: Router,
    block_size: int,
    *,
    fused: bool,
) -> None:
    """`out` is the weights, the ids and the four sorted tensors."""
    tokens = len(logits)
    weights, ids, *sorted_routes = out
    if fused:
        threads, rows = (256, 1) if tokens == 1 else (32 * FUSED_TOKENS, FUSED_TOKENS)
        plan = Plan(router.experts, router.topk, block_size, threads, rows * router.topk, 1, 32)
        route_and_place.options(threads=threads)[max(plan.needs(tokens))](logits, bias, *out, scale, router, plan)
    else:
        launch_route(logits, bias, weights, ids, scale, router)
        launch_sort(ids, weights, router.experts, block_size, sorted_routes)
