"""Joins SGLang through its registry of hooks: after a layer is made, after a model is loaded, and at routing."""

from __future__ import annotations

import logging
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.integrations import calls, report
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.sglang import internals, routing
from flydsl.kernels.integrations.sglang.internals import SGLANG, HookRegistry, HookType
from flydsl.kernels.integrations.sglang.method import Method, adopt

_logger = logging.getLogger("sglang.flydsl")


def install() -> None:
    HookRegistry.register(internals.MAKE_LAYER, _after_making_a_layer, HookType.AFTER)
    HookRegistry.register(internals.LOAD_MODEL, _after_loading, HookType.AFTER)
    HookRegistry.register(internals.SELECT_EXPERTS, routing.select_experts, HookType.AROUND)


def _after_making_a_layer(result: None, layer: Any, *arguments: Any, **named: Any) -> None:
    try:
        with SGLANG.reading():
            adopt(layer)
    except Unserved as refusal:
        layer.flydsl_refusal = str(refusal)


def _after_loading(result: Any, runner: Any, *arguments: Any, **named: Any) -> None:
    with SGLANG.reading():
        outcomes = []
        warm_ups: list[calls.Call] = []
        for block_name, block in runner.model.named_modules():
            for name, layer in block.named_children():
                if isinstance(layer, internals.FusedMoE):
                    outcome, layer_calls = _get_ready(layer, block, f"{block_name}.{name}")
                    outcomes.append(outcome)
                    warm_ups += layer_calls
        most_tokens = _most_tokens(runner)

    _logger.log(logging.INFO if warm_ups else logging.WARNING, "%s", report.summary(outcomes, "SGLang"))
    if warm_ups:
        with torch.no_grad():  # as SGLang runs the model, since a plan is for one mode
            fly.precompile(calls.together(warm_ups), most_tokens)


def _get_ready(layer: Any, block: Any, name: str) -> tuple[report.Outcome, list[calls.Call]]:
    """A layer's router is beside it, in the same block."""
    method = layer.quant_method
    if not isinstance(method, Method):
        refusal = getattr(layer, "flydsl_refusal", "the model has replaced its method")
        return report.Outcome(name, refusal=refusal), []
    method.process_weights_after_loading(layer)  # which some loaders leave out
    call = method.call
    routers = [routing.take_over(each, layer, call) for each in block.children() if isinstance(each, internals.TopK)]
    taken = [router for router in routers if router]
    return report.Outcome(name, call.experts.format, is_routed=bool(taken)), [call, *taken]


def _most_tokens(runner: Any) -> int:
    """Without chunks, a prompt is run whole. Under data-parallel attention, the experts get every rank's tokens."""
    schedule = internals.context.get_schedule()
    tokens: int = schedule.chunked_prefill_size or -1
    if tokens <= 0:
        tokens = max(schedule.max_prefill_tokens, runner.model_config.context_len)
    ranks: int = internals.context.get_parallel().attn_dp_size
    return ranks * max(tokens, schedule.max_running_requests or 0)
