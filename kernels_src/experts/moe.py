"""`fused_moe`: a layer's routed experts, at any token count."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels import activations
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import tuning, variants
from flydsl.kernels.experts.direct import DirectPlan, PendingRouting, run_direct_experts
from flydsl.kernels.experts.grouped import GroupedPlan, run_grouped_experts
from flydsl.kernels.experts.prepared import PreparedExperts
from flydsl.kernels.experts.projections import Experts, Weights, check_reduction, experts_of, required_reduction
from flydsl.kernels.experts.tilings import Direct
from flydsl.kernels.formats.preshuffled import INTERLEAVED
from flydsl.kernels.routing import given_sorting
from flydsl.kernels.routing.routes import MAX_EXPERTS, MAX_TOPK, TOKEN_LIMIT, Routing, SortedRoutes, Sorting


def _key(
    x: torch.Tensor,
    experts: Experts,
    routing: Routing,
    out: torch.Tensor,
    sorting: Sorting | None = None,
    pending: PendingRouting | None = None,
) -> dict[str, Any]:
    matrices = experts.gate_up.matrices
    tokens, topk = routing.ids.shape
    if routing.expert_map is not None:  # only this rank's share of the routes is work
        all_experts = max(len(routing.expert_map), matrices.experts)
        tokens = fly.cdiv(tokens * matrices.experts, all_experts)
    key = {
        "tokens": tokens,
        "experts": matrices.experts,
        "topk": topk,
        "width": matrices.depth,
        "inner": matrices.rows,
        "weights": experts.format,
        "dtype": x.dtype,
    }
    if sorting:
        key["block_size"] = sorting.block_size
    return key


@fly.autotune(
    "flydsl::fused_moe",
    stages=variants.VARIANTS,
    key=_key,
    heuristic=variants.heuristic,
    reference=tuning.reference,
    outputs=("out",),
    tolerance=0.04,  # an activation on the edge between two FP8 values may round either way
    example=tuning.example,
    models=tuning.MODELS,
    table=Path(__file__).parents[1] / "tables" / "fused_moe.csv",
    tune_on_first_call=False,
)
def run_experts(
    x: torch.Tensor,
    experts: Experts,
    routing: Routing,
    out: torch.Tensor,
    sorting: Sorting | None = None,
    pending: PendingRouting | None = None,
    *,
    sort: int,
    gate_up: Any,
    down: Any,
    reduction: bool,
) -> None:
    """The routing may come with its `sorting`, or be `pending`. `reduction` says whether that is atomic."""
    if isinstance(gate_up, Direct):
        is_sorted = sort != variants.UNSORTED
        run_direct_experts(x, experts, routing, DirectPlan(gate_up, down, is_sorted, reduction), out, pending)
        return
    if pending:
        pending.launch_alone()
    run_grouped_experts(x, experts, routing, GroupedPlan(gate_up, down, sort, reduction), out, sorting)


def _apart_from(out: torch.Tensor, *tensors: torch.Tensor | None) -> list[Any]:
    """With copies of those that lie in `out`, which is zeroed or written while they are still being read."""
    return [each.clone() if each is not None and fly.overlaps(each, out) else each for each in tensors]


@fly.op(
    "flydsl::fused_moe",
    """(x: bf16|f16[M, D], topk_weights: f32|bf16|f16[M, K], topk_ids: i32|i64[M, K],
        w1: any[E, N, J], w2: w1.dtype[E, D, H], w1_scale: any[E, A, B]?, w2_scale: any[E, C, F]?,
        w1_bias: any[E, N]?, w2_bias: any[E, D]?, interleaved: bool, expert_map: i32|i64[G]?,
        sorted_token_ids: i32[L]?, sorted_weights: f32[L]?, sorted_expert_ids: i32[T]?, num_valid_ids: i32[2]?,
        block_size: int, activation: str, first: float, second: float, limit: float?, reduction: str,
        mut out: x.dtype[M, D]) -> ()""",
)
def _fused_moe_op(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    interleaved: bool,
    expert_map: torch.Tensor | None,
    sorted_token_ids: torch.Tensor,
    sorted_weights: torch.Tensor,
    sorted_expert_ids: torch.Tensor,
    num_valid_ids: torch.Tensor,
    block_size: int,
    activation: str,
    first: float,
    second: float,
    limit: float | None,
    reduction: str,
    out: torch.Tensor,
) -> None:
    tokens, topk = topk_ids.shape
    expert_count = w1.shape[0]
    if not 0 < topk <= MAX_TOPK or tokens >= TOKEN_LIMIT or expert_count > MAX_EXPERTS:
        raise ValueError(
            f"fused_moe takes 1 to {MAX_TOPK} routes for each of fewer than {TOKEN_LIMIT} tokens, and up to "
            f"{MAX_EXPERTS} experts, got topk_ids of shape {tuple(topk_ids.shape)} and {expert_count} experts"
        )
    if not tokens:
        return

    sorting = None
    if block_size:
        sizes = given_sorting.SortSizes(tokens, topk, block_size)
        given_sorting.check_sizes(sorted_token_ids, sizes, expert_count)
        routes = SortedRoutes(*_apart_from(out, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids))
        sorting = Sorting(routes, block_size)
    weights = Weights(w1, w2, w1_scale, w2_scale, w1_bias, w2_bias)
    experts = experts_of(weights, activations.rebuild(activation, first, second, limit), interleaved=interleaved)
    routing = Routing(*_apart_from(out, topk_weights, topk_ids, expert_map))
    # Adding to `out` means zeroing it first, while x is still needed.
    required = "ordered" if fly.overlaps(x, out) else required_reduction(reduction)

    run_experts(x, experts, routing, out, sorting, reduction=required)
    if sorting:
        given_sorting.spoil_if_mismatched(sorting.routes, sizes, out)


def fused_moe(
    x: torch.Tensor,
    experts: PreparedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: Activation | str,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    reduction: str = "auto",
    sorting: Sequence[torch.Tensor] | None = None,
    block_size: int | None = None,
) -> torch.Tensor:
    """For each token of x [M, D], the weighted sum of its experts' outputs. An id outside [0, E) adds nothing.

    `expert_map` takes global ids to local ones, or to -1. `out` may be x. `reduction` is "ordered", which gives the
    same bits on every run, "atomic", or "auto" for the faster. `sorting` is routing that `moe_sorting` has already
    sorted into blocks of `block_size`; its weights and ids are then the ones that count.
    """
    if not isinstance(experts, PreparedExperts):
        raise TypeError(f"experts must come from prepare_experts or PreparedExperts, got {type(experts).__name__}")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    if x.ndim != 2 or x.shape[1] != experts.model_dim:
        raise ValueError(f"x must have shape [tokens, {experts.model_dim}] for these experts, got {tuple(x.shape)}")
    if experts.format == "bf16" and x.dtype != torch.bfloat16:
        raise TypeError(f"x must be torch.bfloat16 for bf16 experts, got {x.dtype}")
    check_reduction(reduction)
    if sorting is not None:
        given_sorting.check_form(sorting, block_size, x.shape[0])
        if expert_map is not None:
            raise ValueError("sorting already names local experts, so it takes no expert_map: give moe_sorting a mask")
    elif block_size is not None:
        raise ValueError("block_size describes `sorting`, which was not given")

    weights = [experts.w1, experts.w2, experts.w1_scale, experts.w2_scale]
    if experts.format == "mxfp4":  # much of torch cannot handle FP4 tensors
        weights = [tensor.view(torch.uint8) for tensor in weights if tensor is not None]
    sorted_routes = (None, None, None, None) if sorting is None else sorting[:4]
    if out is None:
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _fused_moe_op(
        x,
        topk_weights,
        topk_ids,
        *weights,
        experts.w1_bias,
        experts.w2_bias,
        experts.layout == INTERLEAVED,
        expert_map,
        *sorted_routes,
        0 if block_size is None else block_size,
        *activations.flatten(activation),
        reduction,
        out,
    )
    return out
