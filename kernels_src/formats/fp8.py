"""Quantises activations to FP8, with one scale for each group along a row."""

from __future__ import annotations

from typing import Literal

import torch

import flydsl as fly
from flydsl.kernels.formats import e8m0
from flydsl.kernels.formats.mxfp4 import GROUP

BLOCK = 128  # elements that share an f32 scale
TYPES = {torch.float8_e4m3fn: fly.f8e4m3fn, torch.float8_e4m3fnuz: fly.f8e4m3fnuz}
MxRule = Literal["fit", "nearest"]

_LARGEST = {fly.f8e4m3fn: 448.0, fly.f8e4m3fnuz: 240.0}
_LEAST_SCALE = 2.0**-126  # whose reciprocal is finite
_LARGEST_EXPONENT = {fly.f8e4m3fn: 8, fly.f8e4m3fnuz: 7}


def quantize_blocks(x: fly.Tile, dtype: fly.DType) -> tuple[fly.Tile, fly.Tile]:
    """Each row of [..., 128] as FP8, and the f32 scales [..., 1] that take its largest magnitude to the type's."""
    x = x.to(fly.f32)
    largest = fly.max(abs(x), axis=-1, keepdims=True)
    scale = fly.where(largest == 0, 1, fly.maximum(largest / _LARGEST[dtype], _LEAST_SCALE))
    # One step from the row's reciprocal gives each quotient as a division would, in a fraction of the time.
    reciprocal = 1 / scale
    estimate = x * reciprocal
    excess = fly.fma(estimate, scale, -x)
    return fly.fma(-excess, reciprocal, estimate).to(dtype), scale


def quantize_mx(x: fly.Tile, dtype: fly.DType, rule: MxRule) -> tuple[fly.Tile, fly.Tile]:
    """[..., K] as MXFP8, and its e8m0 scales [..., K / 32].

    aiter has two rules. With a group's largest magnitude m·2^n, both start from 2^(n - 8), or 2^(n - 7) for a type
    that ends at 240. "fit" doubles that if anything would saturate, and "nearest" from m = 1.5 up.
    """
    groups = x.to(fly.f32).reshape(*x.shape[:-1], -1, GROUP)
    largest = fly.max(abs(groups), axis=-1, keepdims=True).view(fly.i32) & e8m0.MAGNITUDE_MASK
    significand = e8m0.significand_of(largest)
    top = _LARGEST_EXPONENT[dtype]
    last_that_fits = _LARGEST[dtype] / 2**top
    is_doubled = significand > last_that_fits if rule == "fit" else significand >= 1.5
    code = fly.maximum(e8m0.exponent_of(largest) - top + is_doubled, 0)
    values = (groups * e8m0.reciprocal(code)).to(dtype)
    is_not_finite = e8m0.exponent_of(largest) == e8m0.NAN
    scales = e8m0.from_code(fly.where(is_not_finite, e8m0.NAN, code))
    return values.reshape(x.shape), scales.reshape(groups.shape[:-1])
