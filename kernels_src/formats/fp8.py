"""Quantises activations to FP8, with one scale for each group along a row."""

from __future__ import annotations

import flydsl as fly
from flydsl.kernels.formats.mxfp4 import GROUP

BLOCK = 128  # elements that share an f32 scale
_LARGEST = {fly.f8e4m3fn: 448.0, fly.f8e4m3fnuz: 240.0}
_BLOCKS_AT_ONCE = 16


def quantize_blocks(x: fly.Tile, dtype: fly.DType) -> tuple[fly.Tile, fly.Tile]:
    """Each row of [..., 128] as FP8, and the f32 scales [..., 1] that take its largest magnitude to the type's."""
    x = x.to(fly.f32)
    largest = fly.max(abs(x), axis=-1, keepdims=True)
    scale = fly.where(largest == 0, 1, largest / _LARGEST[dtype])
    return (x / scale).to(dtype), scale


def quantize_mx(x: fly.Tile, dtype: fly.DType, rule: str) -> tuple[fly.Tile, fly.Tile]:
    """[..., K] as MXFP8, and its e8m0 scales [..., K / 32].

    aiter has two rules. With a group's largest magnitude m·2^n, both start from 2^(n - 8), or 2^(n - 7) for a type
    that ends at 240. "R" doubles that if anything would saturate, and "F" from m = 1.5 up.
    """
    groups = x.to(fly.f32).reshape(*x.shape[:-1], -1, GROUP)
    largest = fly.max(abs(groups), axis=-1, keepdims=True).view(fly.i32) & 0x7FFFFFFF
    top = 8 if dtype is fly.f8e4m3fn else 7
    significand = (largest & 0x7FFFFF | 0x3F800000).view(fly.f32)
    doubled = significand > _LARGEST[dtype] / 2**top if rule == "R" else significand >= 1.5
    exponent = fly.maximum((largest >> 23) - top + doubled, 0)
    values = (groups * (254 - exponent).to(fly.u8).view(fly.e8m0).to(fly.f32)).to(dtype)
    scales = fly.where(largest >> 23 == 0xFF, 0xFF, exponent).to(fly.u8).view(fly.e8m0)
    return values.reshape(x.shape), scales.reshape(groups.shape[:-1])


@fly.kernel(threads=256, dependent_launch=True)
def quantize_rows(x: fly.Tensor, values: fly.Tensor, scales: fly.Tensor, blocks: fly.Constexpr[int]) -> None:
    """`blocks` is how many a row has."""
    number = (fly.block_id(0) * _BLOCKS_AT_ONCE).to(fly.u32) + fly.arange(_BLOCKS_AT_ONCE)[:, None].to(fly.u32)
    token = number // blocks
    block = number % blocks
    columns = block * BLOCK + fly.arange(BLOCK).to(fly.u32)
    loaded = x[token, columns]
    fly.release_dependents()
    values[token, columns], scales[token, block] = quantize_blocks(loaded, values.dtype)


def rows_grid(tokens: int, width: int) -> int:
    return int(fly.cdiv(tokens * width // BLOCK, _BLOCKS_AT_ONCE))
