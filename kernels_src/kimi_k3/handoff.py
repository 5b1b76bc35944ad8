"""Kimi-K3's routed experts for one token, from the router's logits to the experts' weighted sum."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.admission import TensorRule
from flydsl.kernels.experts.direct import Router, run_direct_experts
from flydsl.kernels.experts.moe import run_experts
from flydsl.kernels.experts.projections import check_reduction, settled, stages_of
from flydsl.kernels.formats.mxfp4 import GROUP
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
    refuse_experts,
)
from flydsl.kernels.kimi_k3.result import PACKED_ROUTING, ROUTING, KimiK3MXFP4ExpertResult, result_of, room_in
from flydsl.kernels.kimi_k3.route import EXPERTS, SORT_SIZES, TOPK, router, routing_rules
from flydsl.kernels.routing.given_sorting import note_sizes
from flydsl.kernels.targets import native_fp8

_ACTIVATION = SiTU(*BETAS)

# The ops take any widths, and bytes: much of torch, `opcheck` included, cannot handle FP4 tensors.
_WEIGHT_INPUTS = f"""
    w1: u8[{EXPERTS}, 4 * J, D // 2], w2: u8[{EXPERTS}, D, J],
    w1_scale: u8[{EXPERTS} * 4 * J, cdiv(D, 256) * 8], w2_scale: u8[{EXPERTS} * D, cdiv(J, 128) * 8],
    a8w4: bool = False, reduction: str = 'auto'"""


def _run_stages(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: tuple[torch.Tensor, ...],
    a8w4: bool,
    reduction: str,
    out: torch.Tensor,
    routing: Router | None = None,
) -> None:
    w1, w2, w1_scale, w2_scale = weights
    width = w2.shape[1]
    inner = 2 * w2.shape[2]
    if width % GROUP or inner % GROUP:
        raise ValueError(f"the experts' widths must be multiples of {GROUP}, got {width} and {inner}")
    stages = stages_of(w1, w2, w1_scale, w2_scale, interleaved=a8w4)
    order = settled(reduction) or "ordered"
    if not a8w4:
        run_experts(x, stages, topk_weights, topk_ids, None, None, _ACTIVATION, out, routing, reduction=order)
        return
    quantized = fly.f8e4m3fn if native_fp8(x.device) is torch.float8_e4m3fn else fly.f8e4m3fnuz
    run_direct_experts(
        x,
        stages,
        topk_ids,
        topk_weights,
        _ACTIVATION,
        out,
        atomic=order == "atomic",
        quantized=quantized,
        router=routing,
    )


@fly.op(
    "flydsl::kimi_k3_mxfp4_expert_handoff",
    f"(hidden_states: bf16[1, D], router_logits: f32[1, {EXPERTS}], correction_bias: bf16[{EXPERTS}],"
    f" {_WEIGHT_INPUTS}) -> ({PACKED_ROUTING}, out: bf16[1, D])",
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
    topk_weights, topk_ids, *sorting = (view(integers, floats) for view in ROUTING.values())
    routing = router((router_logits, correction_bias, topk_weights, topk_ids, *sorting), room_in(floats))
    _run_stages(hidden_states, topk_weights, topk_ids, (w1, w2, w1_scale, w2_scale), a8w4, reduction, out, routing)
    note_sizes(sorting[0], SORT_SIZES)


@fly.op(
    "flydsl::kimi_k3_mxfp4_expert_stages",
    f"(hidden_states: bf16[1, D], topk_weights: f32[1, {TOPK}], topk_ids: i32[1, {TOPK}], {_WEIGHT_INPUTS})"
    " -> (out: bf16[1, D])",
)
def _stages_op(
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
    _run_stages(hidden_states, topk_weights, topk_ids, (w1, w2, w1_scale, w2_scale), a8w4, reduction, out)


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
    tag: Layout,
) -> tuple[torch.Tensor, ...]:
    """A replay does not look at the tensors' attributes, so it is given what they say."""
    check_reduction(reduction)
    routing = routing_rules(router_logits, correction_bias, "router_logits")
    weights = w1, w2, w1_scale, w2_scale
    if refusal := refuse_experts(hidden_states, routing, weights, (w1_is_shuffled, w2_is_shuffled, stated, tag)):
        raise NotImplementedError(f"kimi_k3_mxfp4_expert_handoff: {refusal}")
    raw = [tensor.view(torch.uint8) for tensor in weights]
    return tuple(_handoff_op(hidden_states, router_logits, correction_bias, *raw, is_a8w4(), reduction))


def kimi_k3_mxfp4_expert_handoff(
    request: KimiK3MXFP4ExpertRequest, *, reduction: str = "auto"
) -> KimiK3MXFP4ExpertResult:
    """Routes one token, and runs both expert stages on that routing.

    The result's bits are the same on every run, unless `reduction` is "atomic".
    """
    if (betas := (request.situ_beta, request.situ_linear_beta)) != BETAS:
        raise NotImplementedError(
            f"kimi_k3_mxfp4_expert_handoff: situ_beta and situ_linear_beta must be {BETAS}, got {betas}"
        )
    w1 = request.w1
    w2 = request.w2
    w1_scale = request.w1_scale
    w2_scale = request.w2_scale
    x = request.hidden_states
    logits = request.router_logits
    bias = request.correction_bias
    w1_is_shuffled, w2_is_shuffled, stated, tag = marks_of(w1, w2, request.w13_layout)
    integers, floats, out = _handoff(
        x, logits, bias, w1, w2, w1_scale, w2_scale, reduction, w1_is_shuffled, w2_is_shuffled, stated, tag
    )
    # An admitted layout tells the mode, and sooner than the environment does.
    mode = A16W4 if (stated or tag) in (None, A16W4.w13_layout) else kimi_k3_mxfp4_expert_mode()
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
    weights = w1, w2, w1_scale, w2_scale
    check_reduction(reduction)
    if refusal := refuse_experts(hidden_states, routing, weights, marks_of(w1, w2, w13_layout)):
        raise NotImplementedError(f"kimi_k3_mxfp4_expert_stages: {refusal}")
    out: torch.Tensor = _stages_op(
        hidden_states, topk_weights, topk_ids, *[tensor.view(torch.uint8) for tensor in weights], is_a8w4(), reduction
    )
    return out
