"""Random experts in each format, as a checkpoint has them, and their results in float64."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from models import Model
from torch.nn import functional

import flydsl as fly

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references.kimi_k3 import e8m0_values, fp4_values, silu, situ, swiglu, through_fp8_blocks

FP8 = torch.float8_e4m3fn
BLOCK = 128  # of FP8 weights that share a scale, along either axis
_FORMULAS = {
    "silu": silu,
    "limited_silu": partial(silu, limit=10),
    "swiglu": swiglu,
    "situ": situ,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: gate.relu().square() * up,
}


class Projection(NamedTuple):
    format: str
    parts: int
    weights: torch.Tensor
    scales: torch.Tensor | None = None

    @property
    def expert_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in (self.weights, self.scales) if tensor is not None)

    def matrix(self, expert: int) -> torch.Tensor:
        weights = self.weights[expert]
        if self.scales is None:
            return weights.double()
        scales = e8m0_values(self.scales[expert]) if self.format == "mxfp4" else self.scales[expert].double()
        if self.format == "fp8":
            scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1).unflatten(0, (self.parts, -1))
            return weights.double() * scales[:, : len(weights) // self.parts, : weights.shape[1]].flatten(0, 1)
        if self.format == "int4":
            values = torch.stack([weights & 15, weights >> 4], -1).flatten(1).double() - 8
        else:
            values = fp4_values(weights)
        return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)


class Layer(NamedTuple):
    gate_up: Projection
    down: Projection

    @property
    def expert_bytes(self) -> int:
        return self.gate_up.expert_bytes + self.down.expert_bytes


def _random_projection(model: Model, parts: int, rows: int, depth: int) -> Projection:
    """Its results are about as large as its inputs."""
    experts = model.experts

    def normal(factor: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([(torch.randn(parts * rows, depth) * factor).to(dtype) for _ in range(experts)])

    if model.format in ("bf16", "f16"):
        return Projection(model.format, parts, normal(depth**-0.5, getattr(torch, model.dtype)))
    if model.format == "fp8":
        scales = (torch.rand(experts, parts * fly.cdiv(rows, BLOCK), fly.cdiv(depth, BLOCK)) + 0.5) / 60 / depth**0.5
        return Projection(model.format, parts, normal(60, FP8), scales)
    codes = torch.randint(256, (experts, parts * rows, depth // 2), dtype=torch.uint8)
    scales = (torch.rand(experts, parts * rows, depth // model.shared) + 0.5) / 4 / depth**0.5
    if model.format == "mxfp4":
        return Projection(model.format, parts, codes, (scales.log2().round() + 127).byte())
    return Projection(model.format, parts, codes, scales.to(FP8 if model.format == "nvfp4" else torch.bfloat16))


def random_layer(model: Model) -> Layer:
    gate_up = _random_projection(model, 2 if model.gated else 1, model.inner, model.width)
    return Layer(gate_up, _random_projection(model, 1, model.width, model.inner))


def _through_fp8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return through_fp8_blocks(functional.pad(x, (0, -len(x) % BLOCK)), dtype)[: len(x)]


def expected(model: Model, layer: Layer, inputs: Sequence[torch.Tensor], fp8: torch.dtype = FP8) -> torch.Tensor:
    """For tokens, their routes' weights and their ids. FP8 experts have their inputs quantised to the type `fp8`."""

    def product(projection: Projection, expert: int, x: torch.Tensor) -> torch.Tensor:
        return projection.matrix(expert) @ (_through_fp8(x, fp8) if model.format == "fp8" else x.double())

    def output(expert: int, x: torch.Tensor) -> torch.Tensor:
        gate, *up = product(layer.gate_up, expert, x).split(model.inner)
        hidden = _FORMULAS[model.activation](gate, up[0] if up else torch.ones_like(gate))
        return product(layer.down, expert, hidden.to(x.dtype))

    return torch.stack(
        [weights.double() @ torch.stack([output(each, x) for each in ids.tolist()]) for x, weights, ids in zip(*inputs)]
    )
