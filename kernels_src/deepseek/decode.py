"""`sparse_mla_decode`: attention over the rows that each token lists in one or two packed caches."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.deepseek import tuning as dsv4_tuning
from flydsl.kernels.deepseek.attention import HEADS, LOG2_E, Tiling, attend, attend_group, merge
from flydsl.kernels.deepseek.cache import DIM, GROUPS, ROW_BYTES, as_blocks
from flydsl.kernels.targets import wave_lanes

_NAME = "sparse_mla_decode"
_MAX_SPLITS = 128
_MAX_WIDTH = 1 << 30  # of both lists, whose entries are counted in 32 bits
_ROWS = 32  # in a chunk of the d-split, and the unit in which the rules below count work
# A block that sums its scores in 8 parts has few enough registers to share a multiprocessor.
_KERNELS = {8: attend.options(blocks_per_sm=2), 4: attend}


def _chunks(call: fly.Call) -> int:
    return int(fly.cdiv(call.window, _ROWS) + fly.cdiv(call.extra, _ROWS))


def _unsplit_blocks(call: fly.Call) -> int:
    return int(call.tokens * fly.cdiv(call.heads, HEADS))


def _refuse_d_split(call: fly.Call) -> str | None:
    fits = 0 < _chunks(call) <= _MAX_SPLITS and _unsplit_blocks(call) * _chunks(call) <= 1024
    return None if fits else "its workspace holds every chunk's sums, so it serves only few tokens and short lists"


def _refuse_blocks(call: fly.Call) -> str | None:
    return None if call.tiling else "the d-split takes one chunk to a block"


def _heuristic(stage: str, call: fly.Call) -> str:
    chunks = _chunks(call)
    blocks = _unsplit_blocks(call)
    if stage == "tiling":
        return "16x8" if blocks * chunks <= 8 else "32x8" if blocks * chunks <= 320 and blocks < 64 else "32x4"
    return "unsplit" if blocks >= 64 and chunks <= 5 else "128"  # a merge costs about as much as 3 chunks do


_STAGES = {
    "tiling": [
        *(fly.Variant(f"{rows}x{depths}", Tiling(rows, depths)) for rows, depths in ((16, 8), (32, 8), (32, 4))),
        fly.Variant("d_split", None, refuse=_refuse_d_split, fast_path="qk_d_split"),
    ],
    # How many blocks to aim for, by splitting each token's rows.
    "blocks": [
        *(fly.Variant(str(n), n, refuse=_refuse_blocks, fast_path="split_attention") for n in (128, 256)),
        fly.Variant("unsplit", 0),
    ],
}


def _key(q: torch.Tensor, _: torch.Tensor, main_indices: torch.Tensor, *rest: Any) -> dict[str, Any]:
    extra = 0 if rest[-2] is None else rest[-2].shape[1]
    return {"tokens": len(q), "heads": q.shape[1], "dtype": q.dtype, "window": main_indices.shape[1], "extra": extra}


@fly.autotune(
    f"flydsl::{_NAME}",
    stages=_STAGES,
    key=_key,
    heuristic=_heuristic,
    reference=dsv4_tuning.decode_reference,
    outputs=("out",),
    example=dsv4_tuning.decode_examples,
    models={
        "deepseek_v4": [
            ({"heads": 16, "dtype": "float16", "window": 128, "extra": extra}, (1, 16, 64))
            for extra in (0, 32, 512, 2048)
        ]
    },
    tune_on_first_call=False,
)
def run_decode(
    q: torch.Tensor,
    main_cache: torch.Tensor,
    main_indices: torch.Tensor,
    main_lengths: torch.Tensor,
    scale: float,
    attn_sink: torch.Tensor,
    out: torch.Tensor,
    extra_cache: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_lengths: torch.Tensor | None,
    *,
    tiling: Tiling | None,
    blocks: int,
) -> None:
    tokens, heads, _ = q.shape
    groups = fly.cdiv(q.shape[1], HEADS)
    main = as_blocks(_NAME, "main_cache", main_cache), main_indices, main_lengths
    extra = None if extra_cache is None else as_blocks(_NAME, "extra_cache", extra_cache), extra_indices, extra_lengths
    block_sizes = tuple(cache.shape[1] for cache in (main_cache, extra_cache) if cache is not None)
    inputs = q, *main, *extra, block_sizes, scale * LOG2_E
    rows = tiling.rows if tiling else _ROWS
    chunks = sum(fly.cdiv(each.shape[1], rows) for each in (main_indices, extra_indices) if each is not None)
    if tiling is None:
        parts = q.new_empty(tokens, chunks, GROUPS, heads, rows, dtype=torch.float32)
        partial = _workspace(q, chunks)
        for outputs in (None, None), partial:
            attend_group[tokens, chunks, groups * GROUPS](*inputs, parts, *outputs, rows)
    else:
        splits = max(min(blocks // (tokens * groups), chunks, _MAX_SPLITS), 1)
        wave = wave_lanes(fly.target_of(q.device))
        launch = _KERNELS[tiling.depths][tokens, splits, groups]
        options = tiling, splits < chunks, wave
        if splits == 1:
            launch(*inputs, attn_sink, out, None, *options)
            return
        partial = _workspace(q, splits)
        launch(*inputs, attn_sink, *partial, *options)
    capacity = partial[1].shape[-1]
    lanes = fly.cdiv(capacity, 4 if capacity <= 16 else 8)  # a thread adds up that many splits
    merge[tokens, heads, lanes](*partial, attn_sink, out, capacity, lanes)


def _workspace(q: torch.Tensor, splits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each split's sums, and its statistics. Those have room for a power of two, which `merge` is compiled for."""
    capacity = 1 << (splits - 1).bit_length()
    sums, statistics = (q.new_empty(*q.shape[:2], *n, dtype=torch.float32) for n in ((splits, DIM), (2, capacity)))
    return sums, statistics


