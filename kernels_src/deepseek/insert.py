"""`qnorm_rope_kv_insert`: normalises and rotates a token's queries, and writes its row of the KV cache."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.deepseek import tuning
from flydsl.kernels.deepseek.cache import DIM, GROUP, GROUPS, ROW_BYTES, as_blocks, write_row
from flydsl.kernels.norms import check_eps

_NAME = "qnorm_rope_kv_insert"
_HEADS = 4  # in a block, with 32 threads each
_PAIRS = GROUP // 2  # that are rotated


def _rotate(x: fly.Tile, cos: fly.Tile, sin: fly.Tile) -> fly.Tile:
    """Turns the neighbouring pairs along the last axis."""
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    even = pairs[..., :1]
    odd = pairs[..., 1:]
    cos = cos[:, None]
    sin = sin[:, None]
    is_even = fly.arange(2) == 0
    new_even = fly.fma(even, cos, -(odd * sin))
    new_odd = fly.fma(even, sin, odd * cos)
    return fly.where(is_even, new_even, new_odd).reshape(x.shape)


def _angles(cos_sin: fly.Tensor, position: fly.Tile) -> tuple[fly.Tile, fly.Tile]:
    """Zeros for a position that the table lacks."""
    pairs = fly.arange(_PAIRS)
    exists = (position >= 0) & (position < cos_sin.shape[0])
    cos = fly.load(cos_sin, (position, pairs), mask=exists, check=False)
    sin = fly.load(cos_sin, (position, _PAIRS + pairs), mask=exists, check=False)
    return cos, sin


@fly.kernel(threads=32 * _HEADS, blocks_per_sm=8, dependent_launch=True)
def insert(
    q: fly.Tensor | None,
    kv: fly.Tensor | None,
    cache: fly.Tensor,
    slots: fly.Tensor,
    positions: fly.Tensor,
    cos_sin: fly.Tensor,
    eps: float,
    block_size: fly.Constexpr[int],
) -> None:
    """For each token, one block for its row of `kv` and then one for every 4 heads of `q`. Either may be left out.

    The op's signature ties the tensors to the tokens from which the grid is made, so a token goes unchecked.
    """
    token = fly.block_id(0)
    kv_blocks = 0 if kv is None else 1
    q_block = fly.block_id(1) - kv_blocks
    group = fly.arange(GROUPS)[:, None]
    dims = group * GROUP + fly.arange(GROUP)
    fly.release_dependents()
    position = fly.load(positions, token, check=False)
    if kv is not None and (q is None or q_block < 0):
        slot = fly.load(slots, token, other=-1)
        row = fly.load(kv, (token, dims), check=False).to(fly.f32)
        cos, sin = _angles(cos_sin, position)
        write_row(cache, block_size, slot, row, rotated=_rotate(row, cos, sin).to(kv.dtype))
    elif q is not None:
        heads = q_block * _HEADS + fly.arange(_HEADS)[:, None, None]
        is_head = heads < q.shape[1]
        x = fly.load(q, (token, heads, dims), mask=is_head, check=False)
        # One layout, and so one order of summation, whatever the tensor's strides and the form of the launch.
        x = fly.with_layout(x, f"t{_HEADS}@32, r2 t4@8, t8@1 r8").to(fly.f32)
        cos, sin = _angles(cos_sin, position)
        mean_square = fly.sum((x * x).reshape(_HEADS, 1, DIM), axis=2, keepdims=True) * (1 / DIM)
        x = x * fly.rsqrt(mean_square + eps)
        x = fly.where(group == GROUPS - 1, _rotate(x, cos, sin), x)
        fly.store(q, (token, heads, dims), x.to(q.dtype), mask=is_head, check=False)


def _key(q: torch.Tensor, *rest: Any) -> dict[str, Any]:
    tokens, heads, _ = q.shape
    return {"tokens": tokens, "heads": heads, "dtype": q.dtype}


@fly.autotune(
    f"flydsl::{_NAME}",
    stages={"path": [fly.Variant("fused", True, fast_path="fused_kv_insert"), fly.Variant("two_launches", False)]},
    key=_key,
    heuristic=lambda name, call: "fused",
    reference=tuning.insert_reference,
    outputs=("q", "cache"),
    example=tuning.insert_examples,
    models={"deepseek_v4": [({"heads": 16, "dtype": "float16"}, (1, 16, 64))]},
    tune_on_first_call=False,
    monotonic=True,
)
def run_insert(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
    *,
    path: bool,
) -> None:
    """`path` says whether one launch does both."""
    tokens, heads, _ = q.shape
    q_blocks = fly.cdiv(heads, _HEADS)
    block_size = cache.shape[1]
    common = as_blocks(_NAME, "cache", cache), slots, positions, cos_sin, eps, block_size
    if path:
        insert[tokens, 1 + q_blocks](q, kv, *common)
    else:
        insert[tokens, q_blocks](q, None, *common)
        insert[tokens](None, kv, *common)


@fly.op(
    f"flydsl::{_NAME}",
    f"""(mut q: f16|bf16[T, H, {DIM}], kv: q.dtype[T, {DIM}], mut cache: u8[N, block_size, {ROW_BYTES}],
        slot_mapping: i64|i32[S], positions: i64|i32[T], cos_sin: f32[P, {GROUP}],
        eps: float, block_size: int) -> ()""",
    replayed=True,
)
def _insert_op(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
    block_size: int,
) -> None:
    run_insert(q, kv, cache, slot_mapping, positions, cos_sin, eps)


@fly.replayed
def qnorm_rope_kv_insert(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
    block_size: int,
) -> torch.Tensor:
    """Normalises and rotates q [T, H, 512] in place, and returns it. Rotates kv [T, 512], and packs it into the cache.

    A token is not cached if `slot_mapping` is too short to reach it, or names a slot that the cache lacks.
    """
    check_eps(_NAME, eps)
    _insert_op(q, kv, cache, slot_mapping, positions, cos_sin, eps, block_size)
    return q
