"""aiter's preshuffled layouts, as views indexed like the plain tensors. `docs/operators.md` has the formulas.

Layout W stores a *band* of 16 rows together: 16 bytes of each row in turn, and then the next 16 of each.

Layout S stores scales in *patches* of 256 bytes, each for a pair of bands and 8 groups along the depth. The groups of a
patch are two halves of 4, and its bytes lie in the order

    [group within the half: 4][row within the band: 16][half: 2][band within the pair: 2]

so one 32-bit word holds four scales: those of both bands, in both halves.
"""

from __future__ import annotations

from typing import NamedTuple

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


class Window(NamedTuple):
    """A tile of one expert's matrix."""

    expert: fly.Tile
    part: int
    first_row: fly.Tile
    start: fly.Tile  # along the depth
    rows: int
    depth: int


class Matrices(NamedTuple):
    """What a kernel is compiled for, of one projection's weights.

    An expert's matrix has two *parts* for gate_up, and one for down.
    """

    dtype: fly.DType
    experts: int
    parts: int
    rows: int  # of each part
    depth: int
    interleaved: bool = False  # the parts alternate, a band at a time

    def stored_row(self, part: fly.Tile, row: fly.Tile) -> fly.Tile:
        if self.interleaved:
            return row // BAND * PAIR + part * BAND + row % BAND
        return part * self.rows + row

    def view(self, weights: fly.Tensor) -> fly.Tensor:
        """[experts, parts, rows, depth]."""
        run = 8 * RUN_BYTES // self.dtype.bits
        band_size = BAND * self.depth
        part_size = self.rows * self.depth
        part_stride = band_size if self.interleaved else part_size
        band_stride = 2 * band_size if self.interleaved else band_size
        shape = self.experts, self.parts, (self.rows // BAND, BAND), (self.depth // run, run)
        strides = self.parts * part_size, part_stride, (band_stride, run), (BAND * run, 1)
        return weights.view(self.dtype).as_strided(shape, strides)

    def scale_words(self, scales: fly.Tensor) -> fly.Tensor:
        """Layout S as words [experts, pairs of bands, patches along the depth, 4 groups, 16 rows].

        Loading words keeps copies wide, and saves registers.
        """
        pairs = self.parts * self.rows // PAIR
        patches = fly.cdiv(self.depth, PATCH_DEPTH)
        return scales.reshape(self.experts, pairs, patches, HALF_GROUPS, 4 * BAND).view(fly.u32)

    def mx_rows(
        self, weights: fly.Tensor, scales: fly.Tensor, expert: fly.Tile, rows: fly.Tile, early: bool = False
    ) -> tuple[fly.Tile, fly.Tile]:
        """Whole rows of MXFP4, numbered as they are stored, and their scales."""
        groups = fly.arange(self.depth // GROUP)
        all_words = self.scale_words(scales)
        where = expert, rows // PAIR, groups // PATCH_GROUPS, groups % HALF_GROUPS, rows % BAND
        words = fly.load(all_words, where, early=early)
        weights = weight_view(weights.view(fly.f4e2m1), self.experts, self.parts * self.rows, self.depth)
        values = fly.load(weights, (expert, rows, fly.arange(self.depth)), cache="stream", early=early)
        return values, scale_in_word(words, band=rows // BAND % 2, half=groups // HALF_GROUPS % 2)

    def mx_scales(self, scales: fly.Tensor, window: Window, early: bool) -> fly.Tile:
        """The e8m0 scales of a window whose rows are a multiple of 32."""
        expert, part, first_row, start, rows, depth = window
        assert depth == HALF_DEPTH or depth % PATCH_DEPTH == 0, "a tile of MXFP4 is 128 deep, or a multiple of 256"
        all_words = self.scale_words(scales)
        if self.interleaved:  # a pair is one band of each part
            first_pair = first_row // BAND
            bands = 1
        else:
            first_pair = (part * self.rows + first_row) // PAIR
            bands = 2
        pairs = rows // BAND // bands
        patches = fly.cdiv(depth, PATCH_DEPTH)
        halves = 1 if depth == HALF_DEPTH else 2
        pair, band, row, patch, half, group = axes(pairs, bands, BAND, patches, halves, HALF_GROUPS)
        words = fly.load(all_words, (expert, first_pair + pair, start // PATCH_DEPTH + patch, group, row), early=early)
        if halves == 1:
            half = (start // HALF_DEPTH % 2).to(fly.i32)
        first_band = part if self.interleaved else 0
        codes = scale_in_word(words, band + first_band, half).view(fly.u8).reshape(rows, depth // GROUP)
        if self.depth % depth:  # the last window reaches the padding, which may hold NaN
            groups = start // GROUP + fly.arange(depth // GROUP)
            codes = fly.where(groups < self.depth // GROUP, codes, 0)
        return codes.view(fly.e8m0)
