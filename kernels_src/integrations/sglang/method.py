"""The kernels as a layer's method. SGLang's own method has made the parameters, so checkpoints load as ever."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from flydsl.kernels.activations import SwiGLU
from flydsl.kernels.integrations import calls
from flydsl.kernels.integrations.engines import behind
from flydsl.kernels.integrations.resident import ResidentExperts
from flydsl.kernels.integrations.sglang import admission, internals


class Method:
    """Stands in front of the class of SGLang's own method."""

    load_up_proj_weight_first = False

    resident: ResidentExperts
    call: calls.ExpertsCall
    is_prepared = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_prepared:
            self.resident.prepare(layer)
            self.call = self.call._replace(experts=self.resident.experts)
            self.is_prepared = True

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self.is_prepared:
            self.resident.restore(layer)
            self.is_prepared = False

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x = dispatch_output.hidden_states
        weights = dispatch_output.topk_output.topk_weights
        if layer.moe_runner_config.apply_router_weight_on_input:
            x = x * weights.to(x.dtype)
            weights = torch.ones_like(weights)
        out = self.call(x, weights, dispatch_output.topk_output.topk_ids)
        return internals.CombineInput(out)


def _scale_of(layer: Any) -> float:
    """SGLang's kernels for a GPU apply it, unless the router has. On a CPU the model does."""
    is_applied_elsewhere = layer.should_fuse_routed_scaling_factor_in_topk or internals.is_cpu()
    return 1.0 if is_applied_elsewhere else float(layer.moe_runner_config.routed_scaling_factor or 1)


def _expert_map(layer: Any) -> torch.Tensor | None:
    """The ids arrive local, so it changes none. Its length tells the kernels what share of the routes to expect."""
    if layer.moe_ep_size == 1:
        return None
    ids = torch.arange(layer.num_experts, dtype=torch.int32, device=next(layer.parameters()).device)
    return ids.masked_fill(ids >= layer.num_local_experts, -1)


def _guarded(load: Callable[..., Any], method: Method) -> Callable[..., Any]:
    """Plain weights that were written over repacked ones would be read as noise."""

    @functools.wraps(load)
    def guarded(*arguments: Any, **named: Any) -> Any:
        if method.is_prepared:
            raise RuntimeError(
                "flydsl has repacked these experts: update them from disk, "
                "or between begin_weight_update and end_weight_update"
            )
        return load(*arguments, **named)

    return guarded


def adopt(layer: Any) -> None:
    """Turns the layer's method into one that runs the kernels, or raises `Unserved` and leaves it as it was."""
    config = layer.moe_runner_config
    admission.check_layer(layer)
    packing = admission.packing_of(layer)
    activation = admission.activation_of(config)
    # Some methods make these whether or not they mean anything.
    without = [] if layer.with_bias else ["_bias"]
    if type(admission.scheme_of(layer)).__name__ == "GPTQMarlinMoEScheme":
        without.append("_zero")
    alternating = isinstance(activation, SwiGLU) and config.gate_up_interleaved
    resident = ResidentExperts(layer, packing, gated=config.is_gated, alternating=alternating, without=without)
    calls.check_served(resident.experts, activation, config.params_dtype, config.top_k)

    method = layer.quant_method = behind(Method, layer.quant_method)
    method.resident = resident
    method.call = calls.ExpertsCall(
        resident.experts, activation, config.params_dtype, config.top_k, _expert_map(layer), scale=_scale_of(layer)
    )
    if resident.is_repacked:
        for parameter in layer.parameters(recurse=False):
            if hasattr(parameter, "weight_loader"):
                name = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
                setattr(parameter, name, _guarded(parameter.weight_loader, method))
