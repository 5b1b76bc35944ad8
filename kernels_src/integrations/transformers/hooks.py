"""Joins transformers where a model is made, loaded, switched to other experts, and saved."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from flydsl.kernels.integrations.transformers import internals, quantized, weights
from flydsl.kernels.integrations.transformers.forward import NAME, checked_activation, forward, wrong_type
from flydsl.kernels.integrations.transformers.internals import Model

_QUANTIZERS = "fp8", "mxfp4", "compressed-tensors"
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


def install() -> None:
    internals.FP8Registry.register(NAME, forward)
    internals.modeling.get_hf_quantizer = _choose_quantizer
    Model.post_init = _post_init
    Model._finalize_model_loading = staticmethod(_finish_loading)
    Model.set_experts_implementation = _switch
    Model.save_pretrained = _save


def _is_chosen(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == NAME


def _served(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if weights.is_experts(each) and _is_chosen(each.config)}


def _check(model: Any) -> None:
    """A type is only warned of, as the model may yet be converted."""
    for module in _served(model).values():
        checked_activation(module)
        if problem := wrong_type(module):
            warnings.warn(f"{problem}: pass dtype= as the model loads", RuntimeWarning, stacklevel=1)


def _warn_if_never_called(model: Any) -> None:
    if not any(map(weights.is_experts, model.modules())):
        message = f"flydsl will never be called: no experts of {model.config.model_type} use experts_implementation"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.wraps(internals.post_init)
def _post_init(model: Any) -> None:
    internals.post_init(model)
    _check(model)
    # A part of a larger model, such as its vision tower, has no experts to begin with.
    could_have_experts = model.can_generate() or any(getattr(model.config, name, None) for name in _EXPERT_COUNTS)
    if _is_chosen(model.config) and could_have_experts:
        _warn_if_never_called(model)


def _asks_to_expand(quantization: Any) -> bool:
    settings = quantization if isinstance(quantization, dict) else getattr(quantization, "__dict__", {})
    return bool(settings.get("dequantize"))


@functools.wraps(internals.choose_quantizer)
def _choose_quantizer(config: Any, quantization_config: Any, *arguments: Any, **named: Any) -> Any:
    stored = getattr(config, "quantization_config", None)
    is_wanted = any(map(_is_chosen, (config, config.get_text_config(decoder=True))))
    if not is_wanted or _asks_to_expand(quantization_config) or _asks_to_expand(stored):
        return internals.choose_quantizer(config, quantization_config, *arguments, **named)
    if isinstance(stored, dict) and stored.get("quant_method") == "mxfp4":
        # Or it would replace the experts by a module that bypasses the registry. It quantises nothing else.
        quantization_config = internals.Mxfp4Config(dequantize=True)

    quantizer, *others = internals.choose_quantizer(config, quantization_config, *arguments, **named)
    if quantizer is not None and quantizer.pre_quantized and quantizer.quantization_config.quant_method in _QUANTIZERS:
        _extend(quantizer)
    return quantizer, *others


def _extend(quantizer: Any) -> None:
    def before_loading(model: Any, **named: Any) -> None:
        del quantizer._process_model_before_weight_loading  # as the model keeps the quantiser, and may be pickled
        quantizer._process_model_before_weight_loading(model, **named)
        quantized.keep_quantized(model, _served(model), named.get("checkpoint_files") or [])

    quantizer._process_model_before_weight_loading = before_loading


@functools.wraps(internals.finish_loading)
def _finish_loading(model: Any, load_config: Any, loading_info: Any) -> Any:
    served = _served(model)
    for name in sorted(loading_info.missing_and_mismatched()):
        module = served.get(name.rpartition(".")[0])
        if module is not None and quantized.is_held(module):
            raise ValueError(f"the checkpoint has no {name} of the right shape, which flydsl's quantised experts need")
    result = internals.finish_loading(model, load_config, loading_info)
    for module in served.values():
        checked_activation(module)
        if not wrong_type(module):
            weights.settle(module)
    return result


@functools.wraps(internals.switch)
def _switch(model: Any, experts_implementation: Any) -> None:
    before = _served(model)
    internals.switch(model, experts_implementation)
    for module in before.values():
        if not _is_chosen(module.config) and quantized.is_held(module):
            quantized.release(module)
    _check(model)
    if experts_implementation == NAME:
        _warn_if_never_called(model)


@functools.wraps(internals.save)
def _save(model: Any, *arguments: Any, **named: Any) -> Any:
    held = [module for module in _served(model).values() if quantized.is_held(module)]
    if held:
        warnings.warn(
            "flydsl gives up these quantised experts, so that they can be saved", RuntimeWarning, stacklevel=2
        )
    for module in held:
        quantized.release(module)
    return internals.save(model, *arguments, **named)
