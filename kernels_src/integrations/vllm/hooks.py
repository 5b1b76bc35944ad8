"""Joins vLLM at two points: where a layer chooses its method, and where a model has been loaded."""

from __future__ import annotations

import functools
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.integrations import calls, report
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.vllm import admission, internals, routing
from flydsl.kernels.integrations.vllm.internals import VLLM
from flydsl.kernels.integrations.vllm.method import Method, adopt


def install() -> None:
    internals.RoutedExperts._get_quant_method = _choose_method
    internals.loading.finalize_model_weights = _finish_loading
    # These key vLLM's cache of compiled graphs, and a graph pads its tokens for the kernel that it was traced with.
    internals.envs.environment_variables["FLYDSL_MOE"] = lambda: fly.__version__


@functools.wraps(internals.choose_method)
def _choose_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    try:
        with VLLM.reading():
            admission.check_layer(layer)
        with internals.without_choosing_a_kernel():
            method = internals.choose_method(layer, prefix, quant_config, moe_config)
        with VLLM.reading():
            return adopt(method, layer)
    except Unserved as refusal:
        layer.flydsl_refusal = str(refusal)
    try:
        return internals.choose_method(layer, prefix, quant_config, moe_config)
    except Exception as error:
        error.add_note(f"flydsl cannot run {prefix} either, as {layer.flydsl_refusal}")
        raise


@functools.wraps(internals.finish_loading)
def _finish_loading(model: Any, *arguments: Any, **named: Any) -> None:
    internals.finish_loading(model, *arguments, **named)
    if not hasattr(model, "flydsl_is_ready"):  # as it is at a reload
        with VLLM.reading():
            _get_ready(model)
        model.flydsl_is_ready = True


def _get_ready(model: torch.nn.Module) -> None:
    outcomes = []
    warm_ups: list[calls.Call] = []
    most_tokens = 0
    runners: list[Any] = [each for each in model.modules() if isinstance(each, internals.Runner)]
    for runner in runners:
        layer = runner.routed_experts
        method = layer.quant_method
        if not isinstance(method, Method):
            refusal = getattr(layer, "flydsl_refusal", f"{type(layer).__name__} chooses its own kernel")
            outcomes.append(report.Outcome(layer.layer_name, refusal=refusal))
            continue
        call = method.call
        router = routing.take_over(runner.router, call.dtype, call.experts.w1.device)
        warm_ups += [call, router] if router else [call]
        most_tokens = max(most_tokens, method.most_tokens())
        outcomes.append(report.Outcome(layer.layer_name, call.experts.format, is_routed=router is not None))

    log = internals.logger.info if warm_ups else internals.logger.warning
    log("%s", report.summary(outcomes, "vLLM"))
    if warm_ups:
        with torch.inference_mode():  # as vLLM runs the model, since a plan is for one mode
            fly.precompile(calls.together(warm_ups), most_tokens)
