"""The baselines for DeepSeek-V4, in Triton: a fused insert, and split attention with 16 heads to a program.

With `overlap`, a kernel uses dependent launch, as the operators do. Block sizes are powers of two.
"""

import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baselines.overlap import launched, start


class Config(NamedTuple):
    rows: int
    warps: int
    stages: int
    blocks: int  # how many programs to aim for
    merged: int  # dimensions in one program of the merge


INSERT_SETTINGS = [(1, 1), (1, 2), (4, 4), (4, 8)]  # heads in a program, and its warps
TILINGS = [(16, 4, 2), (32, 4, 2), (32, 8, 2), (64, 8, 1)]
CONFIGS = [Config(*t, *rest) for t in TILINGS for rest in itertools.product((0, 128, 256, 512), (64, 512))]


@triton.jit
def _rotate(x, table, ROWS: tl.constexpr):
    pair = tl.arange(0, 256)[None, :] - 224
    cos, sin = tl.load(table + pair, pair >= 0, 1.0), tl.load(table + 32 + pair, pair >= 0, 0.0)
    u, v = tl.split(tl.reshape(x, (ROWS, 256, 2)))
    return tl.reshape(tl.join(tl.fma(u, cos, -(v * sin)), tl.fma(u, sin, v * cos)), (ROWS, 512))


