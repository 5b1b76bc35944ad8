"""The function that transformers calls in place of an experts module's own."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts.moe import fused_moe
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.transformers import gates, weights

NAME = "flydsl"


def checked_activation(module: Any) -> Activation:
    try:
        return gates.activation_of(module)
    except Unserved as reason:
        message = f"flydsl cannot run {type(module).__name__}: {reason}. Choose another experts_implementation"
        raise NotImplementedError(message) from None


def wrong_type(module: Any) -> str | None:
    dtype = getattr(getattr(module, "down_proj", None), "dtype", None)
    if dtype not in (torch.float32, torch.float64):
        return None
    return f"flydsl runs {type(module).__name__} in torch.float16 or in torch.bfloat16, but its weights are {dtype}"


def forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    activation = checked_activation(module)
    if module.training and torch.is_grad_enabled():
        raise NotImplementedError("flydsl's experts have no gradient: call model.eval(), or use torch.no_grad()")
    if problem := wrong_type(module):
        raise TypeError(problem)
    return _run(hidden_states, top_k_weights, top_k_index, activation, *weights.stored_in(module))


@fly.replayed
def _run(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Activation,
    storage: weights.Storage,
    tensors: list[torch.Tensor],
) -> torch.Tensor:
    """A warm call skips the weights' views and checks too."""
    return fused_moe(x, storage.experts(tensors), topk_weights, topk_ids, activation=activation)
