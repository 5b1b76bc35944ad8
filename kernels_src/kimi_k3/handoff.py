"""Kimi-K3's routed experts for one token, from the router's logits to the experts' weighted sum."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.admission import TensorRule
from flydsl.kernels.experts.direct import DirectPlan, PendingRouting, run_direct_experts
from flydsl.kernels.experts.dispatch import run_experts
from flydsl.kernels.experts.projections import Result, Weights, check_reduction, experts_of, required_reduction
from flydsl.kernels.experts.tilings import Direct, takes_tall_tiles
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.mxfp4 import GROUP, PER_BYTE
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED
from flydsl.kernels.kimi_k3.request import (
    A16W4,
    BETAS,
    ENVIRONMENT,
    KimiK3MXFP4ExpertRequest,
    KimiK3MXFP4W13Layout,
    Layout,
    is_a8w4,
    kimi_k3_mxfp4_expert_mode,
    marks_of,
    refuse_call,
)
from flydsl.kernels.kimi_k3.result import PACKED_ROUTING, ROUTING, KimiK3MXFP4ExpertResult, result_of, room_in
from flydsl.kernels.kimi_k3.route import EXPERTS, SORT_SIZES, TOPK, pending_routing, routing_rules
from flydsl.kernels.routing.given_sorting import note_sizes
from flydsl.kernels.routing.routes import Routing

_ACTIVATION = SiTU(*BETAS)

# The ops take any widths, and bytes: much of torch, `opcheck` included, cannot handle FP4 tensors.
# D is the width, and J is the intermediate width in bytes.
_WEIGHT_INPUTS = f"""
    w1: u8[{EXPERTS}, 4 * J, D // 2], w2: u8[{EXPERTS}, D, J],
    w1_scale: u8[{EXPERTS} * 4 * J, cdiv(D, 256) * 8], w2_scale: u8[{EXPERTS} * D, cdiv(J, 128) * 8],
    a8w4: bool = False, reduction: str = 'auto'"""


def _run(
    x: torch.Tensor,
    weights: Weights,
    routing: Routing,
    out: torch.Tensor,
    pending: PendingRouting | None = None,
    *,
    a8w4: bool,
    reduction: str,
) -> None:
    _, width, inner_bytes = weights.w2.shape
    inner = PER_BYTE * inner_bytes
    if width % GROUP or inner % GROUP:
        raise ValueError(f"the experts' widths must be multiples of {GROUP}, got {width} and {inner}")
    experts = experts_of(weights, _ACTIVATION, INTERLEAVED if a8w4 else SEPARATED)
    reduction = required_reduction(reduction) or "ordered"  # which at one token is also the faster
    if a8w4:  # only the direct kernels take MXFP8, so there is nothing to tune
        gpu = fly.properties(x.device)
        gate_up = Direct(warps=8, blocks_per_sm=3 if takes_tall_tiles(gpu.target) else 1)  # others would spill
        plan = DirectPlan(gate_up, atomic=reduction == "atomic", quantized=fp8.TYPES[gpu.native_fp8])
        run_direct_experts(Tokens(x), experts, routing, plan, Result(out), pending)
    else:
        run_experts(Tokens(x), experts, routing, out, pending=pending, reduction=reduction)


@fly.op(
    "flydsl::kimi_k3_mxfp4_expert_handoff",
    f"(hidden_states: bf16[1, D], router_logits: f32[1, {EXPERTS}], correction_bias: bf16[{EXPERTS}],"
    f" {_WEIGHT_INPUTS}) -> ({PACKED_ROUTING}, out: bf16[1, D])",
    replayed=True,
)
def _handoff_op(
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    a8w4: bool,
    reduction: str,
    integers: torch.Tensor,
    floats: torch.Tensor,
    out: torch.Tensor,
) -> None:
    results = [view(integers, floats) for view in ROUTING.values()]
    topk_weights, topk_ids, *_ = results
    pending = pending_routing(router_logits, correction_bias, results, hidden=room_in(floats))
    weights = Weights(w1, w2, w1_scale, w2_scale)
    _run(hidden_states, weights, Routing(topk_weights, topk_ids), out, pending, a8w4=a8w4, reduction=reduction)
    note_sizes(integers, SORT_SIZES)  # whose storage the sorted entries share


@fly.op(
    "flydsl::kimi_k3_mxfp4_expert_stages",
    f"(hidden_states: bf16[1, D], topk_weights: f32[1, {TOPK}], topk_ids: i32[1, {TOPK}], {_WEIGHT_INPUTS})"
    " -> (out: bf16[1, D])",
    replayed=True,
)
def _experts_op(
    hidden_states: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    a8w4: bool,
    reduction: str,
    out: torch.Tensor,
) -> None:
    weights = Weights(w1, w2, w1_scale, w2_scale)
    _run(hidden_states, weights, Routing(topk_weights, topk_ids), out, a8w4=a8w4, reduction=reduction)


@fly.replayed(environment=ENVIRONMENT)
def _handoff(
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    reduction: str,
    w1_is_shuffled: bool,
    w2_is_shuffled: bool,
    stated: Layout,
    marked: Layout,
) -> tuple[torch.Tensor, ...]:
    """A replay sees only tensors that are arguments themselves. It does not read their attributes, so it is told."""
    check_reduction(reduction)
    routing = routing_rules(router_logits, correction_bias, "router_logits")
    weights = Weights(w1, w2, w1_scale, w2_scale)
    if refusal := refuse_call(hidden_states, routing, weights, (w1_is_shuffled, w2_is_shuffled, stated, marked)):
        raise NotImplementedError(f"kimi_k3_mxfp4_expert_handoff: {refusal}")
    raw = [tensor.view(torch.uint8) for tensor in (w1, w2, w1_scale, w2_scale)]
    return tuple(_handoff_op(hidden_states, router_logits, correction_bias, *raw, is_a8w4(), reduction))


def kimi_k3_mxfp4_expert_handoff(
    request: KimiK3MXFP4ExpertRequest, *, reduction: str = "auto"
) -> KimiK3MXFP4ExpertResult:
    """Routes one token, and runs the experts on that routing.

    The result's bits are the same on every run, unless `reduction` is "atomic".
    """
    betas = request.situ_beta, request.situ_linear_beta
    if betas != BETAS:
        raise NotImplementedError(
            f"kimi_k3_mxfp4_expert_handoff: situ_beta and situ_linear_beta must be {BETAS}, got {betas}"
        )
    w1_is_shuffled, w2_is_shuffled, stated, marked = marks_of(request.w1, request.w2, request.w13_layout)
    integers, floats, out = _handoff(
        request.hidden_states,
        request.router_logits,
        request.correction_bias,
        request.w1,
        request.w2,
        request.w1_scale,
        request.w2_scale,
        reduction,
        w1_is_shuffled,
        w2_is_shuffled,
        stated,
        marked,
    )
    # An admitted layout tells the mode, and sooner than the environment does.
    layout = stated or marked
    mode = A16W4 if layout in (None, A16W4.w13_layout) else kimi_k3_mxfp4_expert_mode()
    return result_of(integers, floats, out, mode)


def kimi_k3_mxfp4_expert_stages(
    hidden_states: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    *,
    w13_layout: KimiK3MXFP4W13Layout | str | None = None,
    reduction: str = "auto",
) -> torch.Tensor:
    """The handoff's `expert_output`, on routing that the caller prepared. An id outside [0, 896) adds nothing."""
    routing: list[TensorRule] = [
        ("topk_weights", topk_weights, torch.float32, (1, TOPK)),
        ("topk_ids", topk_ids, torch.int32, (1, TOPK)),
    ]
    weights = Weights(w1, w2, w1_scale, w2_scale)
    check_reduction(reduction)
    if refusal := refuse_call(hidden_states, routing, weights, marks_of(w1, w2, w13_layout)):
        raise NotImplementedError(f"kimi_k3_mxfp4_expert_stages: {refusal}")
    raw = [tensor.view(torch.uint8) for tensor in (w1, w2, w1_scale, w2_scale)]
    out: torch.Tensor = _experts_op(hidden_states, topk_weights, topk_ids, *raw, is_a8w4(), reduction)
    return out
