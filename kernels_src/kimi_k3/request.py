"""What a caller asks of Kimi-K3's handoff, and which requests it admits."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass

import torch

from flydsl.kernels.admission import TensorRule, refuse_tensors
from flydsl.kernels.experts.projections import Weights
from flydsl.kernels.formats.mxfp4 import PER_BYTE
from flydsl.kernels.formats.preshuffled import padded_groups
from flydsl.kernels.kimi_k3.route import EXPERTS, routing_rules

WIDTH = 3584  # the latent width
INNER = 384  # one rank's share of the intermediate width
BETAS = 4.0, 25.0  # of SiTU
ENVIRONMENT = "AITER_DISABLE", "AITER_SITUV2_A8W4"  # the variables that admission and the mode depend on

_W1_GROUPS = padded_groups(WIDTH)
_W2_GROUPS = padded_groups(INNER)


class KimiK3MXFP4W13Layout(enum.StrEnum):
    GATE_UP_SEPARATED_PRESHUFFLED = enum.auto()
    GATE_UP_INTERLEAVED_PRESHUFFLED = enum.auto()


Layout = KimiK3MXFP4W13Layout | str | None
# Whether w1 and w2 are preshuffled, the layout that the caller states, and the one that w1 is marked with. Every warm
# call makes one, which a named tuple would slow.
Marks = tuple[bool, bool, Layout, Layout]


@dataclass(frozen=True)
class KimiK3MXFP4ExpertMode:
    activation_dtype: torch.dtype
    gate_mode: str
    w13_layout: KimiK3MXFP4W13Layout


@dataclass(frozen=True)
class KimiK3MXFP4ExpertRequest:
    hidden_states: torch.Tensor
    router_logits: torch.Tensor
    correction_bias: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor
    w2_scale: torch.Tensor
    situ_beta: float = BETAS[0]
    situ_linear_beta: float = BETAS[1]
    # States that w1 and w2 are preshuffled, and how, for tensors that have lost the attributes that say so.
    w13_layout: KimiK3MXFP4W13Layout | str | None = None


A16W4 = KimiK3MXFP4ExpertMode(torch.bfloat16, "separated", KimiK3MXFP4W13Layout.GATE_UP_SEPARATED_PRESHUFFLED)
A8W4 = KimiK3MXFP4ExpertMode(torch.float8_e4m3fn, "interleave", KimiK3MXFP4W13Layout.GATE_UP_INTERLEAVED_PRESHUFFLED)


def is_a8w4() -> bool:
    return os.environ.get("AITER_SITUV2_A8W4") == "1"


def kimi_k3_mxfp4_expert_mode() -> KimiK3MXFP4ExpertMode:
    """The mode that the environment selects now."""
    return A8W4 if is_a8w4() else A16W4


def marks_of(w1: torch.Tensor, w2: torch.Tensor, stated: Layout) -> Marks:
    assumed = stated is not None  # to state a layout is to say that both are preshuffled
    marked = getattr(w1, "kimi_k3_w13_layout", None)
    return getattr(w1, "is_shuffled", assumed), getattr(w2, "is_shuffled", assumed), stated, marked


def refuse_call(hidden_states: torch.Tensor, routing: list[TensorRule], weights: Weights, marks: Marks) -> str | None:
    if os.environ.get("AITER_DISABLE") == "1":
        return "AITER_DISABLE is 1"
    rules: list[TensorRule] = [
        ("hidden_states", hidden_states, torch.bfloat16, (1, WIDTH)),
        *routing,
        ("w1", weights.w1, torch.float4_e2m1fn_x2, (EXPERTS, 2 * INNER, WIDTH // PER_BYTE)),
        ("w2", weights.w2, torch.float4_e2m1fn_x2, (EXPERTS, WIDTH, INNER // PER_BYTE)),
        ("w1_scale", weights.w1_scale, torch.float8_e8m0fnu, (EXPERTS * 2 * INNER, _W1_GROUPS)),
        ("w2_scale", weights.w2_scale, torch.float8_e8m0fnu, (EXPERTS * WIDTH, _W2_GROUPS)),
    ]
    return refuse_tensors(rules) or _refuse_marks(marks)


def _refuse_marks(marks: Marks) -> str | None:
    w1_is_shuffled, w2_is_shuffled, stated, marked = marks
    for name, is_shuffled in (("w1", w1_is_shuffled), ("w2", w2_is_shuffled)):
        if not is_shuffled:
            return f"{name} must be preshuffled, and say so by a true `is_shuffled` attribute or by `w13_layout`"
    wanted = kimi_k3_mxfp4_expert_mode().w13_layout.value
    mode = "A8W4" if is_a8w4() else "A16W4"
    if mode == "A8W4" and stated is None and marked is None:
        return f"the A8W4 mode needs w13_layout or w1.kimi_k3_w13_layout to say '{wanted}'"
    for source, layout in (("w13_layout", stated), ("w1.kimi_k3_w13_layout", marked)):
        layout = getattr(layout, "value", layout)
        if layout is not None and layout != wanted:
            return f"{source} must be '{wanted}' in the {mode} mode, got '{layout}'"
    return None


def supports_kimi_k3_mxfp4_expert_handoff(request: KimiK3MXFP4ExpertRequest) -> bool:
    """Whether the handoff admits this request. Calling it on one that it does not gives the reason."""
    routing = routing_rules(request.router_logits, request.correction_bias, "router_logits")
    weights = Weights(request.w1, request.w2, request.w1_scale, request.w2_scale)
    marks = marks_of(request.w1, request.w2, request.w13_layout)
    refusal = refuse_call(request.hidden_states, routing, weights, marks)
    return refusal is None and (request.situ_beta, request.situ_linear_beta) == BETAS
