"""The baseline for many tokens: a grouped GEMM in Triton on the checkpoint's own layout, with the activation fused.

It takes routes that are already sorted, so that it can be given the same sort as the kernels that it is compared with.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from timing import fastest

from flydsl.kernels.routing.routes import Routing
from flydsl.kernels.routing.sorting import sort_routes


class Config(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    weights_first: bool


@triton.jit
def _product(x, x_scale, w, w_scale, rows, start, total, K: tl.constexpr, BK: tl.constexpr, MODE: tl.constexpr):
    """`total` plus x times these rows of the weights. MODE is "fp8", "fp4", or "fp4 first" for a transposed total."""
    if MODE == "fp8":
        tile = tl.load(w + rows[None, :] * K + start + tl.arange(0, BK)[:, None])
        scale = tl.load(w_scale + tl.min(rows) // 128 * (K // 128) + start // 128)
        total += tl.dot(x, tile) * (x_scale * scale)[:, None]
    else:
        tile = tl.load(w + rows[:, None] * (K // 2) + start // 2 + tl.arange(0, BK // 2)[None, :])
        scale = tl.load(w_scale + rows[:, None] * (K // 32) + start // 32 + tl.arange(0, BK // 32)[None, :])
        if MODE == "fp4":
            total = tl.dot_scaled(x, None, "bf16", tile.T, scale, "e2m1", total, fast_math=True)
        else:
            total = tl.dot_scaled(tile, scale, "e2m1", x.T, None, "bf16", total, fast_math=True)
    return total


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _stage(
    x, x_scales, w, w_scale, out, entries, route_weights, experts, count, tokens,
    N: tl.constexpr, K: tl.constexpr, TOPK: tl.constexpr, PARTS: tl.constexpr, MODE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    block, columns = tl.program_id(0) // (N // BN), tl.program_id(0) % (N // BN) * BN + tl.arange(0, BN)
    if block * BM >= tl.load(count):
        return
    rows = block * BM + tl.arange(0, BM)
    entry, expert = tl.load(entries + rows), tl.load(experts + block).to(tl.int64)
    token = entry & 0xFFFFFF
    real, source = token < tokens, token if PARTS == 2 else rows
    w += expert * (PARTS * N * K if MODE == "fp8" else PARTS * N * K // 2)
    w_scale += expert * (PARTS * N * K // (128 * 128 if MODE == "fp8" else 32))
    first = tl.zeros((BN, BM) if MODE == "fp4 first" else (BM, BN), tl.float32)
    second = first
    for start in range(0, K, BK):
        tile = tl.load(x + source[:, None] * K + start + tl.arange(0, BK)[None, :], real[:, None], 0.0)
        scale = tl.load(x_scales + source * (K // 128) + start // 128, real, 0.0) if MODE == "fp8" else 1.0
        first = _product(tile, scale, w, w_scale, columns, start, first, K, BK, MODE)
        if PARTS == 2:
            second = _product(tile, scale, w, w_scale, N + columns, start, second, K, BK, MODE)
    if PARTS == 2 and MODE == "fp8":
        first = first * tl.sigmoid(first) * second
    elif PARTS == 2:
        first = 4 * _tanh(first / 4) * tl.sigmoid(first) * 25 * _tanh(second / 25)
    result = first.T if MODE == "fp4 first" else first
    if PARTS == 1:
        result *= tl.load(route_weights + rows)[:, None]
        rows = token * TOPK + (entry >> 24)
    tl.store(out + rows[:, None] * N + columns[None, :], result.to(tl.bfloat16), real[:, None])


@triton.jit
def _quantize(x, values, scales, blocks):
    block = tl.program_id(0) * 32 + tl.arange(0, 32)
    offsets, real = block[:, None] * 128 + tl.arange(0, 128)[None, :], block < blocks
    tile = tl.load(x + offsets, real[:, None]).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(tile), 1), 1e-10) / 448
    tl.store(values + offsets, (tile * (1 / scale)[:, None]).to(tl.float8e4nv), real[:, None])
    tl.store(scales + block, scale, real)


@triton.jit
def _sum(routes, out, N: tl.constexpr, TOPK: tl.constexpr):
    token, columns = tl.program_id(1), tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for slot in tl.static_range(TOPK):
        total += tl.load(routes + (token * TOPK + slot) * N + columns).to(tl.float32)
    tl.store(out + token * N + columns, total.to(tl.bfloat16))


def _run_stage(x, w, w_scale, out, routes, shape, block_size, config):
    (tokens, topk), is_fp8, scales = shape, w.dtype is torch.float8_e4m3fn, x
    if is_fp8:
        given, x, scales = x, torch.empty_like(x, dtype=w.dtype), x.new_empty(x.numel() // 128, dtype=torch.float32)
        _quantize[(triton.cdiv(len(scales), 32),)](given, x, scales, len(scales))
    mode, width = "fp8" if is_fp8 else "fp4 first" if config.weights_first else "fp4", out.shape[-1]
    sizes = width, x.shape[1], topk, w.shape[1] // width, mode, block_size, config.columns, config.depth
    _stage[(len(routes.experts) * width // config.columns,)](
        x, scales, w, w_scale, out, *routes, tokens, *sizes, num_warps=config.warps, num_stages=config.stages
    )


def experts(x, route_weights, ids, weights, block_size, configs):
    """`weights` are w1, w2 and their scales. A stage whose config is None is left out."""
    (w1, w2, w1_scale, w2_scale), out = weights, torch.empty_like(x)
    routes = sort_routes(Routing(route_weights, ids), len(w1), block_size).routes
    hidden = x.new_empty(len(routes.experts) * block_size, w1.shape[1] // 2)
    if configs[0]:
        _run_stage(x, w1, w1_scale, hidden, routes, ids.shape, block_size, configs[0])
    if configs[1]:
        each_route = x.new_empty(*ids.shape, x.shape[1])
        _run_stage(hidden, w2, w2_scale, each_route, routes, ids.shape, block_size, configs[1])
        _sum[x.shape[1] // 512, len(x)](each_route, out, x.shape[1], ids.shape[1], num_warps=2)
    return out


def candidates(is_fp8):
    if is_fp8:
        return [Config(n, 128, warps, stages, False) for n in (64, 128) for warps in (4, 8) for stages in (3, 4)]
    shapes = (64, 128, 4, 3), (64, 64, 4, 4), (128, 64, 4, 3), (128, 64, 8, 4), (128, 128, 8, 3)
    return [*(Config(*shape, True) for shape in shapes), *(Config(*shape, False) for shape in shapes[2:4])]


def tuned(inputs, weights):
    """The block size, and the config of each stage, with which these inputs take least time."""
    configs = candidates(weights[0].dtype is torch.float8_e4m3fn)
    alone = [[(config, None) for config in configs], [(None, config) for config in configs]]

    def call_with(choice):
        return lambda _: experts(*inputs, weights, *choice)

    best = [
        (size, [fastest([(size, pair) for pair in alone[stage]], call_with, 1)[1][stage] for stage in range(2)])
        for size in (64, 128)
    ]
    return fastest(best, call_with, 2)
