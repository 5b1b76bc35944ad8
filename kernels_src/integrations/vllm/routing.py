"""`moe_route` in place of one of vLLM's routers. What the router does with its choices afterwards stays."""

from __future__ import annotations

from typing import Any

import torch

from flydsl.kernels.integrations.calls import RouterCall, RouterWarmUp
from flydsl.kernels.integrations.vllm import internals

_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"
# A router that has any of these does more than pick the best scores.
_EXTRAS = "custom_routing_function", "_hash_indices_table", "bias_vl"
_NEVER_PADDED = 2  # vLLM captures graphs for one token and for two


def _call_of(router: Any) -> RouterCall | None:
    if type(router).__name__ not in _ROUTERS or getattr(router, "num_fused_shared_experts", None):
        return None
    if any(getattr(router, name, None) is not None for name in _EXTRAS) or router.eplb_state is not None:
        return None
    call = RouterCall(router.global_num_experts, router.top_k, router.scoring_func, bool(router.renormalize))
    if getattr(router, "use_grouped_topk", type(router).__name__ == "GroupedTopKRouter"):
        call = call._replace(groups=router.num_expert_group, topk_groups=router.topk_group)
    call = call._replace(scale=float(getattr(router, "routed_scaling_factor", 1)))
    return call if call.is_served() else None


def take_over(router: Any, dtype: torch.dtype, device: torch.device) -> RouterWarmUp | None:
    """Returns None if the router is left as it is."""
    call = _call_of(router)
    if call is None:
        return None

    def bias() -> torch.Tensor | None:
        return getattr(router, "e_score_correction_bias", None)

    def compute_routing(hidden_states: Any, router_logits: torch.Tensor, *_: Any, **__: Any) -> Any:
        weights, ids = call(router_logits, bias())
        tokens = len(ids)
        # Rows that only fill a graph would read experts of their own. Leaving them out costs a launch.
        is_padding = internals.padding_mask(tokens) if router.masks_padding and tokens > _NEVER_PADDED else None
        return weights, ids if is_padding is None else ids.masked_fill_(is_padding[:, None], -1)

    router._compute_routing = compute_routing
    return RouterWarmUp(call, bias(), dtype, device)
