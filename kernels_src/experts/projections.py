"""What the ways of running the experts share: their weights as kernels take them, and which routes count."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.formats.preshuffled import Matrices

FORMATS = {4: "mxfp4", 8: "fp8", 16: "bf16"}  # by the bits of a weight
_TYPES = {torch.bfloat16: fly.bf16, torch.float8_e4m3fn: fly.f8e4m3fn, torch.float8_e4m3fnuz: fly.f8e4m3fnuz}


class Stage(NamedTuple):
    """One of an expert's two products."""

    matrices: Matrices
    weights: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None


def stages_of(
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None,
    w2_scale: torch.Tensor | None,
    w1_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    interleaved: bool = False,
) -> tuple[Stage, Stage]:
    """Of preshuffled weights. Bytes are MXFP4."""
    dtype = _TYPES.get(w1.dtype, fly.f4e2m1)
    experts = len(w1)
    width = w2.shape[1]
    inner = w1.shape[1] // 2
    for name, scales in (("w1_scale", w1_scale), ("w2_scale", w2_scale)):
        if dtype is fly.f4e2m1 and scales is not None and scales.data_ptr() % 16:
            raise ValueError(f"{name} must start at a multiple of 16 bytes: clone it")
    return (
        Stage(Matrices(dtype, experts, 2, inner, width, interleaved), w1, w1_scale, w1_bias),
        Stage(Matrices(dtype, experts, 1, width, inner), w2, w2_scale, w2_bias),
    )


def local_expert(
    ids: fly.Tile, expert_map: fly.Tensor | None, experts: int, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """An expert that is safe to read for each id, and whether the route counts."""
    if expert_map is not None:
        ids = fly.load(expert_map, ids, other=-1, early=early)
    expert = fly.clamp(ids, 0, experts - 1)
    return expert, expert == ids


def check_reduction(reduction: str) -> None:
    if reduction not in ("auto", "ordered", "atomic"):
        raise ValueError(f"reduction must be 'auto', 'ordered' or 'atomic', got {reduction!r}")


def settled(reduction: str) -> str | None:
    """The reduction that a call must have, if it is not free to take the faster."""
    return "ordered" if torch.are_deterministic_algorithms_enabled() else None if reduction == "auto" else reduction
