"""Which of vLLM's layers the kernels can run. Each function raises `Unserved` with the reason if they cannot."""

from __future__ import annotations

from typing import Any

from flydsl.kernels.activations import GELU, Activation, ReLU2, SiLU, SiTU, SwiGLU
from flydsl.kernels.integrations import calls, packings, refusals
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.packings import Packing
from flydsl.kernels.integrations.vllm import internals

# Classes go by their exact names, as a subclass is there to do something else.
_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
_PACKINGS = {
    "UnquantizedFusedMoEMethod": packings.PLAIN,
    "Fp8MoEMethod": packings.PLAIN,
    "GptOssMxfp4MoEMethod": packings.PLAIN,
    "Mxfp4MoEMethod": packings.PLAIN,
    "PackedMxfp4MoEMethod": packings.PLAIN,
    "ModelOptFp8MoEMethod": packings.PLAIN,
    "ModelOptNvFp4FusedMoE": packings.PLAIN,
    "AutoAWQMoEMethod": packings.AWQ,
    "AutoGPTQMoEMethod": packings.TRANSPOSED_INT4,
    "MoeWNA16Method": packings.PAIRED_ZEROS,
    "CompressedTensorsWNA16MoEMethod": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW8A8Fp8MoEMethod": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW4A4Nvfp4MoEMethod": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW4A4Mxfp4MoEMethod": packings.COMPRESSED_TENSORS,
    "CompressedTensorsW4A8Mxfp4MoEMethod": packings.COMPRESSED_TENSORS,
}


def check_layer(layer: Any) -> None:
    config = internals.current_config()
    moe = layer.moe_config
    offload = config.offload_config
    reasons = {
        f"{type(layer).__name__} is a layer of the model's own": type(layer).__name__ not in _LAYERS,
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        "VLLM_ROCM_USE_AITER asks for aiter": moe.rocm_aiter_fmoe_enabled,
        "it may have LoRA adapters": moe.is_lora_enabled,
        "experts may move between ranks": moe.moe_parallel_config.enable_eplb
        or config.parallel_config.enable_elastic_ep,
        "the kernel is expected to do the all-to-all": moe.use_passthrough_all2all,
        "results must not depend on the batch": internals.envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "the weights come laid out for another kernel": internals.is_preprocessed()
        or "sharded" in config.load_config.load_format,
    }
    refusals.raise_first(reasons)
    calls.check_model(moe.in_dtype, moe.device)


def packing_of(method: Any) -> Packing:
    name = type(method).__name__
    if name not in _PACKINGS:
        raise Unserved(f"the kernels do not have {name}'s format")
    config = getattr(method, "quant_config", None)
    bits = getattr(config, "weight_bits", None) or getattr(method, "num_bits", 4)
    refusals.check_integer_bits(bits)
    if name == "AutoGPTQMoEMethod" and not method.quant_config.is_sym:
        raise Unserved("its GPTQ weights are not symmetric")
    if getattr(config, "weight_scale_encoding", None):
        raise Unserved("its scales are compressed")
    refusals.check_scale_block(getattr(method, "weight_block_size", None))
    return _PACKINGS[name]


def activation_of(moe: Any) -> Activation:
    name = moe.activation.value
    limit = moe.swiglu_limit
    match name.removesuffix("_no_mul"):
        case "silu":
            return SiLU(limit)
        case "gelu" | "gelu_tanh" if limit is None:
            return GELU(tanh="tanh" in name)
        case "relu2" if name.endswith("_no_mul") and limit is None:
            return ReLU2()
        case "swigluoai" if moe.swiglu_beta in (None, 1):
            return SwiGLU(moe.swiglu_alpha or SwiGLU.alpha, limit or SwiGLU.limit)
        case "swigluoai_uninterleave" if moe.swiglu_beta == 1:
            return SwiGLU(moe.swiglu_alpha or 1.0, limit)
        case "situ" if (moe.activation_situ_linear_beta or 0) > 0:
            return SiTU(moe.activation_situ_beta, moe.activation_situ_linear_beta)
    raise Unserved(f"the kernels do not have its activation, {name}, with its settings")
