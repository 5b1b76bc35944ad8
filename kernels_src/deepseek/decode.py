"""`sparse_mla_decode`: attention over the rows that each token lists in one or two packed caches."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.deepseek import long_lists, tuning
from flydsl.kernels.deepseek.attention import Tiling, attend
from flydsl.kernels.deepseek.cache import DIM, GROUPS, ROW_BYTES, as_blocks
from flydsl.kernels.deepseek.d_split import attend_group
from flydsl.kernels.deepseek.lists import RowList
from flydsl.kernels.deepseek.splits import HEADS, launch_merge, new_workspace
from flydsl.kernels.register_limits import tight_blocks
from flydsl.kernels.softmax import LOG2_E, check_scale

_NAME = "sparse_mla_decode"
_MAX_SPLITS = 128
_MAX_WIDTH = 1 << 30  # of both lists, whose entries are counted in 32 bits
_ROWS = 32  # in a chunk of the d-split, and the unit in which the rules below count work
_MAX_D_SPLIT_CHUNKS = 1024  # of all the tokens and groups of heads together

_LONG = Tiling(rows=long_lists.ROWS, parts=1)

# Where the heuristic switches. The same figures serve every target, and suit an H100.
_MANY_BLOCKS = 64  # fill enough of the GPU with no splits
_FEW_CHUNKS = 5  # of a token, which are then not worth splitting: a merge costs about as much as 3 do
_TINY_WORK = 8  # chunks in all, up to which halving them pays
_SMALL_WORK = 320  # chunks in all, up to which summing the scores in 8 parts pays
_LARGE_WORK = 2048  # chunks in all, from which the kernel for long lists pays


def _token_chunks(call: fly.Call) -> int:
    return int(fly.cdiv(call.window, _ROWS) + fly.cdiv(call.extra, _ROWS))


def _unsplit_blocks(call: fly.Call) -> int:
    return int(call.tokens * fly.cdiv(call.heads, HEADS))


def _refuse_d_split(call: fly.Call) -> str | None:
    chunks = _token_chunks(call)
    if 0 < chunks <= _MAX_SPLITS and _unsplit_blocks(call) * chunks <= _MAX_D_SPLIT_CHUNKS:
        return None
    return "its workspace holds every chunk's sums, so it serves only few tokens and short lists"


def _refuse_long(call: fly.Call) -> str | None:
    return None if "wgmma" in fly.properties(call.target).features else "it is for a target with wgmma"


def _refuse_blocks(call: fly.Call) -> str | None:
    return None if call.tiling else "the d-split takes one chunk to a block"


def _heuristic(name: str, call: fly.Call) -> str:
    chunks = _token_chunks(call)
    blocks = _unsplit_blocks(call)
    if blocks * chunks >= _LARGE_WORK and chunks > _FEW_CHUNKS and not _refuse_long(call):
        return "256" if name == "blocks" else "64x1"
    if name == "blocks":
        return "unsplit" if blocks >= _MANY_BLOCKS and chunks <= _FEW_CHUNKS else "128"
    if blocks * chunks <= _TINY_WORK:
        return "16x8"
    if blocks * chunks <= _SMALL_WORK and blocks < _MANY_BLOCKS:
        return "32x8"
    return "32x4"


_VARIANTS = {
    "tiling": [
        fly.Variant("16x8", Tiling(rows=16, parts=8)),
        fly.Variant("32x8", Tiling(rows=32, parts=8)),
        fly.Variant("32x4", Tiling(rows=32, parts=4)),
        fly.Variant("64x1", _LONG, refuse=_refuse_long),
        fly.Variant("d_split", None, refuse=_refuse_d_split, fast_path="qk_d_split"),
    ],
    # How many blocks to aim for, by splitting each token's rows.
    "blocks": [
        fly.Variant("128", 128, refuse=_refuse_blocks, fast_path="split_attention"),
        fly.Variant("256", 256, refuse=_refuse_blocks, fast_path="split_attention"),
        fly.Variant("unsplit", 0),
    ],
}


def _width(rows: RowList | None) -> int:
    return 0 if rows is None else rows.indices.shape[1]


def _key(q: torch.Tensor, main: RowList, extra: RowList | None, *rest: Any) -> dict[str, Any]:
    tokens, heads, _ = q.shape
    return {"tokens": tokens, "heads": heads, "dtype": q.dtype, "window": _width(main), "extra": _width(extra)}


_List = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_OptionalList = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


def _list_arguments(main: RowList, extra: RowList | None) -> tuple[*_List, *_OptionalList, tuple[int, ...]]:
    """As both kernels take them: each list's cache, indices and lengths, and then the caches' block sizes."""
    first = as_blocks(_NAME, "main_cache", main.cache), main.indices, main.lengths
    if extra is None:
        return *first, None, None, None, (main.cache.shape[1],)
    second = as_blocks(_NAME, "extra_cache", extra.cache), extra.indices, extra.lengths
    return *first, *second, (main.cache.shape[1], extra.cache.shape[1])


def _kernel_for(tiling: Tiling, is_looped: bool, device: torch.device) -> tuple[fly.Kernel, tuple[Any, ...]]:
    """And the constants that end its arguments."""
    if tiling == _LONG:
        return long_lists.attend_long, ()
    gpu = fly.properties(device)
    # A block that sums its scores in 8 parts has few enough registers to share a multiprocessor.
    kernel = attend.options(blocks_per_sm=tight_blocks(2, gpu)) if tiling.parts == 8 else attend
    return kernel, (tiling, is_looped, gpu.wave)


@fly.autotune(
    f"flydsl::{_NAME}",
    stages=_VARIANTS,
    key=_key,
    heuristic=_heuristic,
    reference=tuning.decode_reference,
    outputs=("out",),
    example=tuning.decode_examples,
    models={
        "deepseek_v4": [
            ({"heads": 16, "dtype": "float16", "window": 128, "extra": extra}, (1, 16, 64))
            for extra in (0, 32, 512, 2048)
        ]
    },
    tune_on_first_call=False,
    monotonic=True,
)
def run_decode(
    q: torch.Tensor,
    main: RowList,
    extra: RowList | None,
    scale: float,
    sink: torch.Tensor,
    out: torch.Tensor,
    *,
    tiling: Tiling | None,
    blocks: int,
) -> None:
    """With no `tiling`, it is the d-split."""
    tokens, heads, _ = q.shape
    head_groups = fly.cdiv(heads, HEADS)
    rows = tiling.rows if tiling else _ROWS
    chunks = fly.cdiv(_width(main), rows) + fly.cdiv(_width(extra), rows)
    inputs = q, *_list_arguments(main, extra), scale * LOG2_E

    if tiling is None:
        part_scores = q.new_empty(tokens, chunks, GROUPS, heads, rows, dtype=torch.float32)
        sums, statistics = new_workspace(q, chunks)
        grid = tokens, chunks, head_groups * GROUPS
        attend_group[grid](*inputs, part_scores, None, None, rows)
        attend_group[grid](*inputs, part_scores, sums, statistics, rows)
        launch_merge(sums, statistics, sink, out)
        return

    wanted_splits = blocks // (tokens * head_groups)
    splits = max(min(wanted_splits, chunks, _MAX_SPLITS), 1)
    kernel, constants = _kernel_for(tiling, splits < chunks, q.device)
    launch = kernel[tokens, splits, head_groups]
    if splits == 1:
        launch(*inputs, sink, out, None, *constants)
    else:
        sums, statistics = new_workspace(q, splits)
        launch(*inputs, sink, sums, statistics, *constants)
        launch_merge(sums, statistics, sink, out)


@fly.op(
    f"flydsl::{_NAME}",
    f"""(q: f16|bf16[T, H, {DIM}], main_cache: u8[N, B, {ROW_BYTES}], main_indices: i32[T, W], main_lengths: i32[T],
        scale: float, attn_sink: f32[H], mut out: q.dtype[T, H, {DIM}],
        extra_cache: u8[M, C, {ROW_BYTES}]?, extra_indices: i32[T, X]?, extra_lengths: i32[T]?) -> ()""",
    replayed=True,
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
    check_scale(_NAME, scale)
    main = RowList(main_cache, main_indices, main_lengths)
    if extra_cache is None and extra_indices is None and extra_lengths is None:
        extra = None
    elif extra_cache is None or extra_indices is None or extra_lengths is None:
        raise ValueError(f"{_NAME}: extra_cache, extra_indices and extra_lengths must be given together")
    else:
        extra = RowList(extra_cache, extra_indices, extra_lengths)
    width = _width(main) + _width(extra)
    if width > _MAX_WIDTH:
        raise ValueError(f"{_NAME}: a token may list up to {_MAX_WIDTH} rows, got indices {width} wide")
    if q.numel():
        run_decode(q, main, extra, scale, attn_sink, out)


def _without_kv_head(indices: Any) -> Any:
    return indices.squeeze(1) if isinstance(indices, torch.Tensor) and indices.ndim == 3 else indices


@fly.replayed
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
    main_indices = _without_kv_head(main_indices)
    extra_indices = _without_kv_head(extra_indices)
    _decode_op(
        q, main_cache, main_indices, main_lengths, scale, attn_sink, out, extra_cache, extra_indices, extra_lengths
    )
    return out
