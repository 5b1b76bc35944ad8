"""Which of SGLang's layers the kernels can run. Each function raises `Unserved` with the reason if they cannot."""

from __future__ import annotations

from typing import Any

from flydsl.kernels.activations import GELU, Activation, ReLU2, SiLU, SiTU, SwiGLU
from flydsl.kernels.formats import fp8
from flydsl.kernels.integrations import calls, packings, refusals
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.packings import Packing
from flydsl.kernels.integrations.sglang import internals

# The others change how weights are loaded, or what the router and the dispatcher hand over.
_BACKENDS = "auto", "triton", "marlin", "deep_gemm"
# By the exact name of the layer's scheme, or of its method if it has none.
_PACKINGS = {
    "UnquantizedFusedMoEMethod": packings.PLAIN,
    "Fp8MoEMethod": packings.PLAIN,
    "Mxfp4MoEMethod": packings.PLAIN,
    "ModelOptFp8MoEMethod": packings.PLAIN,
    "ModelOptNvFp4FusedMoEMethod": packings.PLAIN,
    "AWQMoEScheme": packings.AWQ,
    "GPTQMarlinMoEScheme": packings.TRANSPOSED_INT4,
    "MoeWNA16Method": packings.PAIRED_ZEROS,
    "CompressedTensorsWNA16MoE": packings.TRANSPOSED_INT4,
    "CompressedTensorsWNA16TritonMoE": packings.TRANSPOSED_INT4,
    "CompressedTensorsW8A8Fp8MoE": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW4A16Nvfp4MoE": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW4A16Mxfp4MoE": packings.COMPRESSED_TENSORS,
}


def scheme_of(layer: Any) -> Any:
    """What made the layer's parameters."""
    return getattr(layer, "scheme", None) or layer.quant_method


def check_layer(layer: Any) -> None:
    config = layer.moe_runner_config
    execution = internals.context.get_exec()
    all_to_all = internals.all_to_all_backend()
    for backend in filter(None, (internals.chosen_backend(), layer.runner_backend)):
        if backend.value not in _BACKENDS:
            raise Unserved(f"it is set up for {backend.value}: pass --moe-runner-backend triton")
    reasons = {
        f"tokens reach it through {all_to_all.value}": not all_to_all.is_none(),
        f"{type(layer).__name__} is a layer of the model's own": type(layer) is not internals.FusedMoE,
        "SGLANG_USE_AITER asks for aiter": internals.is_set("SGLANG_USE_AITER"),
        "it may have LoRA adapters": internals.context.get_lora().enable_lora,
        "the model works on each route's result": config.no_combine,
        "results must not depend on the batch": execution.deterministic.enable_deterministic_inference,
        "weights are offloaded": execution.offload.cpu_offload_gb > 0 or execution.offload.offload_group_size > 0,
        "weights are shared between ranks": internals.context.get_parallel().dwdp_size > 1,
        "the weights come laid out for another kernel": internals.context.get_model().load_format
        in ("sharded_state", "remote", "remote_instance", "flash_rl"),
        "a block of scales spans its gate and up rows": layer.allow_fp8_blockwise_tail
        and config.intermediate_size_per_partition % fp8.BLOCK,
        "it scales the input of several routes": config.apply_router_weight_on_input and config.top_k != 1,
    }
    refusals.raise_first(reasons)
    calls.check_model(config.params_dtype, next(layer.parameters()).device)


def packing_of(layer: Any) -> Packing:
    scheme = scheme_of(layer)
    name = type(scheme).__name__
    if name not in _PACKINGS:
        raise Unserved(f"the kernels do not have {name}'s format")
    config = getattr(scheme, "quant_config", None)
    bits = getattr(scheme, "num_bits", None) or getattr(config, "weight_bits", 4)
    refusals.check_integer_bits(bits)
    if getattr(config, "desc_act", False) or getattr(scheme, "actorder", None) not in (None, "static"):
        raise Unserved("its groups of weights are reordered")
    if name == "GPTQMarlinMoEScheme" and not scheme.quant_config.is_sym:
        raise Unserved("its GPTQ weights are not symmetric")
    if not getattr(scheme, "sym", True):
        raise Unserved("SGLang does not load zero points as compressed-tensors stores them")
    if not all(getattr(config, f"is_checkpoint_{kind}_serialized", True) for kind in _checkpoint_kinds(name)):
        raise Unserved("it is quantised as it loads")
    refusals.check_scale_block(getattr(scheme, "weight_block_size", None))
    return _PACKINGS[name]


def _checkpoint_kinds(name: str) -> list[str]:
    return [kind for kind in ("fp8", "nvfp4") if kind in name.lower()]


def activation_of(config: Any) -> Activation:
    alpha = config.gemm1_alpha
    limit = config.gemm1_clamp_limit
    is_plain = alpha is None and limit is None
    match config.activation:
        case "silu" | "silu_rounded" if is_plain:
            return SiLU(config.swiglu_limit)
        case "silu" if alpha is not None and config.gemm1_beta in (None, 1):
            return SwiGLU(alpha, limit)
        case "situ" if limit is not None:
            return SiTU(alpha or SiTU.beta, limit)
        case "gelu" | "gelu_tanh" if is_plain:
            return GELU(tanh=config.activation == "gelu_tanh")
        case "relu2" if is_plain and not config.is_gated:
            return ReLU2()
    raise Unserved(f"the kernels do not have its activation, {config.activation}, with its settings")
