"""Small MoE models with random weights, written to disk as each quantising tool would write them.

Only the routed experts are quantised, as the engines' kernels for other layers need a GPU.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from references.experts import random_matrix
from safetensors.torch import load_file, save_file

WIDTH = 128
SIZES = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 1,  # so that rounding cannot change a later layer's routes
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 192, "layer_types": ["full_attention"]},
    # With a shared expert, and a router that has groups, a bias and a scale.
    "glm4_moe": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
    },
}
DENSE = ["lm_head", "model.layers.0.mlp.gate", *(f"model.layers.0.self_attn.{each}_proj" for each in "qkvo")]
GROUP = 64


def matrix(form, shape, **options):
    tensors, values = random_matrix(form, 1, *shape, **options)
    return {role: each[0] for role, each in tensors.items()}, values[0]


def words(values, axis, order=range(8)):
    """Nibble i of a word holds value `order[i]` of eight neighbours along the axis."""
    eights = values.long().movedim(axis, -1).unflatten(-1, (-1, 8))
    return sum(eights[..., value] << 4 * place for place, value in enumerate(order)).int().movedim(-1, axis)


def int4(shape, has_zeros):
    made, values = matrix("int4", shape, block=(1, GROUP), scale_type=torch.bfloat16, extra=has_zeros)
    codes = torch.stack([made[""] % 16, made[""] // 16], -1).flatten(-2)
    return codes, made.get("_zero"), made["_scale"], values


# Each takes a linear layer's shape, and returns its tensors by name, and the weights that they mean.


def fp8_blocks(shape):
    made, values = matrix("fp8", shape)
    return {"weight": made[""], "weight_scale_inv": made["_scale"]}, values


def fp8_tensor(shape):
    made, values = matrix("fp8", shape, block=shape)
    return {"weight": made[""], "weight_scale": made["_scale"].reshape(()), "input_scale": torch.tensor(0.01)}, values


def deepseek_fp4(shape):
    made, values = matrix("mxfp4", shape)
    return {"weight": made[""].view(torch.int8), "scale": (made["_scale"] + 1).view(torch.float8_e8m0fnu)}, 2 * values


def awq(shape):
    codes, zeros, scales, values = int4(shape, has_zeros=True)
    qweight, qzeros = (words(each.T, -1, order=[0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(shape):
    codes, _, scales, values = int4(shape, has_zeros=False)
    zeros = words(torch.full(scales.T.shape, 7), -1)
    groups = torch.arange(shape[1]).int() // GROUP
    return {"qweight": words(codes.T, 0), "qzeros": zeros, "scales": scales.T, "g_idx": groups}, values


def modelopt_nvfp4(shape):
    made, values = matrix("nvfp4", shape, extra=True)
    scales = {"weight_scale": made["_scale"], "weight_scale_2": made["_global_scale"]}
    return {"weight": made[""], **scales, "input_scale": torch.tensor(0.01)}, values


def compressed_fp8(shape):
    made, values = matrix("fp8", shape, block=(1, shape[1]), scale_type=torch.bfloat16)
    return {"weight": made[""], "weight_scale": made["_scale"]}, values


def compressed_int4(shape, has_zeros=False):
    codes, zeros, scales, values = int4(shape, has_zeros)
    tensors = {"weight_packed": words(codes, -1), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors | ({"weight_zero_point": words(zeros, 0)} if has_zeros else {}), values


def compressed_int8(shape):
    codes = torch.randint(0, 256, shape, dtype=torch.uint8)
    scales = torch.full((shape[0], shape[1] // GROUP), 2.0**-10).bfloat16()
    tensors = {"weight_packed": codes.view(torch.int32), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors, (codes.double() - 128) * 2.0**-10


def compressed_nvfp4(shape):
    made, values = matrix("nvfp4", shape, extra=True)
    scales = {"weight_scale": made["_scale"], "weight_global_scale": 1 / made["_global_scale"].reshape(1)}
    return {"weight_packed": made[""], **scales}, values


def compressed_mxfp4(shape):
    made, values = matrix("mxfp4", shape)
    return {"weight_packed": made[""], "weight_scale": made["_scale"] + 1}, 2 * values


def compressed(form, activations=None, **weights):
    scheme = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme | {"format": form}},
        "ignore": DENSE,
    }


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": DENSE, **more}


class Format(NamedTuple):
    kernels: str | None  # which of the kernels' formats serves it
    write: object = None
    config: dict | None = None


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
_FP4 = {"num_bits": 4, "type": "float"}
_FP8 = {"quant_method": "fp8", "modules_to_not_convert": DENSE}
_BLOCKS = _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
FORMATS = {
    "bf16": Format("bf16"),
    "f16": Format("f16"),
    "mxfp4": Format("mxfp4", config={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
    "fp8_blocks": Format("fp8", fp8_blocks, _BLOCKS),
    "deepseek_fp4": Format("mxfp4", deepseek_fp4, _BLOCKS | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}),
    "fp8_tensor": Format("fp8", fp8_tensor, _FP8 | {"activation_scheme": "static"}),
    "awq": Format("int4", awq, _AWQ | {"modules_to_not_convert": DENSE}),
    "gptq": Format("int4", gptq, _GPTQ | {"dynamic": {r"-:.*(self_attn|mlp\.gate$|lm_head).*": {}}}),
    "modelopt_fp8": Format("fp8", fp8_tensor, modelopt("FP8")),
    "modelopt_nvfp4": Format("nvfp4", modelopt_nvfp4, modelopt("NVFP4", group_size=16)),
    "compressed_fp8": Format(
        "fp8",
        compressed_fp8,
        compressed("float-quantized", _FP8_TOKENS, num_bits=8, type="float", strategy="channel"),
    ),
    "compressed_int4": Format("int4", compressed_int4, compressed("pack-quantized", **_INT4)),
    "compressed_int4_zeros": Format(
        "int4", lambda shape: compressed_int4(shape, True), compressed("pack-quantized", **_INT4, symmetric=False)
    ),
    "compressed_nvfp4": Format(
        "nvfp4", compressed_nvfp4, compressed("nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16)
    ),
    "compressed_mxfp4": Format(
        "mxfp4",
        compressed_mxfp4,
        compressed("mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32, scale_dtype="torch.uint8"),
    ),
    "compressed_int8": Format(None, compressed_int8, compressed("pack-quantized", **_INT4 | {"num_bits": 8})),
}


def random_model(family, dtype=torch.bfloat16, implementation="eager", **changes):
    """Its experts are large enough to decide the logits, and its router is seldom near a tie."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation=implementation)
    for name, tensor in model.state_dict().items():
        if "sinks" in name:  # which the engines' attention on a CPU does not have
            tensor.fill_(-100)
        elif "embed_tokens" in name or "bias" in name:
            tensor.normal_(std=0.3)
        elif "mlp" in name or "lm_head" in name:
            tensor.normal_(std=WIDTH**-0.5)
    return model.eval()


