"""What the ways of running the experts share: their weights as kernels take them, and which routes count."""

from __future__ import annotations

import functools
from typing import Generic, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.preshuffled import Matrices
from flydsl.kernels.routing.routes import AnyTensor

_FORMATS = {4: "mxfp4", 8: "fp8", 16: "bf16"}  # by the bits of a weight
_TYPES = {torch.bfloat16: fly.bf16, **fp8.TYPES}  # any other holds MXFP4


class Weights(NamedTuple):
    """A layer's preshuffled tensors, as the ops take them. w1 is gate_up's, and w2 is down's."""

    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None
    w2_scale: torch.Tensor | None
    w1_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None


class Projection(NamedTuple, Generic[AnyTensor]):
    """One of an expert's two products, for all the experts."""

    matrices: Matrices
    weights: AnyTensor
    scales: AnyTensor | None
    bias: AnyTensor | None


class Experts(NamedTuple):
    gate_up: Projection[torch.Tensor]
    down: Projection[torch.Tensor]
    activation: Activation

    @property
    def number(self) -> int:
        return self.gate_up.matrices.experts

    @property
    def format(self) -> str:
        return _FORMATS[self.gate_up.matrices.dtype.bits]


@functools.lru_cache(maxsize=256)
def _matrices(dtype: fly.DType, experts: int, width: int, inner: int, interleaved: bool) -> tuple[Matrices, Matrices]:
    gate_up = Matrices(dtype, experts, parts=2, rows=inner, depth=width, interleaved=interleaved)
    down = Matrices(dtype, experts, parts=1, rows=width, depth=inner)
    return gate_up, down


def experts_of(weights: Weights, activation: Activation, *, interleaved: bool = False) -> Experts:
    w1, w2, w1_scale, w2_scale, w1_bias, w2_bias = weights
    dtype = _TYPES.get(w1.dtype, fly.f4e2m1)
    if dtype is fly.f4e2m1:
        _check_aligned("w1_scale", w1_scale)
        _check_aligned("w2_scale", w2_scale)
    experts, w1_rows, _ = w1.shape
    gate_up, down = _matrices(dtype, experts, w2.shape[1], w1_rows // 2, interleaved)
    return Experts(Projection(gate_up, w1, w1_scale, w1_bias), Projection(down, w2, w2_scale, w2_bias), activation)


def _check_aligned(name: str, scales: torch.Tensor | None) -> None:
    if scales is not None and scales.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes: clone it")


def local_expert(
    ids: fly.Tile, expert_map: fly.Tensor | None, experts: int, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """An expert that is safe to read for each id, and whether the route is kept."""
    if expert_map is not None:
        ids = fly.load(expert_map, ids, other=-1, early=early)
    expert = fly.clamp(ids, 0, experts - 1)
    return expert, expert == ids


def check_reduction(reduction: str) -> None:
    if reduction not in ("auto", "ordered", "atomic"):
        raise ValueError(f"reduction must be 'auto', 'ordered' or 'atomic', got {reduction!r}")


def required_reduction(asked: str) -> str | None:
    """The reduction that a call must have, or None if it is free to take the faster."""
    if torch.are_deterministic_algorithms_enabled():
        return "ordered"
    return None if asked == "auto" else asked
