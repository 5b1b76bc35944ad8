"""`qnorm_rope_kv_insert`: normalises and rotates a token's queries, and writes its row of the KV cache."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.deepseek import tuning as dsv4_tuning
from flydsl.kernels.deepseek.cache import DIM, GROUP, GROUPS, ROW_BYTES, as_blocks, write_row

_NAME = "qnorm_rope_kv_insert"
_HEADS = 4  # in a block, with 32 threads each


def _rotate(x: fly.Tile, cos: fly.Tile, sin: fly.Tile) -> fly.Tile:
    """Turns the neighbouring pairs along the last axis."""
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    u = pairs[..., :1]
    v = pairs[..., 1:]
    cos = cos[:, None]
    sin = sin[:, None]
    turned = fly.where(fly.arange(2) == 0, fly.fma(u, cos, -(v * sin)), fly.fma(u, sin, v * cos))
    return turned.reshape(x.shape)


def _angles(cos_sin: fly.Tensor, position: fly.Tile) -> tuple[fly.Tile, fly.Tile]:
    pairs = fly.arange(GROUP // 2)
    exists = (position >= 0) & (position < cos_sin.shape[0])
    cos, sin = (fly.load(cos_sin, (position, first + pairs), mask=exists, check=False) for first in (0, GROUP // 2))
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
    """For each token, one block for its row of `kv` and then one for every 4 heads of `q`. Either may be left out."""
    token = fly.block_id(0)
    part = fly.block_id(1) - (kv is not None)
    group = fly.arange(GROUPS)[:, None]
    dims = group * GROUP + fly.arange(GROUP)
    fly.release_dependents()
    position = fly.load(positions, token, check=False)
    if kv is not None and (q is None or part < 0):
        slot = fly.load(slots, token, other=-1)
        row = fly.with_layout(fly.load(kv, (token, dims), check=False), "t8@16, t16@1 r4").to(fly.f32)
        write_row(cache, block_size, slot, row, _rotate(row, *_angles(cos_sin, position)).to(kv.dtype))
    elif q is not None:
        heads = part * _HEADS + fly.arange(_HEADS)[:, None, None]
        where = token, heads, dims
        exists = heads < q.shape[1]
        # One layout, and so one order of summation, whatever the tensor's strides and the form of the launch.
        x = fly.with_layout(fly.load(q, where, mask=exists, check=False), f"t{_HEADS}@32, r2 t4@8, t8@1 r8").to(fly.f32)
        cos, sin = _angles(cos_sin, position)
        squares = fly.sum((x * x).reshape(_HEADS, 1, DIM), axis=2, keepdims=True)
        x = x * fly.rsqrt(squares * (1 / DIM) + eps)
        x = fly.where(group == GROUPS - 1, _rotate(x, cos, sin), x)
        fly.store(q, where, x.to(q.dtype), mask=exists, check=False)


def _key(q: torch.Tensor, *_: Any) -> dict[str, Any]:
    return {"tokens": len(q), "heads": q.shape[1], "dtype": q.dtype}


@fly.autotune(
    f"flydsl::{_NAME}",
    stages={"path": [fly.Variant("fused", True, fast_path="fused_kv_insert"), fly.Variant("two_launches", False)]},
    key=_key,
    heuristic=lambda stage, call: "fused",
    reference=dsv4_tuning.insert_reference,
    outputs=("q", "cache"),
    example=dsv4_tuning.insert_examples,
    models={"deepseek_v4": [({"heads": 16, "dtype": "float16"}, (1, 16, 64))]},
    tune_on_first_call=False,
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
    tokens = len(q)
    parts = fly.cdiv(q.shape[1], _HEADS)
    rest = as_blocks(_NAME, "cache", cache), slots, positions, cos_sin, eps, cache.shape[1]
    if path:
        insert[tokens, 1 + parts](q, kv, *rest)
    else:
        insert[tokens, parts](q, None, *rest)
        insert[tokens](None, kv, *rest)


@fly.op(
    f"flydsl::{_NAME}",
    f"""(mut q: f16|bf16[T, H, {DIM}], kv: q.dtype[T, {DIM}], mut cache: u8[N, block_size, {ROW_BYTES}],
        slot_mapping: i64|i32[S], positions: i64|i32[T], cos_sin: f32[P, {GROUP}],
        eps: float, block_size: int) -> ()""",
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
    _insert_op(q, kv, cache, slot_mapping, positions, cos_sin, eps, block_size)
    return q