def _quantize_gpt_oss(name, stored, meant):
    experts, depth, rows = stored.pop(name).shape
    made, values = random_matrix("mxfp4", experts, rows, depth)
    stored |= {f"{name}_blocks": made[""].unflatten(-1, (-1, 16)), f"{name}_scales": made["_scale"] + 1}
    meant[name] = 2 * values.mT


class Checkpoint(NamedTuple):
    folder: Path
    reference: torch.nn.Module  # the same model in f32
    format: str | None

    def error(self, prompt, generated, top):
        """The largest in the log-probabilities that an engine gave: for each step, some of them by token."""
        with torch.no_grad():
            logits = self.reference(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1]
        assert len(top) == len(logits) > 0
        expected = logits.log_softmax(-1)
        return max(abs(value - expected[step, token]) for step, row in enumerate(top) for token, value in row.items())

    @property
    def tolerance(self):
        """FP8 experts round their inputs to FP8 too. Leaving the experts out is an error of about 1."""
        return 0.12 if self.format == "fp8" else 0.05


def write(folder, form, family=None, seed=0, **changes):
    torch.manual_seed(seed)
    family = family or ("gpt_oss" if form == "mxfp4" else "qwen3_moe")
    kernels, write_linear, quantization = FORMATS[form]
    model = random_model(family, torch.float16 if form == "f16" else torch.bfloat16, **changes)
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    meant = dict(stored)
    for name in list(stored):
        if form == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            _quantize_gpt_oss(name, stored, meant)
        elif write_linear and re.search(r"experts\.\d+\.", name):
            tensors, meant[name] = write_linear(tuple(stored.pop(name).shape))
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
    save_file({name: each.contiguous().clone() for name, each in stored.items()}, folder / "model.safetensors")
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))

    meant = {name: each.float() for name, each in meant.items()}
    reference = type(model).from_pretrained(None, config=model.config, state_dict=meant, dtype=torch.float32)
    return Checkpoint(folder, reference, kernels)
