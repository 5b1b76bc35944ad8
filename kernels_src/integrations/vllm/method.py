"""The kernels as a layer's method. vLLM's own method still makes the parameters, so checkpoints load as ever."""

from __future__ import annotations

import copy
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.formats import mxfp4
from flydsl.kernels.integrations import calls
from flydsl.kernels.integrations.engines import behind
from flydsl.kernels.integrations.resident import ResidentExperts
from flydsl.kernels.integrations.vllm import admission, internals


class FlydslExperts(internals.ExpertsBase):  # type: ignore[misc]
    """What vLLM runs between sending tokens to their ranks and gathering the results. Its log shows the name."""

    call: Any

    # vLLM asks these as it chooses among its own kernels, which `admission.py` does for this one.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(lambda *asked: True)

    @staticmethod
    def activation_format() -> Any:
        return internals.ActivationFormat.PaddedStandard  # as routes to expert -1 add nothing

    def finalize_weight_and_reduce_impl(self) -> Any:
        return internals.AlreadySummed()

    def workspace_shapes(self, tokens: int, rows: int, width: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        """Two workspaces, which the kernels make for themselves, and the output."""
        return (0,), (0,), (tokens, width)

    def apply(self, *, output: torch.Tensor, hidden_states: torch.Tensor, **given: Any) -> None:
        if self.post_gemm2_hook is not None:
            raise NotImplementedError("this model works on each route's result, which flydsl sums: unset FLYDSL_MOE")
        weights = given["topk_weights"]
        if given["apply_router_weight_on_input"]:  # which vLLM has done
            weights = torch.ones_like(weights)
        self.call(hidden_states, weights, given["topk_ids"], output)


class FlydslBatchedExperts(FlydslExperts):
    @staticmethod
    def activation_format() -> Any:
        return internals.ActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return internals.SummedByDispatcher()

    def workspace_shapes(self, tokens: int, rows: int, width: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.call.experts.num_experts, tokens, width)

    def apply(self, *, output: torch.Tensor, hidden_states: torch.Tensor, **given: Any) -> None:
        self.call(hidden_states, given["expert_tokens_meta"].expert_num_tokens, output)


class Method:
    """Stands in front of the class of vLLM's own method."""

    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = accepts_quantized_input = False

    moe: Any
    moe_kernel: Any
    resident: ResidentExperts
    activation: Activation
    call: calls.ExpertsCall | calls.BatchedCall

    def maybe_roundup_sizes(self, *sizes: Any) -> tuple[int, int]:
        """Only as an all-to-all needs, and not for any of vLLM's kernels."""
        width, inner = internals.MethodBase.maybe_roundup_sizes(self, *sizes)
        if type(self).__name__ == "GptOssMxfp4MoEMethod":  # whose loader deals out whole groups
            inner = fly.cdiv(inner, mxfp4.GROUP) * mxfp4.GROUP
        return width, inner

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """None of it, so that tokens arrive in 16 bits."""
        return internals.QuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.resident.prepare(layer)
        if self.moe_kernel is not None:
            return
        moe = self.moe
        is_batched = moe.use_batched_activation_format
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        experts_class = FlydslBatchedExperts if is_batched else FlydslExperts
        self.moe_kernel = internals.make_kernel(
            self.moe_quant_config, moe, experts_class, internals.routing_tables(layer)
        )
        common = self.resident.experts, self.activation, moe.in_dtype
        if is_batched:
            self.call = calls.BatchedCall(*common, share=moe.experts_per_token / moe.num_experts)
        else:
            ids = self.moe_kernel.prepare_finalize.topk_indices_dtype()
            ids = torch.int64 if ids is torch.int64 else torch.int32
            self.call = calls.ExpertsCall(*common, moe.experts_per_token, layer.expert_map, ids)
        self.moe_kernel.fused_experts.call = self.call

    def most_tokens(self) -> int:
        """Every rank that has tokens of its own may send all of them here."""
        senders = max(self.moe_kernel.prepare_finalize.num_dispatchers(), self.moe.dp_size * self.moe.pcp_size)
        tokens: int = self.moe.max_num_tokens * senders
        return tokens

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **shared_experts: Any) -> Any:
        experts = self.resident.experts
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=experts.w1,
            w2=experts.w2,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared_experts,
        )


def _with_empty_parameters(layer: Any, method: Any) -> torch.nn.Module:
    """A stand-in for the layer, with the parameters that the method would give it."""
    moe = layer.moe_config
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype, moe.moe_parallel_config
    width, inner = method.maybe_roundup_sizes(*sizes)
    stand_in: torch.nn.Module = copy.copy(layer)
    stand_in._parameters = {}
    with torch.device("meta"):
        method.create_weights(
            layer=stand_in,
            num_experts=moe.num_local_experts,
            hidden_size=width,
            intermediate_size_per_partition=inner,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
            global_num_experts=moe.num_experts,
        )
    return stand_in


def adopt(method: Any, layer: Any) -> Any:
    """Turns vLLM's method into one that runs the kernels, or raises `Unserved`."""
    moe = layer.moe_config
    packing = admission.packing_of(method)
    activation = admission.activation_of(moe)
    # GPTQ's method makes zero points, though its weights are symmetric.
    without = ["_zero"] if type(method).__name__ == "AutoGPTQMoEMethod" else []

    method = behind(Method, method)
    method.activation = activation
    method.resident = ResidentExperts(
        _with_empty_parameters(layer, method),
        packing,
        gated=moe.is_act_and_mul,
        alternating=moe.activation.value == "swigluoai",
        without=without,
    )
    calls.check_served(method.resident.experts, activation, moe.in_dtype, moe.experts_per_token)
    return method
