"""DeepSeek-V4's packed KV cache: where a row's bytes lie, and how a row is written and read.

A block of B rows holds their data, 576 bytes each, and then their scales, 8 bytes each. A row's data is 448 FP8
values, in 7 groups that each have a power of two as their scale, and then its 64 rotated values in bf16.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly

DIM = 512
GROUP = 64
GROUPS = DIM // GROUP  # the last is the rotated part
PLAIN = DIM - GROUP
DATA_BYTES = PLAIN + 2 * GROUP
ROW_BYTES = PLAIN + 2 * GROUP + GROUPS
LEAST_MAGNITUDE = 1e-4  # that a group's scale is made for


class Rows(NamedTuple):
    """Rows as they are stored, in bytes."""

    codes: fly.Tile  # [rows, 7, 64]
    rotated: fly.Tile  # [rows, 1, 128]
    scales: fly.Tile  # [rows, 8, 1]


def as_blocks(operator: str, name: str, cache: torch.Tensor) -> torch.Tensor:
    """A cache [blocks, B, 584] as [blocks, bytes]."""
    blocks, rows, _ = cache.shape
    if not rows:
        raise ValueError(f"{operator}: a block of {name} must hold at least one row, got shape {tuple(cache.shape)}")
    pitch, row_stride, stride = cache.stride()
    if blocks and (stride != 1 or (rows > 1 and row_stride != ROW_BYTES) or (blocks > 1 and pitch < rows * ROW_BYTES)):
        raise ValueError(
            f"{operator}: each block of {name} must be {rows * ROW_BYTES} contiguous bytes of its own, "
            f"got strides {cache.stride()}"
        )
    return cache.flatten(1)


def _locate(cache: fly.Tensor, block_size: int, slot: fly.Tile) -> tuple[fly.Tile, fly.Tile, fly.Tile, fly.Tile]:
    """Whether the cache has the slot; its block; and where in that its data and its scales start."""
    row = slot % block_size
    exists = (slot >= 0) & (slot < cache.shape[0] * block_size)
    return exists, slot // block_size, row * DATA_BYTES, block_size * DATA_BYTES + row * GROUPS


def write_row(cache: fly.Tensor, block_size: int, slot: fly.Tile, values: fly.Tile, rotated: fly.Tile) -> None:
    """Both tiles are [8, 64]. The first 7 groups are taken from `values`, which is f32, and the last from `rotated`."""
    exists, block, data, scales = _locate(cache, block_size, slot)
    group = fly.arange(GROUPS)[:, None]
    is_plain = group < GROUPS - 1
    largest = fly.maximum(fly.max(abs(values), axis=1, keepdims=True), LEAST_MAGNITUDE)
    # 448 is 1.75 * 2^8, so the exponent goes up by one just where the significand is above 1.75.
    exponent = ((largest.view(fly.u32) & 0x7FFFFFFF) + 0x1FFFFF >> 23) - 8
    codes = (values * (254 - exponent << 23).view(fly.f32)).to(fly.f8e4m3fn)
    for start, stored, wanted in (
        (data + group * GROUP, codes, is_plain),
        (scales + group, fly.where(is_plain, exponent, 0).to(fly.u8), True),
        (data + group * GROUP, rotated.to(fly.bf16), ~is_plain),
    ):
        content = stored.view(fly.u8)
        fly.store(cache, (block, start + fly.arange(content.shape[1])), content, mask=exists & wanted, check=False)


def read_rows(cache: fly.Tensor, block_size: int, slots: fly.Tile, threads: int) -> tuple[Rows, fly.Tile]:
    """The rows of `slots` [rows, 1, 1], with zeros where the cache has no such slot; and where it has."""
    exists, block, data, scales = _locate(cache, block_size, slots)
    count = slots.shape[0]
    lanes = threads // count
    group = fly.arange(GROUPS)[:, None]

    def read(offsets: fly.Tile, layout: str) -> fly.Tile:
        loaded = fly.load(cache, (block, offsets), mask=exists, check=False)
        return fly.with_layout(loaded, f"t{count}@{lanes}, {layout}")

    # A thread has a piece of each group of one row, so that it needs one address and one load for all the scales.
    codes = read(data + group[:-1] * GROUP + fly.arange(GROUP), f"r{GROUPS - 1}, t{lanes}@1 r{GROUP // lanes}")
    rotated = read(data + PLAIN + fly.arange(2 * GROUP), f"r1, t{lanes}@1 r{2 * GROUP // lanes}")
    return Rows(codes, rotated, read(scales + group, f"r{GROUPS}, r1")), exists


def decode_rows(rows: Rows, dtype: fly.DType) -> fly.Tile:
    """As [rows, 8, 64]."""
    plain = _scaled(rows.codes, rows.scales[:, :-1], dtype)
    return fly.concatenate([plain, rows.rotated.view(fly.bf16).to(dtype)], axis=1)


@fly.func
def read_group(
    cache: fly.Tensor, block_size: int, slots: fly.Tile, threads: int, group: fly.Tile, dtype: fly.DType
) -> tuple[fly.Tile, fly.Tile]:
    """One group of the rows of `slots` [rows, 1], decoded; and which slots the cache has."""
    exists, block, data, scales = _locate(cache, block_size, slots)
    count = slots.shape[0]
    lanes = threads // count

    def read(start: fly.Tile, size: int) -> fly.Tile:
        loaded = fly.load(cache, (block, start + fly.arange(size)), mask=exists, check=False)
        return fly.with_layout(loaded, f"t{count}@{lanes}, t{lanes}@1 r{size // lanes}")

    if group < GROUPS - 1:
        scale = fly.load(cache, (block, scales + group), mask=exists, check=False)
        values = _scaled(read(data + group * GROUP, GROUP), scale, dtype)
    else:
        values = read(data + PLAIN, 2 * GROUP).view(fly.bf16).to(dtype)
    return values, exists


def _scaled(codes: fly.Tile, scales: fly.Tile, dtype: fly.DType) -> fly.Tile:
    return codes.view(fly.f8e4m3fn).to(dtype) * (scales.to(fly.u32) << 23).view(fly.f32).to(dtype)
