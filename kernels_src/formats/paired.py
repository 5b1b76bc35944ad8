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


def as_if_paired(x: fly.Tile) -> fly.Tile:
    """Reorders the last axis as reading it in this layout would, although it is in plain order.

    A sum does not mind the order of its terms. So MXFP4, whose layout is fixed, can be decoded just as cheaply if the
    tokens are reordered alike.
    """
    *leading, _ = x.shape
    rank = len(leading)
    runs, q, half, j = range(rank, rank + 4)
    return x.reshape(*leading, -1, 4, 2, 4).permute(*range(rank), runs, j, q, half).reshape(x.shape)


def _by_pair(words: fly.Tile) -> tuple[fly.Tile, fly.Tile]:
    """Words [..., K / 8] as [..., runs, 1, q], and each j [4, 1]. Together they have an element for each pair."""
    return words.reshape(*words.shape[:-1], -1, 1, 4), fly.arange(4, dtype=fly.u32)[:, None]


def _for_each(of_groups: fly.Tile, weights: fly.Tile) -> fly.Tile:
    """Repeats what a group has for each of its weights."""
    group = weights.shape[-1] // of_groups.shape[-1]
    return fly.broadcast_to(of_groups[..., None], (*of_groups.shape, group)).reshape(*of_groups.shape[:-1], -1)


def decode_int4(words: fly.Tile, scales: fly.Tile, zeros: fly.Tile | None, dtype: fly.DType) -> fly.Tile:
    """The weights [..., K] in a 16-bit float, from their words and the scales and zero points of their groups."""
    halves = 16 * fly.arange(2, dtype=fly.u32)
    runs, j = _by_pair(words)
    codes = ((runs >> 4 * j)[..., None] >> halves & 15).to(fly.i32).reshape(*words.shape[:-1], -1)
    offsets = NO_ZERO_POINT if zeros is None else _for_each((zeros & 15).to(fly.i32), codes)
    return (codes - offsets).to(dtype) * _for_each(scales.to(dtype), codes)


def decode_nvfp4(words: fly.Tile, scales: fly.Tile, dtype: fly.DType) -> fly.Tile:
    """The same for NVFP4, exactly, but for `NVFP4_SHORTFALL`: without that the largest scales would overflow.

    A nibble is copied to the bottom of the float's exponent, and to its top, where a mask keeps only the sign.
    """
    place, shortfall = _FP4_PLACES[dtype]
    runs, j = _by_pair(words)
    # A nibble at the top of a byte is masked where it lies, as shifts to the right are dearer than those to the left.
    nibble = 4 * (j % 2)
    nibbles = (runs >> 8 * (j // 2)) & (_LOW_NIBBLES << nibble)
    kept = (0x8000 | 7 << place) * 0x10001
    copies = (nibbles << (place - nibble)) | (nibbles << (12 - nibble))
    tiny = (copies & kept).reshape(*words.shape[:-1], -1).view(dtype)
    gains = (scales.to(fly.f32) * (shortfall / NVFP4_SHORTFALL)).to(dtype)
    return tiny * _for_each(gains, tiny)