@fly.op(
    f"flydsl::{_NAME}",
    f"""(q: f16|bf16[T, H, {DIM}], main_cache: u8[N, B, {ROW_BYTES}], main_indices: i32[T, W], main_lengths: i32[T],
        scale: float, attn_sink: f32[H], mut out: q.dtype[T, H, {DIM}],
        extra_cache: u8[M, C, {ROW_BYTES}]?, extra_indices: i32[T, X]?, extra_lengths: i32[T]?) -> ()""",
)
def _decode_op(
    q: torch.Tensor,
    main_cache: torch.Tensor,
    main_indices: torch.Tensor,
    main_lengths: torch.Tensor,
    scale: float,
    attn_sink: torch.Tensor,
    out: torch.Tensor,
    extra_cache: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_lengths: torch.Tensor | None,
) -> None:
    extra = extra_cache, extra_indices, extra_lengths
    if len({each is None for each in extra}) > 1:
        raise ValueError(f"{_NAME}: extra_cache, extra_indices and extra_lengths must be given together")
    if (width := sum(each.shape[1] for each in (main_indices, extra_indices) if each is not None)) > _MAX_WIDTH:
        raise ValueError(f"{_NAME}: a token may list up to {_MAX_WIDTH} rows, got indices {width} wide")
    if q.numel():
        run_decode(q, main_cache, main_indices, main_lengths, scale, attn_sink, out, *extra)


def _without_kv_head(indices: Any) -> Any:
    return indices.squeeze(1) if isinstance(indices, torch.Tensor) and indices.ndim == 3 else indices


def sparse_mla_decode(
    q: torch.Tensor,
    main_cache: torch.Tensor,
    main_indices: torch.Tensor,
    main_lengths: torch.Tensor,
    scale: float,
    attn_sink: torch.Tensor,
    out: torch.Tensor,
    extra_cache: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_lengths: torch.Tensor | None = None,
) -> torch.Tensor:
    """Writes to `out`, and returns, the attention of q [T, H, 512] over the rows that each token lists.

    An entry of the indices, [T, W] or [T, 1, W], counts if it lies within the token's length and its cache has that
    slot. `attn_sink` [H] is a score without a row, and is not scaled.
    """
    main = main_cache, _without_kv_head(main_indices), main_lengths
    _decode_op(q, *main, scale, attn_sink, out, extra_cache, _without_kv_head(extra_indices), extra_lengths)
    return out
