"""aiter's preshuffled layouts, as views indexed like the plain tensors. `docs/operators.md` has the formulas.

Layout W stores a *band* of 16 rows together: 16 bytes of each row in turn, and then the next 16 of each.

Layout S stores scales in *patches* of 256 bytes, each for a pair of bands and 8 groups along the depth. The groups of a
patch are two halves of 4, and its bytes lie in the order

    [group within the half: 4][row within the band: 16][half: 2][band within the pair: 2]

so one 32-bit word holds four scales: those of both bands, in both halves.
"""

from __future__ import annotations

import flydsl as fly
from flydsl.kernels.formats import e8m0
from flydsl.kernels.formats.mxfp4 import GROUP

# The two orders of w1's rows: all of the gate's and then the up projection's, or a band of each in turn.
SEPARATED = "gate_up_separated_preshuffled"
INTERLEAVED = "gate_up_interleaved_preshuffled"

BAND = 16  # rows: the height of a matrix instruction
PAIR = 2 * BAND
RUN_BYTES = 16  # of one row, that lie together in layout W

HALF_GROUPS = 4
PATCH_GROUPS = 2 * HALF_GROUPS
HALF_DEPTH = HALF_GROUPS * GROUP
PATCH_DEPTH = PATCH_GROUPS * GROUP


def padded_groups(depth: int) -> int:
    """How many scales layout S has for a row of this many elements."""
    return fly.cdiv(depth, PATCH_DEPTH) * PATCH_GROUPS


def axes(*sizes: int) -> list[fly.Tile]:
    """The positions along each axis of a tile, which broadcast together."""
    positions = []
    for axis, size in enumerate(sizes):
        later_axes = (1 for _ in sizes[axis + 1 :])
        positions.append(fly.arange(size).reshape(size, *later_axes))
    return positions


def weight_view(weights: fly.Tensor, experts: int, rows: int, depth: int) -> fly.Tensor:
    """[experts, rows, depth] in layout W."""
    run = 8 * RUN_BYTES // weights.dtype.bits
    shape = experts, (rows // BAND, BAND), (depth // run, run)
    strides = rows * depth, (BAND * depth, run), (BAND * run, 1)
    return weights.as_strided(shape, strides)


def scale_view(scales: fly.Tensor, experts: int, rows: int, groups: int) -> fly.Tensor:
    """[experts, rows, groups] in layout S."""
    padded = padded_groups(groups * GROUP)
    shape = experts, (rows // PAIR, 2, BAND), (padded // PATCH_GROUPS, 2, HALF_GROUPS)
    strides = rows * padded, (PAIR * padded, 1, 4), (PAIR * PATCH_GROUPS, 2, 4 * BAND)
    return scales.as_strided(shape, strides)


def scale_in_word(word: fly.Tile, band: fly.Tile, half: fly.Tile) -> fly.Tile:
    """`band` and `half` are each 0 or 1."""
    shift = 16 * half + 8 * band
    return e8m0.from_code(word >> shift.to(fly.u32))
