"""`fused_moe` as an experts implementation of Hugging Face transformers 5. See `docs/layer.md`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from flydsl.kernels.activations import Activation, SiLU, SwiGLU
from flydsl.kernels.experts.moe import fused_moe
from flydsl.kernels.experts.prepared import PreparedExperts, prepare_experts

__all__ = ["register"]

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_SILU = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


class _Repacked(NamedTuple):
    identities: list[Any]  # of the module's weights, when they were repacked
    experts: PreparedExperts


_repacked: weakref.WeakKeyDictionary[torch.nn.Module, _Repacked] = weakref.WeakKeyDictionary()


def register() -> None:
    """Makes `experts_implementation="flydsl"` available to every transformers model."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError("the adapter needs transformers 5: pip install 'flydsl-tiles[transformers]'") from error
    ExpertsInterface.register("flydsl", _forward)


def _full_name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', definition)}"


def _activation(module: Any) -> Activation:
    """A gate is known by the function that computes it, so a subclass with its own is not mistaken for its base."""
    gate = _full_name(module._apply_gate)
    if not getattr(module, "has_gate", True):
        reason = "they have no gate"
    elif getattr(module, "has_post_expert_norm", False):
        reason = "they normalise each expert's output"
    elif gate == _GPT_OSS_GATE:
        return SwiGLU(module.alpha, module.limit)
    elif gate != _DEFAULT_GATE:
        reason = f"their gating is {gate}"
    elif _full_name(type(module.act_fn)) not in _SILU:
        reason = f"their gate's activation is {module.act_fn}"
    else:
        return SiLU()
    raise NotImplementedError(
        f"flydsl cannot run {type(module).__name__}: {reason}. It knows gated SiLU and gpt-oss's SwiGLU: "
        "choose another experts_implementation"
    )


def _identity(weight: torch.Tensor) -> tuple[Any, ...]:
    """An address alone would not do: it is handed out again once it is free."""
    storage = StorageWeakRef(weight.untyped_storage())  # type: ignore[no-untyped-call]
    writes = 0 if weight.is_inference() else weight._version
    return storage, weight.data_ptr(), writes


def _repack(module: Any, alternating: bool) -> PreparedExperts:
    w1 = module.gate_up_proj.detach()
    w2 = module.down_proj.detach()
    if module.is_transposed:
        w1 = w1.mT
        w2 = w2.mT
    w1_bias = module.gate_up_proj_bias if module.has_bias else None
    w2_bias = module.down_proj_bias if module.has_bias else None
    return prepare_experts(w1, w2, w1_bias=w1_bias, w2_bias=w2_bias, alternating=alternating)


def _experts(module: Any, alternating: bool) -> PreparedExperts:
    """Repacks the module's weights on first use, and again once they have been changed, replaced or moved."""
    weights = [module.gate_up_proj, module.down_proj]
    if module.has_bias:
        weights += [module.gate_up_proj_bias, module.down_proj_bias]
    dtype = weights[0].dtype
    if dtype != torch.bfloat16:
        raise TypeError(f"flydsl runs {type(module).__name__} in torch.bfloat16, but its weights are {dtype}")
    identities = [_identity(weight) for weight in weights]
    if module not in _repacked or _repacked[module].identities != identities:
        _repacked.pop(module, None)  # so that the old copy is freed before the new one is made
        _repacked[module] = _Repacked(identities, _repack(module, alternating))
    return _repacked[module].experts


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave the experts out in silence."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise NotImplementedError("flydsl's experts have no gradient: choose another experts_implementation")


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled graph would not notice new weights
def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    activation = _activation(module)
    if module.training and torch.is_grad_enabled():
        raise NotImplementedError("flydsl's experts have no gradient: call model.eval(), or use torch.no_grad()")
    experts = _experts(module, alternating=isinstance(activation, SwiGLU))  # as gpt-oss stores its rows
    run = functools.partial(fused_moe, hidden_states, experts, top_k_weights, top_k_index, activation=activation)
    out: torch.Tensor = _WithoutGradient.apply(run, hidden_states, top_k_weights, *module.parameters())  # type: ignore[no-untyped-call]
    return out
