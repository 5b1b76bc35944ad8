"""The examples of quantised products in Triton, as baselines.

Each takes a launch's options, and contiguous tensors whose sizes are multiples of every tile, so it has no masks.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _int4(
    x, words, zeros, scales, parts, N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr
):
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tokens = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    split = tl.program_id(2)
    GROUPS: tl.constexpr = K // 128 // SPLITS
    total = tl.zeros([OUTPUTS, 16], tl.float32)
    for group in range(split * GROUPS, (split + 1) * GROUPS):
        packed = tl.load(words + outputs * (K // 8) + group * 16 + tl.arange(0, 16)[None, :])
        codes = ((packed[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15).reshape(OUTPUTS, 128)
        weights = (codes.to(tl.float16) - tl.load(zeros + group * N + outputs)) * tl.load(scales + group * N + outputs)
        total = tl.dot(weights, tl.load(x + tokens * K + group * 128 + tl.arange(0, 128)[:, None]), total)
    tl.store(parts + (split * tl.num_programs(1) * 16 + tokens) * N + outputs, total)


@triton.jit
def _add_up(parts, out, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.sum(tl.load(parts + tl.arange(0, SPLITS)[:, None] * size + places[None, :]), 0))


def int4_matmul(
    x: torch.Tensor, packed: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor, *, splits: int, **options: int
) -> torch.Tensor:
    tokens, depth = x.shape
    out = x.new_empty(tokens, len(packed))
    parts = out.new_empty(splits, *out.shape, dtype=torch.float32)
    words = packed.view(torch.int32)
    launch = _int4[lambda meta: (len(packed) // meta["OUTPUTS"], tokens // 16, splits)]
    launch(x, words, zeros, scales, parts, len(packed), depth, splits, **options)
    _add_up[(out.numel() // 512,)](parts, out, out.numel(), splits, BLOCK=512)
    return out


@triton.jit
def _int8(x, x_scales, w, w_scales, out, width, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    tokens = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    outputs = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], tl.int32)
    for start in range(0, depth, K):
        places = start + tl.arange(0, K)
        left = tl.load(x + tokens * depth + places[None, :])
        right = tl.load(w + outputs * depth + places[:, None])
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    scaled = total.to(tl.float32) * tl.load(x_scales + tokens) * tl.load(w_scales + outputs)
    tl.store(out + tokens * width + outputs, scaled)


def int8_matmul(
    x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, w_scales: torch.Tensor, **options: int
) -> torch.Tensor:
    out = x.new_empty(len(x), len(w), dtype=torch.bfloat16)
    _int8[lambda meta: (len(x) // meta["M"], len(w) // meta["N"])](x, x_scales, w, w_scales, out, *w.shape, **options)
    return out
