"""Kimi-K3's routing for one token: biased sigmoid top-16 of 896 experts, and the sorted metadata, in one launch.

That launch may also be the experts' gate_up.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.admission import TensorRule, refuse_tensors
from flydsl.kernels.experts.direct import PendingRouting
from flydsl.kernels.experts.direct_products import GateUp, Share
from flydsl.kernels.formats.matrices import projection_of
from flydsl.kernels.routing.given_sorting import SortSizes, note_sizes
from flydsl.kernels.routing.picking import normalised
from flydsl.kernels.routing.routes import entry_of

EXPERTS = 896
TOPK = 16
BLOCK_M = 32  # the sort's block size
SORT_SIZES = SortSizes(tokens=1, topk=TOPK, block_size=BLOCK_M)

_ZEROED_COLUMNS = 4096  # at once


def _choose(logits: fly.Tile, bias: fly.Tile) -> tuple[fly.Tensor, fly.Tile]:
    """Every expert's score, in shared memory, and the ids of the best."""
    kept_scores = fly.shared(EXPERTS)
    scores = fly.sigmoid(logits)
    kept_scores[:] = scores
    _, ids = fly.topk(scores + bias, TOPK)
    return kept_scores, ids


class _Results(NamedTuple):
    """One token's experts are distinct, so each has a sorted block of its own, with one route and then padding."""

    topk_weights: fly.Tensor
    topk_ids: fly.Tensor
    sorted_token_ids: fly.Tensor
    sorted_weights: fly.Tensor
    sorted_expert_ids: fly.Tensor
    num_valid_ids: fly.Tensor

    def _blocks(self) -> tuple[fly.Tensor, fly.Tensor]:
        return self.sorted_token_ids.reshape(TOPK, BLOCK_M), self.sorted_weights.reshape(TOPK, BLOCK_M)

    def write_padding(self) -> None:
        """All that does not depend on the logits."""
        entries, entry_weights = self._blocks()
        entries[...] = entry_of(token=1, choice=TOPK)
        entry_weights[...] = 0
        self.num_valid_ids.reshape(2)[:] = fly.where(fly.arange(2) == 0, TOPK * BLOCK_M, 1)

    def write_routes(self, scores: fly.Tensor, ids: fly.Tile) -> None:
        picked = fly.load(scores, ids, check=False)  # `fly.topk` gives positions in range
        entries, entry_weights = self._blocks()
        weights = normalised(picked)
        self.topk_weights.reshape(TOPK)[:] = weights
        self.topk_ids.reshape(TOPK)[:] = ids
        block = fly.sum(ids[None, :] < ids[:, None], axis=1)  # how many of the ids are smaller
        self.sorted_expert_ids.reshape(TOPK)[block] = ids
        entries[block, 0] = entry_of(token=0, choice=fly.arange(TOPK))
        entry_weights[block, 0] = weights


