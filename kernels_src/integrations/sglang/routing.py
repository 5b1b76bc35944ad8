"""`moe_route` as a router's `custom_routing_function`. What SGLang does with the choices afterwards stays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from flydsl.kernels.integrations.calls import ExpertsCall, RouterCall, RouterWarmUp


def _call_of(config: Any, experts: int) -> RouterCall | None:
    if config.custom_routing_function is not None or config.num_shared_topk_slots:
        return None
    call = RouterCall(experts, config.top_k, config.scoring_func, bool(config.renormalize))
    if config.use_grouped_topk:
        call = call._replace(groups=config.num_expert_group, topk_groups=config.topk_group)
        if config.correction_bias is not None:  # whatever `scoring_func` says
            call = call._replace(scoring="sigmoid")
    if config.apply_routed_scaling_factor_on_output:
        call = call._replace(scale=float(config.routed_scaling_factor or 1))
    return call if call.is_served() else None


def take_over(router: Any, layer: Any, experts: ExpertsCall) -> RouterWarmUp | None:
    """Returns None if the router is left as it is. Its own settings stay, as models read them."""
    config = router.topk_config
    call = _call_of(config, layer.num_experts)
    if call is None:
        return None

    def route(gating_output: torch.Tensor, **others: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return call(gating_output, config.correction_bias)

    config.flydsl_config = dataclasses.replace(
        config, use_grouped_topk=False, custom_routing_function=route, apply_routed_scaling_factor_on_output=False
    )
    return RouterWarmUp(call, config.correction_bias, experts.dtype, experts.experts.w1.device)


def select_experts(
    own: Callable[..., Any], hidden_states: Any, router_logits: Any, topk_config: Any, **named: Any
) -> Any:
    if named.get("dynamic_expert_bias") is None:
        topk_config = getattr(topk_config, "flydsl_config", topk_config)
    return own(hidden_states, router_logits, topk_config, **named)