@triton.jit
def _insert(
    q, kv, cache, slots, positions, cos_sin, eps, pitch, count,
    H: tl.constexpr, B: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, part, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, 512)[None, :]
    start(OVERLAP)
    table = cos_sin + tl.load(positions + token) * 64
    if part < H // HEADS:
        where = q + (token * H + part * HEADS + tl.arange(0, HEADS)[:, None]) * 512 + dims
        x = tl.load(where).to(tl.float32)
        x = _rotate(x, table, HEADS) * tl.rsqrt(tl.sum(x * x, 1) / 512 + eps)[:, None]
        tl.store(where, x.to(q.dtype.element_ty))
    else:
        slot, row = tl.load(slots + token), tl.load(kv + token * 512 + dims).to(tl.float32)
        rotated = _rotate(row, table, 1).to(kv.dtype.element_ty).to(tl.float32).to(tl.bfloat16)
        exists, block, groups = (slot >= 0) & (slot < count), cache + slot // B * pitch, tl.reshape(row, (8, 64))
        exponent = ((tl.maximum(tl.max(tl.abs(groups), 1), 1e-4).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        codes = (groups * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float8e4nv)
        data, group = block + slot % B * 576, tl.arange(0, 8)
        tl.store(data + dims, tl.reshape(codes, (1, 512)).to(tl.uint8, bitcast=True), exists & (dims < 448))
        tl.store(data.to(tl.pointer_type(tl.bfloat16)) + (dims - 224), rotated, exists & (dims >= 448))
        tl.store(block + 576 * B + slot % B * 8 + group, tl.where(group < 7, exponent, 0).to(tl.uint8), exists)


def insert(q, kv, cache, slots, positions, cos_sin, eps, setting, overlap):
    (tokens, heads, _), (blocks, size, _) = q.shape, cache.shape
    _insert[tokens, heads // setting[0] + 1](
        q, kv, cache, slots, positions, cos_sin, eps, cache.stride(0), blocks * size, heads, size, setting[0],
        num_warps=setting[1], **launched(overlap),
    )  # fmt: skip
    return q


@triton.jit
def _decode(data, scales, exists, START: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, TYPE: tl.constexpr):
    codes = tl.load(data[:, None] + START + tl.arange(0, N)[None, :], exists[:, None], 0)
    factors = tl.load(scales[:, None] + START // 64 + tl.arange(0, N // 64)[None, :], exists[:, None], 0)
    factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(TYPE)
    values = tl.reshape(codes.to(tl.float8e4nv, bitcast=True).to(TYPE), (ROWS, N // 64, 64))
    return tl.reshape(values * factors[:, :, None], (ROWS, N))


@triton.jit
def _columns(rows, START: tl.constexpr, N: tl.constexpr):
    return rows[:, None] + START + tl.arange(0, N)[None, :]


@triton.jit(do_not_specialize=["main_shift", "main_count", "main_width", "extra_shift", "extra_count", "extra_width"])
def _attend(
    q, main, main_indices, main_lengths, main_pitch, main_shift, main_count, main_width,
    extra, extra_indices, extra_lengths, extra_pitch, extra_shift, extra_count, extra_width,
    factor, sink, out, sums, statistics, H: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The 448 FP8 dimensions go as 256, 128 and 64, so that no tile is padded."""
    token, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kind: tl.constexpr = q.dtype.element_ty
    heads = tl.program_id(2) * 16 + tl.arange(0, 16)
    start(OVERLAP)
    main_length, extra_length = tl.load(main_lengths + token), tl.load(extra_lengths + token, extra_width > 0, 0)
    rows, boundary = q + (token * H + heads) * 512, tl.cdiv(main_width, ROWS) * ROWS
    q0, q1 = tl.load(_columns(rows, 0, 256)), tl.load(_columns(rows, 256, 128))
    q2, q3 = tl.load(_columns(rows, 384, 64)), tl.load(_columns(rows, 448, 64))
    peak, total = tl.full((16,), -3e38, tl.float32), tl.zeros((16,), tl.float32)
    a0, a1 = tl.zeros((16, 256), tl.float32), tl.zeros((16, 128), tl.float32)
    a2, a3 = tl.zeros((16, 64), tl.float32), tl.zeros((16, 64), tl.float32)
    for first in range(split * ROWS, boundary + extra_length, splits * ROWS):
        is_main = first < boundary
        entries = tl.where(is_main, first, first - boundary) + tl.arange(0, ROWS)
        indices = tl.where(is_main, main_indices + token * main_width, extra_indices + token * extra_width)
        slot = tl.load(indices + entries, entries < tl.where(is_main, main_length, extra_length), -1)
        exists = (slot >= 0) & (slot < tl.where(is_main, main_count, extra_count))
        shift, cache = tl.where(is_main, main_shift, extra_shift), tl.where(is_main, main, extra)
        block, row = (
            (slot >> shift).to(tl.int64) * tl.where(is_main, main_pitch, extra_pitch),
            slot & ((1 << shift) - 1),
        )
        data, scales = cache + (block + row * 576), cache + (block + ((72 << shift) + row) * 8)
        z0, z1 = _decode(data, scales, exists, 0, 256, ROWS, kind), _decode(data, scales, exists, 256, 128, ROWS, kind)
        z2 = _decode(data, scales, exists, 384, 64, ROWS, kind)
        halves = cache.to(tl.pointer_type(tl.bfloat16)) + tl.multiple_of((block + row * 576) >> 1, 8)
        z3 = tl.load(_columns(halves, 224, 64), exists[:, None], 0.0).to(tl.float32).to(kind)
        scores = tl.dot(q3, z3.T, tl.dot(q2, z2.T, tl.dot(q1, z1.T, tl.dot(q0, z0.T))))
        scores = tl.where(exists[None, :], scores * factor, float("-inf"))
        raised = tl.maximum(peak, tl.max(scores, 1))
        powers, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(peak - raised)
        peak, total, p = raised, total * shrink + tl.sum(powers, 1), powers.to(kind)
        a0, a1 = tl.dot(p, z0, a0 * shrink[:, None]), tl.dot(p, z1, a1 * shrink[:, None])
        a2, a3 = tl.dot(p, z2, a2 * shrink[:, None]), tl.dot(p, z3, a3 * shrink[:, None])
    places = (token * H + heads) * splits + split
    if splits == 1:
        share = tl.where(total > 0, 1 / (total + tl.exp2(tl.load(sink + heads) * 1.442695041 - peak)), 0)[:, None]
        _write(out + places * 512, a0 * share, a1 * share, a2 * share, a3 * share)
    else:
        _write(sums + places * 512, a0, a1, a2, a3)
        tl.store(statistics + 2 * places, peak)
        tl.store(statistics + 2 * places + 1, total)


@triton.jit
def _write(rows, a0, a1, a2, a3):
    tl.store(_columns(rows, 0, 256), a0)
    tl.store(_columns(rows, 256, 128), a1)
    tl.store(_columns(rows, 384, 64), a2)
    tl.store(_columns(rows, 448, 64), a3)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    sums, statistics, sink, out, splits, H: tl.constexpr, S: tl.constexpr, N: tl.constexpr, OVERLAP: tl.constexpr
):
    head, dims = tl.program_id(0), tl.program_id(1) * N + tl.arange(0, N)
    places, exists = head * splits + tl.arange(0, S), tl.arange(0, S) < splits
    start(OVERLAP)
    values = tl.load(sums + places[:, None] * 512 + dims[None, :], exists[:, None], 0.0)
    peaks, totals = tl.load(statistics + 2 * places, exists, -3e38), tl.load(statistics + 2 * places + 1, exists, 0.0)
    level, peak = tl.load(sink + head % H) * 1.442695041, tl.max(peaks)
    shares = tl.exp2(peaks - peak)
    total = tl.sum(totals * shares)
    share = tl.where(total > 0, 1 / (total + tl.exp2(level - peak)), 0)
    tl.store(out + head * 512 + dims, tl.sum(values * shares[:, None], 0) * share)


def count_splits(q, main_indices, extra_indices, config):
    chunks = sum(triton.cdiv(each.shape[1], config.rows) for each in (main_indices, extra_indices) if each is not None)
    return max(min(config.blocks // (len(q) * q.shape[1] // 16), chunks, 128), 1)


def attend(q, main, main_indices, main_lengths, scale, sink, out, extra, extra_indices, extra_lengths, config, overlap):
    def described(cache, indices, lengths):
        blocks, size, _ = cache.shape
        return cache, indices, lengths, cache.stride(0), size.bit_length() - 1, blocks * size, indices.shape[1]

    (tokens, heads, _), first = q.shape, described(main, main_indices, main_lengths)
    second = (*first[:-1], 0) if extra is None else described(extra, extra_indices, extra_lengths)
    splits = count_splits(q, main_indices, extra_indices, config)
    sums, statistics = (q.new_empty(tokens, heads, splits, n, dtype=torch.float32) for n in (512, 2))
    _attend[tokens, splits, heads // 16](
        q, *first, *second, scale * math.log2(math.e), sink, out, sums, statistics, heads, config.rows,
        num_warps=config.warps, num_stages=config.stages, **launched(overlap),
    )  # fmt: skip
    if splits > 1:
        capacity = triton.next_power_of_2(splits)
        width = min(config.merged, 8192 // capacity)
        _merge[tokens * heads, 512 // width](
            sums, statistics, sink, out, splits, heads, capacity, width,
            num_warps=min(max(capacity * width // 512, 1), 4), **launched(overlap),
        )  # fmt: skip
    return out
