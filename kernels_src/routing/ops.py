"""Routing and sorting as torch ops, with the checks on their arguments. See `docs/routing.md`."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.routing.given_sorting import SortSizes, note_sizes
from flydsl.kernels.routing.picking import SCORINGS, Rule
from flydsl.kernels.routing.routers import Router, launch_route, launch_route_and_sort
from flydsl.kernels.routing.routes import (
    MAX_BLOCK_SIZE,
    MAX_EXPERTS,
    MAX_TOPK,
    TOKEN_LIMIT,
    Routing,
    SortedRoutes,
    Sorting,
    allocated_rows,
    most_blocks,
)
from flydsl.kernels.routing.sorting import launch_sort, number_experts

MAX_ROUTED_EXPERTS = 1024
MAX_GROUPS = 64
_MAX_I32 = (1 << 31) - 1

_FLOAT = "f32|bf16|f16"
_ROUTER = f"""
    logits: {_FLOAT}[M, E], bias: {_FLOAT}[E]?, topk: int, scoring: str, groups: int, topk_groups: int,
    renormalize: bool, scale: float"""
_ROUTED = "weights: f32[M, topk], ids: i32[M, topk]"
_SORTED = """
    sorted_token_ids: i32[rows], sorted_weights: f32[rows],
    sorted_expert_ids: i32[cdiv(rows, block_size)], num_valid_ids: i32[2]"""


def _check_count(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def _matrix_shape(name: str, tensor: torch.Tensor, columns: str) -> torch.Size:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.ndim != 2:
        raise ValueError(f"{name} must have shape [tokens, {columns}], got {list(tensor.shape)}")
    return tensor.shape


def _check_router(logits: torch.Tensor, topk: int, scoring: str, groups: int, topk_groups: int) -> None:
    _, experts = _matrix_shape("logits", logits, "experts")
    _check_count("the number of experts in logits", experts, 1, MAX_ROUTED_EXPERTS)
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(map(repr, SCORINGS))}, got {scoring!r}")
    _check_count("groups", groups, 1, MAX_GROUPS)
    if experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    _check_count("topk_groups", topk_groups, 1, groups)
    _check_count("topk", topk, 1, MAX_TOPK)
    eligible = experts // groups * topk_groups
    if topk > eligible:
        raise ValueError(f"topk is {topk}, but only {eligible} experts are eligible")


def _check_sort(tokens: int, block_size: int) -> None:
    _check_count("the number of tokens", tokens, 0, TOKEN_LIMIT - 1)
    _check_count("block_size", block_size, 1, MAX_BLOCK_SIZE)


def _check_rows(rows: int, routes: int, experts: int, block_size: int) -> None:
    """The kernels trust the outputs' length, and `torch.ops` offers the ops to any caller."""
    most_padding = experts * (block_size - 1)
    needed = min(most_blocks(routes, experts, block_size) * block_size, routes + most_padding)
    _check_count("rows", rows, needed, _MAX_I32)


def _detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A bias is usually a parameter, and these ops have no gradient."""
    return tensor.detach() if isinstance(tensor, torch.Tensor) and tensor.requires_grad else tensor


@fly.op("flydsl::moe_route", f"({_ROUTER}, early: bool = False) -> ({_ROUTED})", replayed=True)
def route_op(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    topk: int,
    scoring: str,
    groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
    early: bool,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    rule = Rule(logits.shape[1], topk, scoring, groups, topk_groups, renormalize)
    launch_route(logits, Router(bias, scale, rule), weights, ids, early=early)


@fly.replayed
def moe_route(
    logits: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    topk: int,
    scoring: str = "sigmoid",
    groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `topk` experts by score + bias, best first, as f32 weights and i32 ids of shape [tokens, topk].

    A weight is `scale` times the score, or times its share of the picked scores if `renormalize`. Only experts in the
    best `topk_groups` of `groups` are eligible. Ties go to the lowest id, and any input gives distinct ids in range.
    """
    _check_router(logits, topk, scoring, groups, topk_groups)
    weights, ids = route_op(_detached(logits), _detached(bias), topk, scoring, groups, topk_groups, renormalize, scale)
    return weights, ids


