"""`fused_moe` and `batched_moe`: a layer's routed experts, at any token count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels import activations
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import checks
from flydsl.kernels.experts.batches import Batches
from flydsl.kernels.experts.dispatch import run_experts
from flydsl.kernels.experts.prepared import PreparedExperts
from flydsl.kernels.experts.projections import REDUCTIONS, Weights, check_reduction, experts_of, required_reduction
from flydsl.kernels.experts.tokens import tokens_of
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED
from flydsl.kernels.routing import given_sorting
from flydsl.kernels.routing.routes import MAX_EXPERTS, MAX_TOPK, TOKEN_LIMIT, Routing, SortedRoutes, Sorting

_TOKEN_TYPES = "bf16|f16|f8e4m3fn|f8e4m3fnuz"
_WEIGHTS = """w1: any[E, N, J], w2: w1.dtype[E, D, H], w1_scale: any[E, A, B]?, w2_scale: any[E, C, F]?,
    w1_bias: any[E, N]?, w2_bias: any[E, D]?"""
_MORE_WEIGHTS = """w1_zero: any[E, A, B] = None, w2_zero: any[E, C, F] = None,
    w1_global_scale: f32[E, P] = None, w2_global_scale: f32[E, 1] = None"""


def _apart_from(out: torch.Tensor, *tensors: torch.Tensor | None) -> list[Any]:
    """With copies of those that lie in `out`, which is zeroed or written while they are still being read."""
    return [each.clone() if each is not None and fly.overlaps(each, out) else each for each in tensors]


@fly.op(
    "flydsl::fused_moe",
    f"""(x: {_TOKEN_TYPES}[M, D], topk_weights: f32|bf16|f16[M, K], topk_ids: i32|i64[M, K], {_WEIGHTS},
        interleaved: bool, expert_map: i32|i64[G]?,
        sorted_token_ids: i32[L]?, sorted_weights: f32[L]?, sorted_expert_ids: i32[T]?, num_valid_ids: i32[2]?,
        block_size: int, activation: str, first: float, second: float, limit: float?, reduction: str,
        mut out: bf16|f16[..., D], layout: str = '', {_MORE_WEIGHTS}, x_scale: any[R, S] = None,
        output_scale: float = 1.0) -> ()""",
    replayed=True,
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
    layout: str,
    w1_zero: torch.Tensor | None,
    w2_zero: torch.Tensor | None,
    w1_global_scale: torch.Tensor | None,
    w2_global_scale: torch.Tensor | None,
    x_scale: torch.Tensor | None,
    output_scale: float,
) -> None:
    """Graphs that the first release exported end at `out`, and have `interleaved` in place of a `layout`."""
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
    weights = Weights(w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, w1_zero, w2_zero, w1_global_scale, w2_global_scale)
    layout = layout or (INTERLEAVED if interleaved else SEPARATED)
    experts = experts_of(weights, activations.rebuild(activation, first, second, limit), layout)
    routing = Routing(*_apart_from(out, topk_weights, topk_ids, expert_map))
    (x_scale,) = _apart_from(out, x_scale)
    if reduction == "none":
        (x,) = _apart_from(out, x)
    # Adding to `out` means zeroing it first, while x is still needed.
    required = "ordered" if reduction == "none" or fly.overlaps(x, out) else required_reduction(reduction)

    run_experts(tokens_of(x, x_scale), experts, routing, out, sorting, scale=output_scale, reduction=required)
    if sorting:
        for rows in out.unbind(1) if reduction == "none" else [out]:
            given_sorting.spoil_if_mismatched(sorting.routes, sizes, rows)


@fly.op(
    "flydsl::batched_moe",
    f"""(x: {_TOKEN_TYPES}[E, T, D], counts: i32|i64[E], {_WEIGHTS}, expected_count: int,
        activation: str, first: float, second: float, limit: float?, mut out: bf16|f16[E, T, D],
        layout: str, {_MORE_WEIGHTS}, x_scale: any[Q, R, S] = None, output_scale: float = 1.0) -> ()""",
    replayed=True,
)
def _batched_moe_op(
    x: torch.Tensor,
    counts: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    expected_count: int,
    activation: str,
    first: float,
    second: float,
    limit: float | None,
    out: torch.Tensor,
    layout: str,
    w1_zero: torch.Tensor | None,
    w2_zero: torch.Tensor | None,
    w1_global_scale: torch.Tensor | None,
    w2_global_scale: torch.Tensor | None,
    x_scale: torch.Tensor | None,
    output_scale: float,
) -> None:
    expert_count, capacity, _ = x.shape
    if expert_count * capacity >= TOKEN_LIMIT or expert_count > MAX_EXPERTS:
        raise ValueError(
            f"batched_moe takes up to {MAX_EXPERTS} experts, with fewer than {TOKEN_LIMIT} rows between them, "
            f"got x of shape {tuple(x.shape)}"
        )
    if not capacity:
        return
    weights = Weights(w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, w1_zero, w2_zero, w1_global_scale, w2_global_scale)
    experts = experts_of(weights, activations.rebuild(activation, first, second, limit), layout)
    batches = Batches(counts, min(expected_count, capacity))
    run_experts(tokens_of(x, x_scale), experts, batches, out, scale=output_scale, reduction="ordered")


def _weights_of(experts: PreparedExperts) -> tuple[list[Any], list[Any]]:
    """The tensors of `_WEIGHTS` and of `_MORE_WEIGHTS`."""
    weights = [experts.w1, experts.w2]
    scales = [experts.w1_scale, experts.w2_scale]
    if experts.format.endswith("fp4"):  # much of torch cannot handle FP4 tensors
        weights = [tensor.view(torch.uint8) for tensor in weights]
    if experts.format == "mxfp4":
        scales = [tensor.view(torch.uint8) for tensor in scales if tensor is not None]
    global_scales = [
        None if tensor is None else tensor.view(len(tensor), -1)
        for tensor in (experts.w1_global_scale, experts.w2_global_scale)
    ]
    return [*weights, *scales, experts.w1_bias, experts.w2_bias], [experts.w1_zero, experts.w2_zero, *global_scales]


def _check_experts(experts: object) -> None:
    if not isinstance(experts, PreparedExperts):
        raise TypeError(f"experts must come from prepare_experts or PreparedExperts, got {type(experts).__name__}")


@fly.replayed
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
    x_scale: torch.Tensor | None = None,
    output_scale: float = 1.0,
) -> torch.Tensor:
    """For each token of x [M, D], the weighted sum of its experts' outputs. An id outside [0, E) adds nothing.

    x may be FP8, with its `x_scale`. `expert_map` takes global ids to local ones, or to -1. `out` may be x. `reduction`
    is "ordered", which gives the same bits on every run, "atomic", "auto" for the faster, or "none" for the weighted
    routes [M, K, D]. `sorting` is routing that `moe_sorting` has already sorted into blocks of `block_size`; its
    weights and ids are then the ones that count.
    """
    _check_experts(experts)
    checks.check_tokens(x, ("tokens", experts.model_dim), experts.format)
    check_reduction(reduction, (*REDUCTIONS, "none"))
    if sorting is not None:
        given_sorting.check_form(sorting, block_size, x.shape[0])
        if expert_map is not None:
            raise ValueError("sorting already names local experts, so it takes no expert_map: give moe_sorting a mask")
    elif block_size is not None:
        raise ValueError("block_size describes `sorting`, which was not given")

    choices = getattr(topk_ids, "shape", ())[1:2] if reduction == "none" else ()
    out = checks.checked_out(out, (x.shape[0], *choices, x.shape[1]), x, experts.format)
    weights, more_weights = _weights_of(experts)
    sorted_routes = (None, None, None, None) if sorting is None else sorting[:4]
    _fused_moe_op(
        x,
        topk_weights,
        topk_ids,
        *weights,
        False,
        expert_map,
        *sorted_routes,
        0 if block_size is None else block_size,
        *activations.flatten(activation, gated=experts.gated),
        reduction,
        out,
        experts.layout,
        *more_weights,
        checks.checked_x_scale(x_scale, x),
        checks.checked_output_scale(output_scale),
    )
    return out


@fly.replayed
def batched_moe(
    x: torch.Tensor,
    experts: PreparedExperts,
    counts: torch.Tensor,
    *,
    activation: Activation | str,
    out: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    output_scale: float = 1.0,
    expected_count: int | None = None,
) -> torch.Tensor:
    """Each expert e on the first `counts[e]` tokens of its batch in x [E, T, D]. No other row of `out` is written.

    The host never reads the counts, so `expected_count` says what one usually is. It only chooses the tiles, and
    by default is an eighth of T.
    """
    _check_experts(experts)
    checks.check_tokens(x, (experts.num_experts, "tokens", experts.model_dim), experts.format)
    if expected_count is None:
        expected_count = x.shape[1] // 8 + 1
    if isinstance(expected_count, bool) or not isinstance(expected_count, (int, torch.SymInt)) or expected_count < 1:
        raise ValueError(f"expected_count must be a positive int, got {expected_count!r}")
    out = checks.checked_out(out, tuple(x.shape), x, experts.format)
    weights, more_weights = _weights_of(experts)
    _batched_moe_op(
        x,
        counts,
        *weights,
        expected_count,
        *activations.flatten(activation, gated=experts.gated),
        out,
        experts.layout,
        *more_weights,
        checks.checked_x_scale(x_scale, x),
        checks.checked_output_scale(output_scale),
    )
    return out
