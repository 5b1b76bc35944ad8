"""One projection's weights as a kernel reads them, in any format: a window at a time, ready for `fly.dot`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple

import flydsl as fly
from flydsl.kernels.formats import catalogue, mxfp4, paired, preshuffled as aiter
from flydsl.kernels.formats.catalogue import Blocks, FormatName
from flydsl.kernels.formats.preshuffled import BAND, HALF_DEPTH, HALF_GROUPS, PAIR, PATCH_DEPTH, PATCH_GROUPS
from flydsl.kernels.routing.routes import AnyTensor

Cache = Literal["default", "stream"]


class Matrices(NamedTuple):
    """What a kernel is compiled for.

    An expert's matrix has two *parts* if it makes gates and ups, and otherwise one. Rows that alternate one by one are
    multiplied as a single part, and their results are dealt out afterwards.
    """

    format: FormatName
    layout: str
    experts: int
    parts: int
    rows: int  # of each part
    depth: int
    blocks: Blocks | None = None
    present: tuple[str, ...] = ("weights",)  # which of a `Projection`'s tensors there are
    dense_along: Literal["depth", "rows"] | None = "depth"  # plain weights may also be transposed, or have any strides

    @property
    def bits(self) -> int:
        return catalogue.FORMATS[self.format].bits

    @property
    def rows_per_output(self) -> int:
        """Within a part."""
        return 2 if self.layout == catalogue.ALTERNATING else 1

    @property
    def outputs(self) -> int:
        return self.rows // self.rows_per_output

    @property
    def is_plain(self) -> bool:
        return self.layout in catalogue.PLAIN_LAYOUTS

    @property
    def scales_whole_rows(self) -> bool:
        """Then the scales go on the results."""
        return self.format == "fp8" and self.blocks is not None and self.blocks.depth >= self.depth

    def stored_row(self, part: fly.Tile | int, row: fly.Tile) -> fly.Tile:
        if self.layout == aiter.INTERLEAVED:
            return row // BAND * PAIR + part * BAND + row % BAND
        return part * self.rows + row

    def in_plain_layout(self, weights: fly.Tensor) -> fly.Tensor:
        """[experts, parts, rows, depth]. If they are dense, its sizes are constants, which a copy engine may need."""
        if self.dense_along is None:
            return weights
        all_rows = self.parts * self.rows
        within = (self.rows * self.depth, self.depth, 1) if self.dense_along == "depth" else (self.rows, 1, all_rows)
        return weights.as_strided((self.experts, self.parts, self.rows, self.depth), (all_rows * self.depth, *within))

    def in_layout_w(self, weights: fly.Tensor, depth: int) -> fly.Tensor:
        """[experts, parts, rows, depth], where `depth` counts the tensor's own elements."""
        run = 8 * aiter.RUN_BYTES // weights.dtype.bits
        band_size = BAND * depth
        part_size = self.rows * depth
        is_interleaved = self.layout == aiter.INTERLEAVED
        part_stride = band_size if is_interleaved else part_size
        band_stride = 2 * band_size if is_interleaved else band_size
        shape = self.experts, self.parts, (self.rows // BAND, BAND), (depth // run, run)
        strides = self.parts * part_size, part_stride, (band_stride, run), (BAND * run, 1)
        return weights.as_strided(shape, strides)


class Window(NamedTuple):
    """A tile of a matrix, at a multiple of its own sizes. It is several, if one of its indices is [N, 1, 1]."""

    expert: fly.Tile
    part: fly.Tile | int
    first_row: fly.Tile
    start: fly.Tile | int  # along the depth
    rows: int
    depth: int
    mask: fly.Tile | None = None  # where this is false, the weights are not read
    early: bool = False
    cache: Cache = "default"
    is_staged: bool = True  # it passes through shared memory, in a pipelined loop

    @property
    def batch(self) -> tuple[int, ...]:
        """(N,) if it is several."""
        tiles = (x for x in (self.expert, self.part, self.start) if isinstance(x, fly.Tile))
        return max(x.shape[:1] for x in tiles)

    def every_row(self) -> fly.Tile:
        return self.first_row + fly.arange(self.rows)[:, None]

    def read(self, weights: fly.Tensor, per_item: int = 1) -> fly.Tile:
        """From [experts, parts, rows, depth], whose elements hold so many weights each."""
        columns = self.start // per_item + fly.arange(self.depth // per_item)
        where = self.expert, self.part, self.every_row(), columns
        return fly.load(weights, where, mask=self.mask, early=self.early, cache=self.cache)

    def groups(self, block_depth: int) -> fly.Tile:
        """For each of the longest equal stretches of its depth that lie within one block, that block's number."""
        stretch = math.gcd(block_depth, self.depth)
        stretches = self.start // stretch + fly.arange(self.depth // stretch)
        return stretches // (block_depth // stretch)


class Operand(NamedTuple):
    """[..., rows, depth], and the scales that `fly.dot` has yet to apply."""

    values: fly.Tile
    scales: fly.Tile | None = None

    def transposed(self) -> Operand:
        return Operand(self.values.T, None if self.scales is None else self.scales.T)


def product(a: Operand, b: Operand, total: fly.Tile | None = None) -> fly.Tile:
    return fly.dot(a.values, b.values, total, a_scale=a.scales, b_scale=b.scales)


class Correction(NamedTuple):
    """What is left to do to the sums of some rows."""

    scale: fly.Tile | float | None
    bias: fly.Tile | None

    def apply(self, sums: fly.Tile) -> fly.Tile:
        scaled = sums if self.scale is None else sums * self.scale
        return scaled if self.bias is None else scaled + self.bias


class Projection(NamedTuple, Generic[AnyTensor]):
    """One of an expert's two products, for all the experts."""

    matrices: Matrices
    weights: AnyTensor
    scales: AnyTensor | None = None
    bias: AnyTensor | None = None
    zeros: AnyTensor | None = None
    global_scales: AnyTensor | None = None  # [experts, 1], or [experts, parts]

    @property
    def tensors(self) -> tuple[AnyTensor, ...]:
        """As one argument of a kernel, from which `projection_of` makes this again."""
        return tuple(getattr(self, name) for name in self.matrices.present)


def projection_of(matrices: Matrices, tensors: Sequence[fly.Tensor]) -> Projection[fly.Tensor]:
    return Projection(matrices, **dict(zip(matrices.present, tensors)))


def load_window(projection: Projection[fly.Tensor], window: Window, dtype: fly.DType) -> Operand:
    """`dtype` is the tokens' 16-bit type, to which the formats that `fly.dot` does not take are decoded."""
    matrices, weights, scales, *_ = projection
    if matrices.layout == catalogue.PAIRED:
        return Operand(_decoded(projection, window, dtype))
    if matrices.format == "mxfp4":
        weights = weights.view(fly.f4e2m1)
    weights = matrices.in_plain_layout(weights) if matrices.is_plain else matrices.in_layout_w(weights, matrices.depth)
    if scales is None or matrices.scales_whole_rows:
        return Operand(window.read(weights))
    if matrices.format == "fp8":
        return Operand(window.read(weights), _block_scales(matrices, scales, window))
    codes = _staged_mx_scales(matrices, scales, window) if window.is_staged else _mx_scales(matrices, scales, window)
    return Operand(window.read(weights), codes)


def load_correction(
    projection: Projection[fly.Tensor], expert: fly.Tile, part: fly.Tile | int, rows: fly.Tile, early: bool = False
) -> Correction:
    matrices, _, scales, biases, _, global_scales = projection
    scale: fly.Tile | float | None = paired.NVFP4_SHORTFALL if matrices.format == "nvfp4" else None
    if global_scales is not None:
        column = fly.minimum(part, global_scales.shape[1] - 1)
        scale = fly.load(global_scales, (expert, column), early=early) * paired.NVFP4_SHORTFALL
    if scales is not None and matrices.scales_whole_rows:
        scale = fly.load(scales, (expert, _block_row(matrices, part, rows), 0), early=early).to(fly.f32)
    bias = None if biases is None else fly.load(biases, (expert, part * matrices.rows + rows), early=early)
    return Correction(scale, bias)


def _decoded(projection: Projection[fly.Tensor], window: Window, dtype: fly.DType) -> fly.Tile:
    matrices, weights, scales, _, zeros, _ = projection
    assert scales is not None and matrices.blocks
    groups = fly.cdiv(matrices.depth, matrices.blocks.depth)
    where = window.expert, window.part, window.every_row(), window.groups(matrices.blocks.depth)

    def of_groups(values: fly.Tensor) -> fly.Tile:
        view = paired.group_view(values, matrices.experts, matrices.parts, matrices.rows, groups)
        return fly.load(view, where, early=window.early)

    all_words = matrices.in_layout_w(weights.view(fly.u32), matrices.depth // paired.PER_WORD)
    words = window.read(all_words, paired.PER_WORD)
    if matrices.format == "nvfp4":
        return paired.decode_nvfp4(words, of_groups(scales), dtype)
    return paired.decode_int4(words, of_groups(scales), None if zeros is None else of_groups(zeros), dtype)


def _block_row(matrices: Matrices, part: fly.Tile | int, row: fly.Tile) -> fly.Tile:
    assert matrices.blocks
    return (part * matrices.blocks.part_rows + row) // matrices.blocks.rows


def _block_scales(matrices: Matrices, scales: fly.Tensor, window: Window) -> fly.Tile:
    """Rows that are sure to lie in one block load its scale once between them."""
    assert matrices.blocks
    block_rows, block_depth, part_rows = matrices.blocks
    together = math.gcd(window.rows, block_rows, part_rows * (matrices.parts - 1))
    rows = window.first_row + together * fly.arange(window.rows // together)[:, None]
    where = window.expert, _block_row(matrices, window.part, rows), window.groups(block_depth)
    # So few bytes could only be staged early by way of registers, which would hold up the weights.
    loaded = fly.load(scales, where, early=window.early and not window.is_staged).to(fly.f32)
    if together == window.rows:
        return loaded
    *leading, count, groups = loaded.shape
    return fly.broadcast_to(loaded[..., None, :], (*leading, count, together, groups)).reshape(*leading, -1, groups)


def _scale_words(matrices: Matrices, scales: fly.Tensor) -> fly.Tensor:
    """Layout S as words [experts, pairs of bands, patches along the depth, 4 groups, 16 rows].

    Loading words keeps copies wide, and saves registers.
    """
    pairs = matrices.parts * matrices.rows // PAIR
    patches = fly.cdiv(matrices.depth, PATCH_DEPTH)
    return scales.reshape(matrices.experts, pairs, patches, HALF_GROUPS, 4 * BAND).view(fly.u32)


def _mx_scales(matrices: Matrices, scales: fly.Tensor, window: Window) -> fly.Tile:
    """Straight into registers, where each thread loads the word of each of its own scales."""
    rows = matrices.stored_row(window.part, window.every_row())
    groups = window.groups(mxfp4.GROUP)
    where = window.expert, rows // PAIR, groups // PATCH_GROUPS, groups % HALF_GROUPS, rows % BAND
    words = fly.load(_scale_words(matrices, scales), where, early=window.early)
    codes = aiter.scale_in_word(words, band=rows // BAND % 2, half=groups // HALF_GROUPS % 2)
    return _without_padding(codes, matrices, window)


def _staged_mx_scales(matrices: Matrices, scales: fly.Tensor, window: Window) -> fly.Tile:
    """Each word is loaded once."""
    depth = window.depth
    assert depth == HALF_DEPTH or depth % PATCH_DEPTH == 0, "a tile of MXFP4 is 128 deep, or a multiple of 256"
    bands = 2 if matrices.layout == aiter.SEPARATED and window.rows % PAIR == 0 else 1  # that it has of each pair
    halves = 1 if depth == HALF_DEPTH else 2
    sizes = window.rows // BAND // bands, bands, BAND, fly.cdiv(depth, PATCH_DEPTH), halves, HALF_GROUPS
    pair, band, row, patch, half, group = aiter.axes(*sizes)

    def spread(x: fly.Tile | int) -> fly.Tile | int:
        """With the six axes above in place of its last two."""
        return x.reshape(-1, *(1 for _ in sizes)) if isinstance(x, fly.Tile) and x.shape else x

    first_band = spread(matrices.stored_row(window.part, window.first_row) // BAND)
    start = spread(window.start)
    where = spread(window.expert), first_band // 2 + pair, start // PATCH_DEPTH + patch, group, row
    words = fly.load(_scale_words(matrices, scales), where, early=window.early)
    band = band if bands == 2 else band + first_band % 2
    half = half if halves == 2 else half + start // HALF_DEPTH % 2
    codes = aiter.scale_in_word(words, band, half)
    leading = codes.shape[: -len(sizes)]
    return _without_padding(codes.reshape(*leading, window.rows, depth // mxfp4.GROUP), matrices, window)


def _without_padding(codes: fly.Tile, matrices: Matrices, window: Window) -> fly.Tile:
    """The last window may reach the padding of layout S, which may hold NaN."""
    if matrices.depth % window.depth == 0:
        return codes
    exists = window.groups(mxfp4.GROUP) < matrices.depth // mxfp4.GROUP
    return fly.where(exists, codes.view(fly.u8), 0).view(fly.e8m0)
