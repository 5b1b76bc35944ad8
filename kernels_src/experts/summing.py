"""The small launches around `down`, for results that it stores one route at a time: [tokens, choices, width]."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.experts.projections import local_expert
from flydsl.kernels.routing.routes import Routing

_SUMMED_COLUMNS = 512  # by one block
_ZEROED_COLUMNS = 2048  # at once


@fly.kernel(threads=64, dependent_launch=True)
def sum_routes(
    results: fly.Tensor,
    ids: fly.Tensor | None,
    expert_map: fly.Tensor | None,
    out: fly.Tensor,
    experts: fly.Constexpr[int],
    topk: fly.Constexpr[int],
    token_blocks: fly.Constexpr[int],
) -> None:
    """In order. The routes that `ids` drops were never stored."""
    fly.release_dependents()
    token = fly.block_id(0) // token_blocks
    columns = fly.block_id(0) % token_blocks * _SUMMED_COLUMNS + fly.arange(_SUMMED_COLUMNS)
    total = fly.zeros(_SUMMED_COLUMNS)
    for choice in fly.static_range(topk):
        is_kept: fly.Tile | bool = True
        if ids is not None:
            _, is_kept = local_expert(ids[token, choice], expert_map, experts)
        result = fly.load(results, (token, choice, columns), cache="stream")
        total += fly.where(is_kept, result, 0).to(fly.f32)
    out[token, columns] = total.to(out.dtype)


@fly.kernel(threads=256)
def zero_routes(
    results: fly.Tensor, ids: fly.Tensor | None, expert_map: fly.Tensor | None, experts: fly.Constexpr[int]
) -> None:
    """One block for each token. With `ids`, only the routes that are dropped."""
    token = fly.block_id(0)
    for choice in range(results.shape[1]):
        if ids is None or not local_expert(ids[token, choice], expert_map, experts)[1]:
            for start in range(0, results.shape[2], _ZEROED_COLUMNS):
                results[token, choice, start + fly.arange(_ZEROED_COLUMNS)] = 0


def launch_sum(results: torch.Tensor, routing: Routing | None, experts: int, out: torch.Tensor) -> None:
    """With no `routing`, every route counts."""
    tokens, topk, width = results.shape
    token_blocks = fly.cdiv(width, _SUMMED_COLUMNS)
    ids, expert_map = (None, None) if routing is None else routing[1:]
    sum_routes[tokens * token_blocks](results, ids, expert_map, out, experts, topk, token_blocks)
