"""Kimi-K3's route-sort for one token in Triton, as a baseline."""

import torch
import triton
import triton.language as tl

from baselines.overlap import launched, start

WARPS = [1, 2, 4, 8, 16]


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


def route_sort(logits, bias, warps, overlap=False):
    f32, i32 = torch.float32, torch.int32
    sizes = [(16, f32), (16, i32), (512, i32), (512, f32), (16, i32), (2, i32)]
    outputs = [torch.empty(size, dtype=dtype, device="cuda") for size, dtype in sizes]
    _route_sort[(1,)](logits, bias, *outputs, num_warps=warps, **launched(overlap))
    return outputs
