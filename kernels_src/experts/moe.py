"""`fused_moe`: a layer's routed experts, at any token count."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels import activations
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import tilings, tuning as moe_tuning
from flydsl.kernels.experts.direct import Router, run_direct_experts
from flydsl.kernels.experts.grouped import fill_zeros, run_grouped_experts, run_sum_routes
from flydsl.kernels.experts.prepared import INTERLEAVED, PreparedExperts
from flydsl.kernels.experts.projections import FORMATS, Stage, check_reduction, settled, stages_of
from flydsl.kernels.routing import given_sorting
from flydsl.kernels.routing.sorting import MAX_EXPERTS, MAX_TOPK, SLOT_SHIFT, SortedRoutes, sort_routes

Sorting = tuple[SortedRoutes, int]  # with the size of its blocks


def _key(x: torch.Tensor, stages: tuple[Stage, Stage], *rest: Any) -> dict[str, Any]:
    first = stages[0].matrices
    _, ids, expert_map, sorting, *_ = rest
    shape = {"experts": first.experts, "topk": ids.shape[1], "width": first.depth, "inner": first.rows}
    # Only this rank's share of the routes is work, so it counts as that share of the tokens.
    tokens = len(x) if expert_map is None else fly.cdiv(len(x) * first.experts, max(len(expert_map), first.experts))
    given = {"block_size": sorting[1]} if sorting else {}
    return {"tokens": tokens, **shape, "weights": FORMATS[first.dtype.bits], "dtype": x.dtype, **given}


@fly.autotune(
    "flydsl::fused_moe",
    stages=tilings.STAGES,
    key=_key,
    heuristic=tilings.heuristic,
    reference=moe_tuning.reference,
    outputs=("out",),
    tolerance=0.04,  # an activation on the edge between two FP8 values may round either way
    example=moe_tuning.example,
    models=moe_tuning.MODELS,
    table=Path(__file__).parents[1] / "tables" / "fused_moe.csv",
    tune_on_first_call=False,
)
def run_experts(
    x: torch.Tensor,
    stages: tuple[Stage, Stage],
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    sorting: Sorting | None,
    activation: Activation,
    out: torch.Tensor,
    router: Router | None = None,
    *,
    sort: int,
    gate_up: Any,
    down: Any,
    reduction: bool,
) -> None:
    """`reduction` says whether the routes are added to `out` atomically. A `router` has yet to fill in the routing."""
    tokens, topk = topk_ids.shape
    experts = stages[0].matrices.experts
    if isinstance(gate_up, tilings.Direct):
        options = {"expert_map": expert_map, "atomic": reduction, "is_sorted": sort > 0, "blocks": (gate_up, down)}
        run_direct_experts(x, stages, topk_ids, topk_weights, activation, out, router=router, **options)  # type: ignore[arg-type]
        return
    if router:
        router.alone()
    each_route = out if reduction else x.new_empty(tokens, topk, x.shape[1])
    if sorting:
        fill_zeros(each_route.flatten(0, -2))  # only the sorted rows know which routes count
    zeroed = out if reduction else None
    routes, size = sorting or (
        sort_routes(topk_ids, topk_weights, experts, sort, expert_map=expert_map, zeroed=zeroed),
        sort,
    )
    run_grouped_experts(x, stages, routes, size, topk, activation, (gate_up, down), each_route)
    if not reduction:
        run_sum_routes(each_route, None if sorting else topk_ids, expert_map, experts, out)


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
    experts = len(w1)
    if not 0 < topk <= MAX_TOPK or tokens >= 1 << SLOT_SHIFT or experts > MAX_EXPERTS:
        raise ValueError(
            f"fused_moe takes 1 to {MAX_TOPK} routes for each of fewer than {1 << SLOT_SHIFT} tokens, and up to "
            f"{MAX_EXPERTS} experts, got topk_ids of shape {tuple(topk_ids.shape)} and {experts} experts"
        )
    if not tokens:
        return
    sizes = given_sorting.SortSizes(tokens, topk, block_size)
    if block_size:
        given_sorting.check_sizes(sorted_token_ids, sizes, experts)
    stages = stages_of(w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, interleaved)
    # `out` is zeroed or written while the routing is still being read.
    read = topk_weights, topk_ids, expert_map, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids
    apart: list[Any] = [t.clone() if t is not None and fly.overlaps(t, out) else t for t in read]
    sorting = (SortedRoutes(*apart[3:]), block_size) if block_size else None
    function = activations.rebuild(activation, first, second, limit)
    # Adding to `out` means zeroing it first, while x is still needed.
    reduce = "ordered" if fly.overlaps(x, out) else settled(reduction)
    run_experts(x, stages, *apart[:3], sorting, function, out, reduction=reduce)
    if sorting:
        given_sorting.spoil_if_mismatched(sorting[0], sizes, out)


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
    result = torch.empty(x.shape, dtype=x.dtype, device=x.device) if out is None else out
    routes = (None, None, None, None, 0) if sorting is None else (*sorting[:4], block_size)
    rest = experts.w1_bias, experts.w2_bias, experts.layout == INTERLEAVED, expert_map
    _fused_moe_op(
        x, topk_weights, topk_ids, *weights, *rest, *routes, *activations.flatten(activation), reduction, result
    )
    return result
