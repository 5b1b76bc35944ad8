"""aiter's preshuffled layouts, as views indexed like the plain tensors. `docs/operators.md` has the formulas."""

from __future__ import annotations

from typing import NamedTuple

import flydsl as fly

BAND = 16  # rows that are stored together: the height of a matrix instruction

Corner = tuple[fly.Tile, fly.Tile]  # the first row of a tile, and where it starts along the depth


def weight_view(weights: fly.Tensor, experts: int, rows: int, depth: int) -> fly.Tensor:
    """[experts, rows, depth] in layout W: for 16 rows at a time, 16 bytes of each in turn."""
    run = 128 // weights.dtype.bits
    return weights.as_strided(
        (experts, (rows // 16, 16), (depth // run, run)), (rows * depth, (16 * depth, run), (16 * run, 1))
    )


def scale_view(scales: fly.Tensor, experts: int, rows: int, groups: int) -> fly.Tensor:
    """[experts, rows, groups] in layout S: tiles of 32 rows by 8 groups, the groups padded to a multiple of 8."""
    padded = fly.cdiv(groups, 8) * 8
    return scales.as_strided(
        (experts, (rows // 32, 2, 16), (padded // 8, 2, 4)), (rows * padded, (32 * padded, 1, 4), (256, 2, 64))
    )


class Matrices(NamedTuple):
    """What a kernel is compiled for, of one stage's weights. Each expert has a gate and an up *part*, or one part."""

    dtype: fly.DType
    experts: int
    parts: int
    rows: int  # of each part
    depth: int
    interleaved: bool = False  # the parts alternate, 16 rows at a time

    def stored_row(self, part: fly.Tile, row: fly.Tile) -> fly.Tile:
        return row // 16 * 32 + part * 16 + row % 16 if self.interleaved else part * self.rows + row

    def view(self, weights: fly.Tensor) -> fly.Tensor:
        """[experts, parts, rows, depth]."""
        run = 128 // self.dtype.bits
        band = 16 * self.depth
        part, next_band = (band, 2 * band) if self.interleaved else (self.rows * self.depth, band)
        return weights.view(self.dtype).as_strided(
            (self.experts, self.parts, (self.rows // 16, 16), (self.depth // run, run)),
            (self.parts * self.rows * self.depth, part, (next_band, run), (16 * run, 1)),
        )

    def scale_words(self, scales: fly.Tensor) -> fly.Tensor:
        """Layout S as [experts, pairs of bands, tiles of 256 along the depth, 4 groups, 16 rows].

        A word holds both bands, in both halves of the tile. Loading words keeps copies wide, and saves registers.
        """
        pairs = self.parts * self.rows // 32
        tiles = fly.cdiv(self.depth, 256)
        return scales.reshape(self.experts, pairs, tiles, 4, 64).view(fly.u32)

    @staticmethod
    def scale_in(word: fly.Tile, band: fly.Tile, half: fly.Tile) -> fly.Tile:
        return (word >> (16 * half + 8 * band).to(fly.u32)).to(fly.u8).view(fly.e8m0)

    def mx_rows(
        self, weights: fly.Tensor, scales: fly.Tensor, expert: fly.Tile, rows: fly.Tile, early: bool = False
    ) -> tuple[fly.Tile, fly.Tile]:
        """Whole rows of MXFP4, numbered as they are stored, and their scales."""
        group = fly.arange(self.depth // 32)
        words = fly.load(self.scale_words(scales), (expert, rows // 32, group // 8, group % 4, rows % 16), early=early)
        weights = weight_view(weights.view(fly.f4e2m1), self.experts, self.parts * self.rows, self.depth)
        values = fly.load(weights, (expert, rows, fly.arange(self.depth)), cache="stream", early=early)
        return values, self.scale_in(words, rows // 16 % 2, group // 4 % 2)

    def mx_scales(
        self, scales: fly.Tensor, expert: fly.Tile, part: int, corner: Corner, shape: tuple[int, int], early: bool
    ) -> fly.Tile:
        """The e8m0 scales of a tile of weights, whose sides are multiples of 32 rows and of 128 along the depth."""
        row, start = corner
        rows, depth = shape
        groups = self.depth // 32
        words = self.scale_words(scales)
        bands = 1 if self.interleaved else 2
        halves = 1 if depth % 256 else 2
        assert halves == 2 or depth == 128, "the depth of a tile of MXFP4 is 128, or a multiple of 256"
        first = row // 16 if self.interleaved else (part * self.rows + row) // 32
        # The axes: pairs of bands, bands, rows; tiles of 256 along the depth, their halves, groups.
        pair, band, lane, tile, half, group = axes(rows // 16 // bands, bands, 16, fly.cdiv(depth, 256), halves, 4)
        loaded = fly.load(words, (expert, first + pair, start // 256 + tile, group, lane), early=early)
        half = half if halves == 2 else (start // 128 % 2).to(fly.i32)
        codes = self.scale_in(loaded, band + part * self.interleaved, half).view(fly.u8).reshape(rows, depth // 32)
        if self.depth % depth:  # the padding may hold NaN
            codes = fly.where(start // 32 + fly.arange(depth // 32) < groups, codes, 0)
        return codes.view(fly.e8m0)


def axes(*sizes: int) -> list[fly.Tile]:
    """The positions along each axis of a tile, which broadcast together."""
    return [fly.arange(size).reshape(size, *[1] * (len(sizes) - 1 - axis)) for axis, size in enumerate(sizes)]
