"""Random experts in every format, each with the float64 matrices that it means, and a layer's result from those."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from references import kimi_k3

FP8 = torch.float8_e4m3fn
FORMULAS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class Layer(NamedTuple):
    given: dict  # the arguments of `prepare_experts`
    w1: torch.Tensor
    w2: torch.Tensor


def spread(scales, rows, depth, block):
    return scales.double().repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[:, :rows, :depth]


def random_matrix(form, experts, rows, depth, block=None, scale_type=torch.float32, extra=False):
    """Its tensors by their suffixes, and its values. `extra` asks for zero points, or a global scale."""
    size = depth**-0.5

    def scales(block, size, dtype):
        return ((torch.rand(experts, -(-rows // block[0]), -(-depth // block[1])) + 0.5) * size).to(dtype)

    if form in ("bf16", "f16"):
        weights = (torch.randn(experts, rows, depth) * size).to(torch.bfloat16 if form == "bf16" else torch.float16)
        return {"": weights}, weights.double()
    if form == "fp8":
        block = block or (128, 128)
        made = {"": (torch.randn(experts, rows, depth) * 60).to(FP8), "_scale": scales(block, size / 60, scale_type)}
        return made, made[""].double() * spread(made["_scale"].float(), rows, depth, block)
    made = {"": torch.randint(0, 256, (experts, rows, depth // 2), dtype=torch.uint8)}
    if form == "mxfp4":
        made["_scale"] = torch.randint(120, 124, (experts, rows, depth // 32), dtype=torch.uint8)
        return made, kimi_k3.dequantize(made[""], made["_scale"])
    if form == "nvfp4":
        made["_scale"] = scales((1, 16), 298 if extra else size / 3, FP8)
        values = kimi_k3.fp4_values(made[""]) * spread(made["_scale"], rows, depth, (1, 16))
        if extra:
            made["_global_scale"] = (torch.rand(experts) + 0.5) * size / 900
            values *= made["_global_scale"][:, None, None]
        return made, values
    block = block or (1, 32)
    made["_scale"] = scales(block, size / 5, scale_type)
    codes = torch.stack([made[""] % 16, made[""] // 16], -1).flatten(-2).double()
    if extra:
        made["_zero"] = torch.randint(0, 16, made["_scale"].shape, dtype=torch.uint8)
    zeros = spread(made["_zero"], rows, depth, block) if extra else 8
    return made, (codes - zeros) * spread(made["_scale"], rows, depth, block)


def random_layer(form, experts, width, inner, gated=True, biases=False, **options):
    """The gate and the up projection are quantised each on its own, as in checkpoints."""
    parts = [random_matrix(form, experts, inner, width, **options) for _ in range(1 + gated)]
    down, w2 = random_matrix(form, experts, width, inner, **options)
    given = {f"w2{suffix}": tensor for suffix, tensor in down.items()}
    for suffix in down:
        join = torch.stack if suffix == "_global_scale" else torch.cat
        given[f"w1{suffix}"] = join([made[suffix] for made, _ in parts], 1)
    if biases:
        given |= {"w1_bias": torch.randn(experts, len(parts) * inner), "w2_bias": torch.randn(experts, width).half()}
    return Layer(given, torch.cat([values for _, values in parts], 1), w2)


def through_fp8(x):
    return kimi_k3.through_fp8_blocks(F.pad(x, (0, -x.shape[-1] % 128)), FP8)[..., : x.shape[-1]]


def outputs(layer, expert, x, activation="silu", dtype=None):
    """One expert's, for each token. With a `dtype`, x is float64, and what an FP8 x with its scales means."""
    is_fp8 = layer.given["w1"].dtype is FP8

    def product(inputs, name):
        bias = layer.given.get(f"{name}_bias")
        return inputs.double() @ getattr(layer, name)[expert].T + (0 if bias is None else bias[expert].double())

    inputs = x
    if dtype is None and is_fp8:
        inputs = through_fp8(x)
    if dtype is not None and not is_fp8:
        inputs = x.to(dtype)
    gate, *up = product(inputs, "w1").split(layer.w2.shape[2], -1)
    hidden = math.prod(up, start=FORMULAS[activation](gate)).to(dtype or x.dtype)
    return product(through_fp8(hidden) if is_fp8 else hidden, "w2")


def routes(layer, x, weights, ids, activation="silu", dtype=None):
    """Each route's weighted result, [tokens, choices, width]."""
    results = torch.zeros(*ids.shape, x.shape[1], dtype=torch.float64)
    for expert in range(len(layer.w1)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        if len(tokens):
            own = outputs(layer, expert, x[tokens], activation, dtype)
            results[tokens, choices] = own * weights[tokens, choices, None]
    return results
