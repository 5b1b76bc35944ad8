"""What the ways of running the experts share: their weights as kernels take them, and which routes count."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.formats import catalogue
from flydsl.kernels.formats.catalogue import ALTERNATING, PLAIN, Format
from flydsl.kernels.formats.matrices import Matrices, Projection
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED

REDUCTIONS = "auto", "ordered", "atomic"

_LAYOUT_OF_W2 = {INTERLEAVED: SEPARATED, ALTERNATING: PLAIN}  # where it is not w1's


class Weights(NamedTuple):
    """A layer's prepared tensors, as the ops take them. w1 is gate_up's, and w2 is down's."""

    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None
    w2_scale: torch.Tensor | None
    w1_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    w1_zero: torch.Tensor | None = None
    w2_zero: torch.Tensor | None = None
    w1_global_scale: torch.Tensor | None = None
    w2_global_scale: torch.Tensor | None = None


class Experts(NamedTuple):
    gate_up: Projection[torch.Tensor]
    down: Projection[torch.Tensor]
    activation: Activation

    @property
    def number(self) -> int:
        return self.down.matrices.experts

    @property
    def format(self) -> str:
        return self.down.matrices.format

    @property
    def width(self) -> int:
        return self.down.matrices.rows

    @property
    def inner(self) -> int:
        return self.down.matrices.depth

    @property
    def is_gated(self) -> bool:
        matrices = self.gate_up.matrices
        return matrices.parts * matrices.rows > self.inner


class Result(NamedTuple):
    out: torch.Tensor  # [tokens, width], or with an axis for the choices or the experts
    scale: float = 1.0

    @property
    def is_unsummed(self) -> bool:
        return self.out.ndim == 3


def experts_of(weights: Weights, activation: Activation, layout: str = SEPARATED) -> Experts:
    """`layout` is w1's."""
    form = catalogue.format_of(weights.w1.dtype, None if weights.w1_scale is None else weights.w1_scale.dtype)
    assert form is not None, "prepared experts have a format"
    inner = weights.w2.shape[2] * form.per_item
    parts = 1 if layout == ALTERNATING else weights.w1.shape[1] // inner
    of_w1 = weights.w1, weights.w1_scale, weights.w1_bias, weights.w1_zero, weights.w1_global_scale
    of_w2 = weights.w2, weights.w2_scale, weights.w2_bias, weights.w2_zero, weights.w2_global_scale
    gate_up = _projection("w1", form, layout, parts, of_w1)
    down = _projection("w2", form, _LAYOUT_OF_W2.get(layout, layout), 1, of_w2)
    return Experts(gate_up, down, activation)


def _projection(
    name: str, form: Format, layout: str, parts: int, tensors: tuple[torch.Tensor | None, ...]
) -> Projection[torch.Tensor]:
    weights, scales, bias, zeros, global_scales = tensors
    assert weights is not None
    experts, all_rows, items = weights.shape
    rows = all_rows // parts
    depth = items * form.per_item
    blocks = None
    if form.group:
        blocks = catalogue.Blocks(1, form.group, rows)
    elif scales is not None:
        blocks = catalogue.blocks_of(form.name, parts, rows, depth, tuple(scales.shape[1:]))
    if form.is_repacked:
        _check_aligned(name, weights)
        _check_aligned(f"{name}_scale", scales)
    present = tuple(field for field, tensor in zip(Projection._fields[1:], tensors) if tensor is not None)
    matrices = Matrices(form.name, layout, experts, parts, rows, depth, blocks, present)
    if weights.mT.is_contiguous() and not weights.is_contiguous():
        matrices = matrices._replace(dense_along="rows")
        weights = weights.mT
    elif not weights.is_contiguous():
        matrices = matrices._replace(dense_along=None)
        weights = torch.unflatten(weights, 1, (parts, rows))
    return Projection(matrices, weights, scales, bias, zeros, global_scales)


def _check_aligned(name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and tensor.data_ptr() % 16:
        raise ValueError(f"{name} must start at a multiple of 16 bytes: clone it")


def gates_and_ups(matrices: Matrices, parts: list[fly.Tile]) -> list[fly.Tile]:
    """From the results of each of gate_up's parts, whose last axis has its rows."""
    if matrices.parts == 2:
        return parts
    (only,) = parts
    return [only, fly.full((), 1.0)] if matrices.rows_per_output == 1 else [only[..., 0::2], only[..., 1::2]]


def local_expert(
    ids: fly.Tile, expert_map: fly.Tensor | None, experts: int, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """An expert that is safe to read for each id, and whether the route is kept."""
    if expert_map is not None:
        ids = fly.load(expert_map, ids, other=-1, early=early)
    expert = fly.clamp(ids, 0, experts - 1)
    return expert, expert == ids


def check_reduction(reduction: str, allowed: tuple[str, ...] = REDUCTIONS) -> None:
    if reduction not in allowed:
        *others, last = map(repr, allowed)
        raise ValueError(f"reduction must be {', '.join(others)} or {last}, got {reduction!r}")


def required_reduction(asked: str) -> str | None:
    """The reduction that a call must have, or None if it is free to take the faster."""
    if torch.are_deterministic_algorithms_enabled():
        return "ordered"
    return None if asked == "auto" else asked
