"""`attn_res`: a token's residual as a mix of its running sum and of earlier snapshots of that, weighed by a softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import flydsl as fly

_NAME = "attn_res"
_GROUP = 4  # candidates that are scored together. More would not fit the registers
_THREAD_ELEMENTS = 8  # of a candidate
_MAX_THREADS = 1024
_MAX_WIDTH = 1 << 15
_MAX_BLOCKS = 64
_LOWEST = -3e38  # the peak of no scores. It is finite, so that differences from it are never NaN


class _Form(NamedTuple):
    """What the kernel is compiled for."""

    width: int
    valid: int  # blocks
    written: int  # the block that gets the prefix, or -1
    early: bool  # the previous kernel writes only the prefix and the delta


class _Softmax(NamedTuple):
    """Of the candidates so far."""

    peak: fly.Tile
    total: fly.Tile
    sums: fly.Tile

    def including(self, candidates: fly.Tile, scores: fly.Tile) -> _Softmax:
        peak = fly.maximum(self.peak, fly.max(scores))
        weights = fly.exp(scores - peak)
        fade = fly.exp(self.peak - peak)
        sums = fly.fma(self.sums, fade, fly.sum(weights[:, None] * candidates.to(fly.f32), axis=0))
        return _Softmax(peak, fly.fma(self.total, fade, fly.sum(weights)), sums)


def _scores(candidates: fly.Tile, query: fly.Tile, eps: float) -> fly.Tile:
    values = candidates.to(fly.f32)
    squares, products = fly.sum(fly.stack([values * values, values * query]), axis=2)  # in one exchange
    return products * fly.rsqrt(squares * (1 / values.shape[1]) + eps)


@fly.kernel(dependent_launch=True)
def mix(
    prefix: fly.Tensor,
    blocks: fly.Tensor,
    res_weight: fly.Tensor,
    rms_weight: fly.Tensor,
    eps: float,
    out_norm_weight: fly.Tensor | None,
    delta: fly.Tensor | None,
    out: fly.Tensor,
    form: fly.Constexpr[_Form],
) -> None:
    token = fly.block_id(0)
    columns = fly.arange(form.width)

    def weight(tensor: fly.Tensor) -> fly.Tile:
        return fly.load(tensor, columns, early=form.early)

    def running_sum() -> fly.Tile:
        fly.release_dependents()
        return prefix[token, columns] if delta is None else prefix[token, columns] + delta[token, columns]

    factors = weight(res_weight), weight(rms_weight)
    gamma = None if out_norm_weight is None else weight(out_norm_weight)
    groups = [fly.arange(first, min(first + _GROUP, form.valid)) for first in range(0, form.valid, _GROUP)]
    is_kept = [group != form.written for group in groups]
    snapshots = [
        fly.load(blocks, (group[:, None], token, columns), mask=mask[:, None], early=form.early)
        for group, mask in zip(groups, is_kept)
    ]
    latest = None if form.early else running_sum()  # if it is early, the snapshots are mixed before the wait

    query = factors[0].to(fly.f32) * factors[1].to(fly.f32)
    softmax = _Softmax(fly.full((), _LOWEST), fly.zeros(()), fly.zeros(form.width))
    for candidates, mask in zip(snapshots, is_kept):
        softmax = softmax.including(candidates, fly.where(mask, _scores(candidates, query, eps), -math.inf))

    latest = running_sum() if latest is None else latest
    if delta is not None:
        prefix[token, columns] = latest
    if form.written >= 0:
        blocks[form.written, token, columns] = latest
    mixed = latest
    if form.valid:
        copies = 2 if 0 <= form.written < form.valid else 1
        softmax = softmax.including(latest[None], _scores(latest[None], query, eps) + math.log(copies))
        mixed = (softmax.sums * (1 / softmax.total)).to(out.dtype)
    if gamma is not None:
        values = mixed.to(fly.f32)
        mixed = (values * fly.rsqrt(fly.sum(values * values) * (1 / form.width) + eps) * gamma).to(out.dtype)
    out[token, columns] = mixed


@fly.op(
    f"flydsl::{_NAME}",
    """(mut prefix: bf16|f16[T, W], mut blocks: prefix.dtype[N, T, W], res_weight: bf16|f16|f32[W],
        rms_weight: bf16|f16|f32[W], eps: float, out_norm_weight: bf16|f16|f32[W]?, delta: prefix.dtype[T, W]?,
        num_valid_blocks: int, block_write_idx: int, early: bool) -> (out: prefix.dtype[T, W])""",
    replayed=True,
)
def attn_res_op(
    prefix: torch.Tensor,
    blocks: torch.Tensor,
    res_weight: torch.Tensor,
    rms_weight: torch.Tensor,
    eps: float,
    out_norm_weight: torch.Tensor | None,
    delta: torch.Tensor | None,
    num_valid_blocks: int,
    block_write_idx: int,
    early: bool,
    out: torch.Tensor,
) -> None:
    count, tokens, width = blocks.shape
    if not 0 <= num_valid_blocks <= min(count, _MAX_BLOCKS):
        most = min(count, _MAX_BLOCKS)
        raise ValueError(f"{_NAME}: num_valid_blocks must be from 0 to {most}, got {num_valid_blocks}")
    if block_write_idx >= count:
        raise ValueError(f"{_NAME}: block_write_idx must be below the {count} blocks, got {block_write_idx}")
    if not 0 < width <= _MAX_WIDTH:
        raise ValueError(f"{_NAME}: prefix must have 1 to {_MAX_WIDTH} columns, got {width}")
    threads = min(64 * fly.cdiv(width, 64 * _THREAD_ELEMENTS), _MAX_THREADS)
    form = _Form(width, num_valid_blocks, max(block_write_idx, -1), early)
    mix.options(threads=threads)[tokens](prefix, blocks, res_weight, rms_weight, eps, out_norm_weight, delta, out, form)


def attn_res(
    prefix: torch.Tensor,
    blocks: torch.Tensor,
    res_weight: torch.Tensor,
    rms_weight: torch.Tensor,
    eps: float,
    *,
    out_norm_weight: torch.Tensor | None = None,
    delta: torch.Tensor | None = None,
    num_valid_blocks: int | None = None,
    block_write_idx: int = -1,
) -> torch.Tensor:
    """Mixes `prefix` [T, width] with the valid `blocks` [n, T, width], and normalises that if there is a weight for it.

    First `delta` is added to `prefix` in place, and `prefix` is copied to `blocks[block_write_idx]` unless that is -1.
    """
    if not isinstance(blocks, torch.Tensor) or blocks.ndim != 3:
        raise TypeError(f"{_NAME}: blocks must be a tensor [n, T, width], got {getattr(blocks, 'shape', blocks)!r}")
    if isinstance(res_weight, torch.Tensor) and res_weight.ndim == 2:  # as a checkpoint has it
        res_weight = res_weight.squeeze(0)
    valid = len(blocks) if num_valid_blocks is None else num_valid_blocks
    with torch.no_grad():  # weights are usually parameters, and the op has no gradient
        out: torch.Tensor = attn_res_op(
            prefix, blocks, res_weight, rms_weight, eps, out_norm_weight, delta, valid, block_write_idx, False
        )
    return out
