"""Kimi-K3's routing and MXFP4 experts for one token in Triton, as a baseline. The weights are in their plain layout."""

import itertools

import torch
import triton
import triton.language as tl
from triton_overlap import launched, start

ROUTE_SETTINGS = [1, 2, 4, 8, 16]  # warps
# Rows, depth, warps and stages.
GATE_UP_SETTINGS = list(itertools.product([16, 32, 64], [256, 512], [4], [3, 5]))
DOWN_SETTINGS = list(itertools.product([64, 128, 256], [128], [4, 8], [3]))


@triton.jit
def _route_sort(
    logits, bias, weights, ids, sorted_ids, sorted_weights, sorted_experts, num_valid, OVERLAP: tl.constexpr
):
    start(OVERLAP)
    expert, slot = tl.arange(0, 1024), tl.arange(0, 16)
    real = expert < 896
    choice = tl.sigmoid(tl.load(logits + expert, real)) + tl.load(bias + expert, real).to(tl.float32)
    bits = tl.where(real, choice, -float("inf")).to(tl.int32, bitcast=True)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | 1023 - expert
    best = (1023 - (tl.topk(keys, 16) & 1023)).to(tl.int32)
    score = tl.sigmoid(tl.load(logits + best))
    weight = score / tl.sum(score)
    tl.store(weights + slot, weight)
    tl.store(ids + slot, best)
    block = tl.sum((best[None, :] < best[:, None]).to(tl.int32), 1)
    row = tl.arange(0, 32)[None, :]
    tl.store(sorted_experts + block, best)
    tl.store(sorted_ids + block[:, None] * 32 + row, tl.where(row == 0, slot[:, None] << 24, 16 << 24 | 1))
    tl.store(sorted_weights + block[:, None] * 32 + row, tl.where(row == 0, weight[:, None], 0.0))
    tl.store(num_valid + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, 512, 1))


@triton.jit
def _matrix_vector(w, scale, x, rows, ROWS: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr):
    total = tl.zeros((ROWS, 16), tl.float32)
    first = tl.arange(0, 16)[None, :] == 0
    for k in range(0, K, DEPTH):
        codes = tl.load(w + rows[:, None] * (K // 2) + k // 2 + tl.arange(0, DEPTH // 2)[None, :])
        factors = tl.load(scale + rows[:, None] * (K // 32) + k // 32 + tl.arange(0, DEPTH // 32)[None, :])
        column = tl.where(first, tl.load(x + k + tl.arange(0, DEPTH))[:, None], 0.0).to(x.dtype.element_ty)
        if column.dtype == tl.float16:
            total = tl.dot_scaled(codes, factors, "e2m1", column, None, "fp16", total, fast_math=True)
        else:
            total = tl.dot_scaled(codes, factors, "e2m1", column, None, "bf16", total, fast_math=True)
    return tl.sum(total, 1)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _gate_up(
    x,
    ids,
    w1,
    w1_scale,
    hidden,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    LIMIT: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """SiLU with a LIMIT, or else SiTU."""
    start(OVERLAP)
    route, both = tl.program_id(1), tl.arange(0, 2 * ROWS)
    rows = tl.load(ids + route).to(tl.int64) * 2 * INNER + tl.program_id(0) * ROWS + both // 2 + both % 2 * INNER
    gate, up = tl.split(_matrix_vector(w1, w1_scale, x, rows, 2 * ROWS, WIDTH, DEPTH).reshape(ROWS, 2))
    if LIMIT > 0:
        gate = tl.minimum(gate, LIMIT)
        value = gate * tl.sigmoid(gate) * tl.clamp(up, -LIMIT, LIMIT)
    else:
        value = 4 * _tanh(gate / 4) * tl.sigmoid(gate) * 25 * _tanh(up / 25)
    tl.store(hidden + route * INNER + tl.program_id(0) * ROWS + tl.arange(0, ROWS), value)


@triton.jit
def _down(
    hidden,
    ids,
    weights,
    w2,
    w2_scale,
    routes,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    start(OVERLAP)
    route, columns = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(ids + route).to(tl.int64) * WIDTH + columns
    value = _matrix_vector(w2, w2_scale, hidden + route * INNER, rows, ROWS, INNER, DEPTH)
    tl.store(routes + route * WIDTH + columns, value * tl.load(weights + route))


@triton.jit
def _sum_routes(routes, out, WIDTH: tl.constexpr, TOPK: tl.constexpr, OVERLAP: tl.constexpr):
    start(OVERLAP)
    route, columns = tl.arange(0, 16)[:, None], tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + columns, tl.sum(tl.load(routes + route * WIDTH + columns[None, :], route < TOPK, 0.0), 0))


def route_sort(logits, bias, warps, overlap=False):
    f32, i32 = torch.float32, torch.int32
    sizes = [(16, f32), (16, i32), (512, i32), (512, f32), (16, i32), (2, i32)]
    outputs = [torch.empty(size, dtype=dtype, device="cuda") for size, dtype in sizes]
    _route_sort[(1,)](logits, bias, *outputs, num_warps=warps, **launched(overlap))
    return outputs


def gate_up(x, ids, w1, w1_scale, setting, overlap=False, limit=0.0):
    (rows, depth, warps, stages), width, inner = setting, x.shape[1], w1.shape[1] // 2
    hidden, options = x.new_empty(ids.numel(), inner), {"num_warps": warps, "num_stages": stages, **launched(overlap)}
    _gate_up[inner // rows, ids.numel()](x, ids, w1, w1_scale, hidden, width, inner, rows, depth, limit, **options)
    return hidden


def down(hidden, ids, weights, w2, w2_scale, setting, overlap=False):
    (rows, depth, warps, stages), width, inner, topk = setting, w2.shape[1], 2 * w2.shape[2], ids.numel()
    routes, out = weights.new_empty(topk, width), hidden.new_empty(1, width)
    options = {"num_warps": warps, "num_stages": stages, **launched(overlap)}
    _down[width // rows, topk](hidden, ids, weights, w2, w2_scale, routes, width, inner, rows, depth, **options)
    _sum_routes[(width // 128,)](routes, out, width, topk, **launched(overlap))
    return out