@fly.kernel(threads=EXPERTS // 2, dependent_launch=True)
def route_sort(
    logits: fly.Tensor,
    bias: fly.Tensor,
    topk_weights: fly.Tensor,
    topk_ids: fly.Tensor,
    sorted_token_ids: fly.Tensor,
    sorted_weights: fly.Tensor,
    sorted_expert_ids: fly.Tensor,
    num_valid_ids: fly.Tensor,
    moe_buf: fly.Tensor | None,
) -> None:
    logit_row = logits.reshape(EXPERTS)[:]
    bias_row = bias.reshape(EXPERTS)[:]
    fly.release_dependents()
    results = _Results(topk_weights, topk_ids, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
    results.write_padding()  # while the logits arrive
    if moe_buf is not None:
        for start in range(0, moe_buf.shape[1], _ZEROED_COLUMNS):
            moe_buf[0, start + fly.arange(_ZEROED_COLUMNS)] = 0
    scores, ids = _choose(logit_row, bias_row)
    results.write_routes(scores, ids)


@fly.kernel(dependent_launch=True)
def route_gate_up(
    logits: fly.Tensor,
    bias: fly.Tensor,
    topk_weights: fly.Tensor,
    topk_ids: fly.Tensor,
    sorted_token_ids: fly.Tensor,
    sorted_weights: fly.Tensor,
    sorted_expert_ids: fly.Tensor,
    num_valid_ids: fly.Tensor,
    x: fly.Tensor,
    w1: tuple[fly.Tensor, ...],
    hidden: fly.Tensor,
    work: fly.Constexpr[GateUp],
) -> None:
    """Every block routes for itself, which is quicker than waiting for a kernel that does. One more has the results."""
    logit_row = logits.reshape(EXPERTS)[:]
    bias_row = bias.reshape(EXPERTS)[:]
    token = work.token(x, None, 0)
    scores, ids = _choose(logit_row, bias_row)
    route = fly.block_id(0) // work.blocks
    piece = fly.block_id(0) % work.blocks
    if route == TOPK:  # the one block more
        results = _Results(topk_weights, topk_ids, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
        results.write_padding()
        results.write_routes(scores, ids)
        fly.release_dependents(publish=True)
    else:
        own_id = fly.max(fly.where(fly.arange(TOPK) == route, ids, 0))
        expert = fly.clamp(own_id, 0, EXPERTS - 1)  # changes nothing, but tells the compiler that the expert exists
        work.run(token, projection_of(work.matrices, w1), Share(expert, piece, route), hidden)


def pending_routing(
    logits: torch.Tensor, bias: torch.Tensor, results: Sequence[torch.Tensor], hidden: torch.Tensor
) -> PendingRouting:
    """The routing that will fill in route-sort's first six `results`."""
    topk_weights, topk_ids, entries, weights, experts, counts = results
    arguments = logits, bias, topk_weights, topk_ids, entries, weights, experts, counts
    return PendingRouting(lambda: route_sort[1](*arguments, None), route_gate_up, arguments, hidden)


@fly.op(
    "flydsl::kimi_k3_b1_route_sort",
    f"""(logits: f32[1, {EXPERTS}], correction_bias: bf16[{EXPERTS}], model_dim: int) -> (
        topk_weights: f32[1, {TOPK}], topk_ids: i32[1, {TOPK}],
        sorted_token_ids: i32[{TOPK * BLOCK_M}], sorted_weights: f32[{TOPK * BLOCK_M}],
        sorted_expert_ids: i32[{TOPK}], num_valid_ids: i32[2], moe_buf: bf16[1, model_dim])""",
    replayed=True,
)
def _route_sort_op(
    logits: torch.Tensor,
    correction_bias: torch.Tensor,
    model_dim: int,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    sorted_token_ids: torch.Tensor,
    sorted_weights: torch.Tensor,
    sorted_expert_ids: torch.Tensor,
    num_valid_ids: torch.Tensor,
    moe_buf: torch.Tensor,
) -> None:
    sorting = sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids
    route_sort[1](logits, correction_bias, topk_weights, topk_ids, *sorting, moe_buf)
    note_sizes(sorted_token_ids, SORT_SIZES)


class KimiK3RouteSortDispatch(enum.StrEnum):
    FLYDSL_GFX950_B1 = enum.auto()  # aiter's name; here it serves every supported target
    UNSUPPORTED = enum.auto()


def routing_rules(logits: torch.Tensor, bias: torch.Tensor, logits_name: str) -> list[TensorRule]:
    return [
        (logits_name, logits, torch.float32, (1, EXPERTS)),
        ("correction_bias", bias, torch.bfloat16, (EXPERTS,)),
    ]


def supports_kimi_k3_b1_route_sort(
    logits: torch.Tensor,
    correction_bias: torch.Tensor,
    *,
    num_experts: int = EXPERTS,
    topk: int = TOPK,
    num_expert_group: int = 1,
    topk_group: int = 1,
    block_size_m: int = BLOCK_M,
) -> bool:
    """Whether `kimi_k3_b1_route_sort` computes this routing."""
    is_kimi_k3 = (num_experts, topk, num_expert_group, topk_group, block_size_m) == (EXPERTS, TOPK, 1, 1, BLOCK_M)
    return is_kimi_k3 and refuse_tensors(routing_rules(logits, correction_bias, "logits")) is None


def kimi_k3_route_sort_dispatch(
    logits: torch.Tensor, correction_bias: torch.Tensor, **routing: int
) -> KimiK3RouteSortDispatch:
    """`supports_kimi_k3_b1_route_sort`, with the same arguments, as an enum."""
    supported = supports_kimi_k3_b1_route_sort(logits, correction_bias, **routing)
    return KimiK3RouteSortDispatch.FLYDSL_GFX950_B1 if supported else KimiK3RouteSortDispatch.UNSUPPORTED


@fly.replayed
def kimi_k3_b1_route_sort(
    logits: torch.Tensor, correction_bias: torch.Tensor, *, model_dim: int
) -> tuple[torch.Tensor, ...]:
    """Routes one token.

    Returns topk_weights, topk_ids, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, and a zeroed
    moe_buf of `model_dim` columns. Ties go to the lowest id, and any input gives 16 distinct ids in range.
    """
    if refusal := refuse_tensors(routing_rules(logits, correction_bias, "logits")):
        raise NotImplementedError(f"kimi_k3_b1_route_sort: {refusal}")
    if not isinstance(model_dim, (int, torch.SymInt)):
        raise TypeError(f"model_dim must be an int, got {type(model_dim).__name__}")
    if model_dim <= 0 or model_dim % 2:
        raise ValueError(f"model_dim must be positive and even, got {model_dim}")
    outputs: tuple[torch.Tensor, ...] = _route_sort_op(logits, correction_bias, model_dim)
    return outputs
