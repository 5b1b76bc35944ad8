"""The *paired* layout of int4 and NVFP4, and how it is decoded. `docs/formats.md` has the formulas.

The weights are in layout W, but the nibbles of each run of 32 are in the order that is cheapest to decode.
A matrix instruction wants neighbours along the depth in the two halves of a register, and gives lane q of four the pair
q of every eight weights. So the run's word q holds the weights 8j + 2q in its low half, at nibble j, and the weights
8j + 2q + 1 at the same nibble of its high half. A shift and a mask then isolate a pair.

Scales and zero points are [experts, bands, groups, 16 rows], so that those of a tile lie together.
"""

from __future__ import annotations

import flydsl as fly
from flydsl.kernels.formats.preshuffled import BAND

RUN = 32  # weights, in 16 bytes
PER_WORD = 8
NO_ZERO_POINT = 8  # what int4's codes are less by, unless they have zero points

NVFP4_SHORTFALL = 2.0**8  # how many times too small `decode_nvfp4` gives the weights

_LOW_NIBBLES = 0x000F000F
# For a 16-bit float, how far up an FP4 value's magnitude must go, and how many times too small it then reads.
_FP4_PLACES = {fly.bf16: (6, 2.0**126), fly.f16: (9, 2.0**14)}


def group_view(values: fly.Tensor, experts: int, parts: int, rows: int, groups: int) -> fly.Tensor:
    """Scales or zero points as [experts, parts, rows, groups]."""
    shape = experts, parts, (rows // BAND, BAND), groups
    strides = parts * rows * groups, rows * groups, (BAND * groups, 1), BAND
    return values.as_strided(shape, strides)


def _pairs(words: fly.Tile) -> fly.Tile:
    """From words [..., K / 8], a word [..., K / 2] for each pair of weights, with one at the bottom of each half."""
    *leading, _ = words.shape
    shifts = 4 * fly.arange(4, dtype=fly.u32)[:, None]
    return (words.reshape(*leading, -1, 1, 4) >> shifts).reshape(*leading, -1)


def _in_groups(x: fly.Tile, scales: fly.Tile) -> fly.Tile:
    return x.reshape(*scales.shape, -1)


def decode_int4(words: fly.Tile, scales: fly.Tile, zeros: fly.Tile | None, dtype: fly.DType) -> fly.Tile:
    """The weights [..., K] in a 16-bit float, from their words and the scales and zero points of their groups."""
    halves = 16 * fly.arange(2, dtype=fly.u32)
    codes = _in_groups((_pairs(words)[..., None] >> halves & 15).to(fly.i32), scales)
    offsets = NO_ZERO_POINT if zeros is None else (zeros[..., None] & 15).to(fly.i32)
    weights = (codes - offsets).to(dtype) * scales[..., None].to(dtype)
    return weights.reshape(*words.shape[:-1], -1)


def decode_nvfp4(words: fly.Tile, scales: fly.Tile, dtype: fly.DType) -> fly.Tile:
    """The same for NVFP4, exactly, but for `NVFP4_SHORTFALL`: without that the largest scales would overflow.

    A nibble is copied to the bottom of the float's exponent, and to its top, where a mask keeps only the sign.
    """
    place, shortfall = _FP4_PLACES[dtype]
    nibbles = _pairs(words) & _LOW_NIBBLES
    kept = (0x8000 | 7 << place) * 0x10001
    tiny = ((nibbles << place | nibbles << 12) & kept).view(dtype)
    gains = (scales.to(fly.f32) * (shortfall / NVFP4_SHORTFALL)).to(dtype)
    return (_in_groups(tiny, scales) * gains[..., None]).reshape(tiny.shape)