@fly.op("flydsl::moe_route_sort", f"({_ROUTER}, block_size: int, rows: int) -> ({_ROUTED}, {_SORTED})", replayed=True)
def _route_sort_op(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    topk: int,
    scoring: str,
    groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
    block_size: int,
    rows: int,
    weights: torch.Tensor,
    ids: torch.Tensor,
    sorted_token_ids: torch.Tensor,
    sorted_weights: torch.Tensor,
    sorted_expert_ids: torch.Tensor,
    num_valid_ids: torch.Tensor,
) -> None:
    tokens, experts = logits.shape
    _check_rows(rows, tokens * topk, experts, block_size)
    rule = Rule(experts, topk, scoring, groups, topk_groups, renormalize)
    routes = SortedRoutes(sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
    launch_route_and_sort(logits, Router(bias, scale, rule), Routing(weights, ids), Sorting(routes, block_size))
    note_sizes(sorted_token_ids, SortSizes(tokens, topk, block_size))


@fly.replayed
def moe_route_sort(
    logits: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    topk: int,
    scoring: str = "sigmoid",
    groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    block_size: int = 32,
) -> tuple[torch.Tensor, ...]:
    """`moe_route`'s two results, then `moe_sorting`'s first four, in no more blocks than some routing could fill."""
    _check_router(logits, topk, scoring, groups, topk_groups)
    tokens, experts = logits.shape
    _check_sort(tokens, block_size)
    rows = most_blocks(tokens * topk, experts, block_size) * block_size
    outputs: tuple[torch.Tensor, ...] = _route_sort_op(
        _detached(logits), _detached(bias), topk, scoring, groups, topk_groups, renormalize, scale, block_size, rows
    )
    return outputs


@fly.op(
    "flydsl::moe_sorting",
    f"""(topk_ids: i32|i64[M, K], topk_weights: {_FLOAT}[M, K], num_experts: int, block_size: int, rows: int,
    expert_mask: i32|i64|bool[num_experts]?, num_local_tokens: i32|i64[1]?, mut moe_buf: any[R, D]) -> ({_SORTED})""",
    replayed=True,
)
def _sorting_op(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    num_experts: int,
    block_size: int,
    rows: int,
    expert_mask: torch.Tensor | None,
    num_local_tokens: torch.Tensor | None,
    moe_buf: torch.Tensor,
    sorted_token_ids: torch.Tensor,
    sorted_weights: torch.Tensor,
    sorted_expert_ids: torch.Tensor,
    num_valid_ids: torch.Tensor,
) -> None:
    tokens, topk = topk_ids.shape
    _check_rows(rows, tokens * topk, num_experts, block_size)
    expert_map = None
    if expert_mask is not None:
        expert_map = expert_mask.new_empty(num_experts, dtype=torch.int32)
        number_experts[1](expert_mask, expert_map, num_experts)
    routing = Routing(topk_weights, topk_ids, expert_map)
    routes = SortedRoutes(sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
    zeroed = moe_buf if moe_buf.numel() else None
    launch_sort(routing, num_experts, Sorting(routes, block_size), live=num_local_tokens, zeroed=zeroed)
    note_sizes(sorted_token_ids, SortSizes(tokens, topk, block_size))


@fly.replayed
def moe_sorting(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: torch.Tensor | None = None,
    num_local_tokens: torch.Tensor | None = None,
    dispatch_policy: int = 0,
    *,
    accumulate: bool = True,
) -> tuple[torch.Tensor, ...]:
    """Sorts routes by expert, into blocks of `block_size` that each belong to one expert.

    Returns sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids and a zeroed moe_buf, with the lengths
    that aiter allocates. `dispatch_policy` picks among aiter's kernels, and has no effect here.
    """
    tokens, topk = _matrix_shape("topk_ids", topk_ids, "topk")
    _check_count("the number of choices in topk_ids", topk, 1, MAX_TOPK)
    _check_count("num_experts", num_experts, 1, MAX_EXPERTS)
    _check_count("model_dim", model_dim, 0, _MAX_I32)
    _check_sort(tokens, block_size)
    if moebuf_dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"moebuf_dtype must be torch.float32, torch.bfloat16 or torch.float16, got {moebuf_dtype}")
    rows = allocated_rows(tokens, topk, num_experts, block_size)
    needs_buffer = accumulate or expert_mask is not None
    moe_buf = topk_ids.new_empty((tokens, model_dim) if needs_buffer else (0, 0), dtype=moebuf_dtype)
    weights = _detached(topk_weights)
    routes = _sorting_op(topk_ids, weights, num_experts, block_size, rows, expert_mask, num_local_tokens, moe_buf)
    return *routes, moe_buf
