"""DeepSeek-V4's packed KV cache: where a row's bytes lie, and how a row is written and read.

A block of B rows holds their data, 576 bytes each, and then their scales, 8 bytes each. A row's data is 448 FP8
values, in 7 groups that each have a power of two as their scale, and then its 64 rotated values in bf16.

Each access is masked by whether the cache has the slot, which makes the compiler's own checks needless.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.formats import e8m0

DIM = 512
GROUP = 64
GROUPS = DIM // GROUP  # the last is the rotated part
PLAIN = DIM - GROUP
ROTATED_BYTES = 2 * GROUP
DATA_BYTES = PLAIN + ROTATED_BYTES
ROW_BYTES = DATA_BYTES + GROUPS
LEAST_MAGNITUDE = 1e-4  # that a group's scale is made for

# FP8 ends at 448, which is 1.75 * 2^8. Adding this to an f32's bits raises its exponent if it is above 1.75 * 2^n.
_CARRY_ABOVE_1_75 = (1 << e8m0.FRACTION_BITS) // 4 - 1
_LARGEST_EXPONENT = 8
_VECTOR_BYTES = 16


class Rows(NamedTuple):
    """Rows as they are stored, in bytes."""

    codes: fly.Tile  # [rows, 7, 64]
    rotated: fly.Tile  # [rows, 1, 128]
    scales: fly.Tile  # [rows, 8, 1]


class _Location(NamedTuple):
    """Of a slot's row."""

    exists: fly.Tile
    block: fly.Tile
    data: fly.Tile  # where it starts in the block, as do the scales
    scales: fly.Tile


def as_blocks(operator: str, name: str, cache: torch.Tensor) -> torch.Tensor:
    """A cache [blocks, B, 584] as [blocks, bytes]."""
    blocks, rows, _ = cache.shape
    if not rows:
        raise ValueError(f"{operator}: a block of {name} must hold at least one row, got shape {tuple(cache.shape)}")
    block_stride, row_stride, byte_stride = cache.stride()
    is_contiguous = byte_stride == 1 and (rows == 1 or row_stride == ROW_BYTES)
    are_apart = blocks == 1 or block_stride >= rows * ROW_BYTES
    if blocks and not (is_contiguous and are_apart):
        raise ValueError(
            f"{operator}: each block of {name} must be {rows * ROW_BYTES} contiguous bytes of its own, "
            f"got strides {cache.stride()}"
        )
    return cache.flatten(1)


def _locate(cache: fly.Tensor, block_size: int, slot: fly.Tile) -> _Location:
    row = slot % block_size
    return _Location(
        exists=(slot >= 0) & (slot < cache.shape[0] * block_size),
        block=slot // block_size,
        data=row * DATA_BYTES,
        scales=block_size * DATA_BYTES + row * GROUPS,
    )


def _power_of_two(code: fly.Tile) -> fly.Tile:
    """In f32, from an e8m0 code in u32. Unlike a conversion, it is a single shift, and gives 0 for the code 0."""
    return (code << e8m0.FRACTION_BITS).view(fly.f32)


def write_row(cache: fly.Tensor, block_size: int, slot: fly.Tile, values: fly.Tile, rotated: fly.Tile) -> None:
    """Both tiles are [8, 64]. The first 7 groups are taken from `values`, which is f32, and the last from `rotated`."""
    exists, block, data, scales = _locate(cache, block_size, slot)
    group = fly.arange(GROUPS)[:, None]
    is_plain = group < GROUPS - 1

    largest = fly.maximum(fly.max(abs(values), axis=1, keepdims=True), LEAST_MAGNITUDE)
    bits = largest.view(fly.u32) & e8m0.MAGNITUDE_MASK
    scale_code = e8m0.exponent_of(bits + _CARRY_ABOVE_1_75) - _LARGEST_EXPONENT
    codes = (values * _power_of_two(2 * e8m0.BIAS - scale_code)).to(fly.f8e4m3fn)

    pieces = (  # where each group's bytes start, its values, and whether the group has this piece
        (data + group * GROUP, codes, is_plain),
        (scales + group, fly.where(is_plain, scale_code, 0).to(fly.u8), True),
        (data + group * GROUP, rotated.to(fly.bf16), ~is_plain),
    )
    for start, piece, is_present in pieces:
        raw = piece.view(fly.u8)
        fly.store(cache, (block, start + fly.arange(raw.shape[1])), raw, mask=exists & is_present, check=False)


def read_rows(cache: fly.Tensor, block_size: int, slots: fly.Tile, *, threads: int) -> tuple[Rows, fly.Tile]:
    """The rows of `slots` [rows, 1, 1], with zeros where the cache has no such slot; and where it has."""
    exists, block, data, scales = _locate(cache, block_size, slots)
    lanes = max(threads // slots.shape[0], GROUP // _VECTOR_BYTES)
    rows = threads // lanes  # at a time
    group = fly.arange(GROUPS)[:, None]

    def read(offsets: fly.Tile, row_layout: str) -> fly.Tile:
        loaded = fly.load(cache, (block, offsets), mask=exists, check=False)
        return fly.with_layout(loaded, f"r{slots.shape[0] // rows} t{rows}@{lanes}, {row_layout}")

    # A thread has a piece of each group of one row, so that it needs one address and one load for all the scales.
    stored = Rows(
        codes=read(data + group[:-1] * GROUP + fly.arange(GROUP), f"r{GROUPS - 1}, t{lanes}@1 r{GROUP // lanes}"),
        rotated=read(data + PLAIN + fly.arange(ROTATED_BYTES), f"r1, t{lanes}@1 r{ROTATED_BYTES // lanes}"),
        scales=read(scales + group, f"r{GROUPS}, r1"),
    )
    return stored, exists


def decode_rows(rows: Rows, dtype: fly.DType) -> fly.Tile:
    """As [rows, 8, 64]."""
    plain = _scaled(rows.codes, rows.scales[:, :-1], dtype)
    rotated = rows.rotated.view(fly.bf16).to(dtype)
    return fly.concatenate([plain, rotated], axis=1)


@fly.func
def read_group(
    cache: fly.Tensor, block_size: int, slots: fly.Tile, *, threads: int, group: fly.Tile, dtype: fly.DType
) -> tuple[fly.Tile, fly.Tile]:
    """One group of the rows of `slots` [rows, 1], decoded; and which slots the cache has."""
    exists, block, data, scales = _locate(cache, block_size, slots)
    rows = slots.shape[0]
    lanes = threads // rows

    def read(start: fly.Tile, size: int) -> fly.Tile:
        """A thread gets the same dimensions of the same row, whichever the kind of group."""
        loaded = fly.load(cache, (block, start + fly.arange(size)), mask=exists, check=False)
        return fly.with_layout(loaded, f"t{rows}@{lanes}, t{lanes}@1 r{size // lanes}")

    if group < GROUPS - 1:
        scale = fly.load(cache, (block, scales + group), mask=exists, check=False)
        values = _scaled(read(data + group * GROUP, GROUP), scale, dtype)
    else:
        values = read(data + PLAIN, ROTATED_BYTES).view(fly.bf16).to(dtype)
    return values, exists


def _scaled(codes: fly.Tile, scales: fly.Tile, dtype: fly.DType) -> fly.Tile:
    values = codes.view(fly.f8e4m3fn).to(dtype)
    return values * _power_of_two(scales.to(fly.u32)).to(dtype)
