"""The kernels that route tokens, alone or together with the sort. `picking.py` has the formula."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.register_limits import tight_blocks
from flydsl.kernels.routing.picking import Rule, pick
from flydsl.kernels.routing.placing import Choices, Plan, place_chunk
from flydsl.kernels.routing.routes import Routing, SortedRoutes, Sorting
from flydsl.kernels.routing.sorting import launch_sort

_FUSED_TOKENS = 4  # up to here, routing in every block of the sort costs less than a second launch
_SMALL_GRID = 64  # blocks
_ROW_THREADS = 32  # `fly.topk` takes fewest instructions with so many threads to a row
_LONE_ROW_THREADS = 256  # for a single token, or many choices


class Router(NamedTuple):
    """All that routing takes besides the logits."""

    bias: torch.Tensor | None
    scale: float
    rule: Rule


@fly.kernel(dependent_launch=True)
def route(
    logits: fly.Tensor,
    bias: fly.Tensor | None,
    weights: fly.Tensor,
    ids: fly.Tensor,
    scale: float,
    rule: fly.Constexpr[Rule],
    rows: fly.Constexpr[int],
    early: fly.Constexpr[bool],
) -> None:
    """One block for each `rows` tokens."""
    if early:
        fly.release_dependents(before_wait=True)
    elif fly.num_blocks(0) > _SMALL_GRID:  # a small grid is faster if it lets the next kernel in once it has picked
        fly.release_dependents()
    tokens = fly.block_id(0) * rows + fly.arange(rows)[:, None]
    choices = fly.arange(rule.topk)
    last_token = logits.shape[0] - 1
    picked_weights, picked_ids = pick(logits, bias, fly.minimum(tokens, last_token), scale, rule, early=early)
    weights[tokens, choices] = picked_weights
    ids[tokens, choices] = picked_ids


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
    rule: fly.Constexpr[Rule],
    plan: fly.Constexpr[Plan],
) -> None:
    """Every block routes every token, so that none waits for another."""
    rows = plan.span // rule.topk
    live = logits.shape[0].to(fly.i32)
    tokens = fly.arange(rows)[:, None]
    choices = fly.arange(rule.topk)
    own_weights = fly.shared((rows, rule.topk))
    own_ids = fly.shared((rows, rule.topk), fly.i32)
    picked_weights, picked_ids = pick(logits, bias, fly.minimum(tokens, live - 1), scale, rule)
    own_weights[...] = picked_weights
    own_ids[...] = picked_ids
    if fly.block_id(0) == 0:
        weights[tokens, choices] = picked_weights
        ids[tokens, choices] = picked_ids
    out = SortedRoutes(sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
    place_chunk(Choices(own_ids, live, expert_map=None), own_weights, tokens=live, counted=None, out=out, plan=plan)


def launch_route(
    logits: torch.Tensor, router: Router, weights: torch.Tensor, ids: torch.Tensor, *, early: bool = False
) -> None:
    """With `early`, the previous kernel writes neither input, and the next reads only weights early."""
    bias, scale, rule = router
    tokens = logits.shape[0]
    if tokens == 1 or rule.topk > 16:
        rows = 1
        kernel = route.options(threads=_LONE_ROW_THREADS)
    elif tokens <= 1024:
        rows = 1
        kernel = route.options(threads=_ROW_THREADS)
    else:
        rows = 4
        blocks = tight_blocks(8, fly.properties(logits.device))
        kernel = route.options(threads=rows * _ROW_THREADS, blocks_per_sm=blocks)
    kernel[fly.cdiv(tokens, rows)](logits, bias, weights, ids, scale, rule, rows, early)


def _refuse_fused(call: fly.Call) -> str | None:
    return None if 0 < call.tokens <= _FUSED_TOKENS else f"every block would route more than {_FUSED_TOKENS} tokens"


@fly.autotune(
    "flydsl::moe_route_sort",
    stages={
        "fused": [
            fly.Variant("yes", True, refuse=_refuse_fused, fast_path="fused_route_sort"),
            fly.Variant("no", False),
        ]
    },
    key=lambda logits, *rest: {"tokens": logits.shape[0]},
    tune_on_first_call=False,
    monotonic=True,
)
def launch_route_and_sort(
    logits: torch.Tensor, router: Router, routing: Routing, sorting: Sorting, *, fused: bool
) -> None:
    """Fills in `routing` and `sorting`."""
    bias, scale, rule = router
    if not fused:
        launch_route(logits, router, routing.weights, routing.ids)
        launch_sort(routing, rule.experts, sorting)
        return
    tokens = logits.shape[0]
    if tokens == 1:
        rows = 1
        threads = _LONE_ROW_THREADS
    else:
        rows = _FUSED_TOKENS
        threads = rows * _ROW_THREADS
    plan = Plan(rule.experts, rule.topk, sorting.block_size, threads, span=rows * rule.topk, groups=1, group_size=32)
    launch = route_and_place.options(threads=threads)[max(plan.blocks_needed(tokens))]
    launch(logits, bias, routing.weights, routing.ids, *sorting.routes, scale, rule, plan)
