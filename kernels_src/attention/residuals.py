"""`attn_res`: a token's residual as a mix of its running sum and of earlier snapshots of that, weighed by a softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.norms import check_eps
from flydsl.kernels.softmax import LOWEST

_NAME = "attn_res"
_STAGES = 4
_THREAD_ELEMENTS = 16  # of a candidate
_MAX_THREADS = 1024
_MAX_WIDTH = 1 << 16
_CANCELLED = 2.0**-8  # a difference that is so small a part of its terms has lost too many bits


class _Form(NamedTuple):
    """What the kernel is compiled for."""

    width: int
    writes: bool  # the prefix to a block
    early: bool  # the previous kernel writes only the prefix and the delta, and the next reads only weights early


def _sums(*vectors: fly.Tile) -> list[fly.Tile]:
    """Of each, in one exchange between the waves."""
    return list(fly.sum(fly.stack(vectors), axis=1))


def _inverse_rms(squares: fly.Tile, eps: float, form: _Form) -> fly.Tile:
    return fly.rsqrt(fly.fma(squares, 1 / form.width, eps))


def _weights(peak: fly.Tile, score: fly.Tile) -> tuple[fly.Tile, fly.Tile, fly.Tile]:
    """For a running softmax: those of the candidates so far and of a new one, and the new peak."""
    new_peak = fly.maximum(peak, score)
    return fly.exp(peak - new_peak), fly.exp(score - new_peak), new_peak


@fly.kernel(dependent_launch=True)
def mix(
    prefix: fly.Tensor,
    blocks: fly.Tensor,
    res_weight: fly.Tensor,
    rms_weight: fly.Tensor,
    eps: float,
    out_norm_weight: fly.Tensor | None,
    delta: fly.Tensor | None,
    valid: int,
    written: int,
    out: fly.Tensor,
    form: fly.Constexpr[_Form],
) -> None:
    """The snapshots are mixed first, so that in a model that is over before the previous kernel is."""
    if form.early:
        fly.release_dependents(before_wait=True)
    token = fly.block_id(0)
    columns = fly.arange(form.width)

    def weight(tensor: fly.Tensor) -> fly.Tile:
        return fly.load(tensor, columns, early=form.early).to(fly.f32)

    query = weight(res_weight) * weight(rms_weight)
    gamma = None if out_norm_weight is None else weight(out_norm_weight)
    peak = fly.full((), LOWEST)
    total = fly.zeros(())
    sums = fly.zeros(form.width)
    for block in fly.range(valid, stages=_STAGES):
        is_kept = block != written
        snapshot = fly.load(blocks, (block, token, columns), mask=is_kept, early=form.early).to(fly.f32)
        squares, product = _sums(snapshot * snapshot, snapshot * query)
        score = fly.where(is_kept, product * _inverse_rms(squares, eps, form), -math.inf)
        fade, share, peak = _weights(peak, score)
        total = fly.fma(total, fade, share)
        sums = fly.fma(snapshot, share, sums * fade)
    sums_squared = fly.sum(sums * sums)

    fly.release_dependents()
    latest = prefix[token, columns]
    if delta is not None:
        latest += delta[token, columns]
        prefix[token, columns] = latest
    if form.writes:
        blocks[written, token, columns] = latest
    values = latest.to(fly.f32)
    squares, product, overlap = _sums(values * values, values * query, values * sums)
    fade, share, _ = _weights(peak, product * _inverse_rms(squares, eps, form))
    share *= fly.where((written >= 0) & (written < valid), 2.0, 1.0)  # if it has replaced a snapshot
    scale = 1 / fly.fma(total, fade, share)
    fade *= scale
    share *= scale
    mixed = fly.fma(values, share, sums * fade).to(out.dtype)
    if gamma is not None:  # the mix's own squares follow from those sums, and need no second exchange
        rounded = mixed.to(fly.f32)
        own_squares = fade * fade * sums_squared + share * share * squares
        mixed_squares = own_squares + 2 * fade * share * overlap
        if mixed_squares < _CANCELLED * own_squares:
            mixed_squares = fly.sum(rounded * rounded)
        mixed = (rounded * _inverse_rms(mixed_squares, eps, form) * gamma).to(out.dtype)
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
    if not 0 <= num_valid_blocks <= count:
        raise ValueError(f"{_NAME}: num_valid_blocks must be from 0 to {count}, got {num_valid_blocks}")
    if block_write_idx >= count:
        raise ValueError(f"{_NAME}: block_write_idx must be below the {count} blocks, got {block_write_idx}")
    if not 0 < width <= _MAX_WIDTH:
        raise ValueError(f"{_NAME}: prefix must have 1 to {_MAX_WIDTH} columns, got {width}")
    threads = min(64 * fly.cdiv(width, 64 * _THREAD_ELEMENTS), _MAX_THREADS)
    form = _Form(width, block_write_idx >= 0, early)
    weights = res_weight, rms_weight, eps, out_norm_weight
    mix.options(threads=threads)[tokens](prefix, blocks, *weights, delta, num_valid_blocks, block_write_idx, out, form)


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
        found = list(blocks.shape) if isinstance(blocks, torch.Tensor) else type(blocks).__name__
        raise TypeError(f"{_NAME}: blocks must be a tensor [n, T, width], got {found}")
    check_eps(_NAME, eps)
    if isinstance(res_weight, torch.Tensor) and res_weight.ndim == 2:  # as a checkpoint has it
        res_weight = res_weight.squeeze(0)
    valid = len(blocks) if num_valid_blocks is None else num_valid_blocks
    with torch.no_grad():  # weights are usually parameters, and the op has no gradient
        out: torch.Tensor = attn_res_op(
            prefix, blocks, res_weight, rms_weight, eps, out_norm_weight, delta, valid, block_write_idx, False
        )
    return out
