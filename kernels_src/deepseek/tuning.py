"""What the tuner needs for DeepSeek-V4's operators: inputs to time them on, and references to check them by."""

from __future__ import annotations

from typing import Any, Literal

import torch

import flydsl as fly
from flydsl.kernels.deepseek.cache import DATA_BYTES, DIM, GROUP, GROUPS, LEAST_MAGNITUDE, PLAIN, ROW_BYTES

_COLD_BYTES = 160 << 20  # of rows that a set of examples lists, so that they do not stay in a cache


def _row_bytes(cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into `cache.flatten(1)` of each slot's data and then its scales."""
    size = cache.shape[1]
    slots = slots.long()[..., None]
    data = slots % size * DATA_BYTES + torch.arange(DATA_BYTES, device=cache.device)
    scales = size * DATA_BYTES + slots % size * GROUPS + torch.arange(GROUPS, device=cache.device)
    return slots // size, torch.cat([data, scales], -1)


def insert_reference(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
) -> None:
    def rotated(x: torch.Tensor) -> torch.Tensor:
        """Rounds as the kernel's fused multiply-adds do, since the cache must match to the byte."""
        u = x[..., PLAIN::2].double()
        v = x[..., PLAIN + 1 :: 2]
        cos, sin = cos_sin[positions, None].chunk(2, -1)
        turned = torch.stack([u * cos - v * sin, u * sin + v * cos], -1)
        return torch.cat([x[..., :PLAIN], turned.flatten(-2).float()], -1)

    q.copy_(rotated(q.float() * (q.float().square().mean(-1, keepdim=True) + eps).rsqrt()))
    groups = kv[:, :PLAIN].float().view(len(kv), -1, GROUP)
    significand, exponent = groups.abs().amax(-1).clamp(min=LEAST_MAGNITUDE).frexp()
    exponent = exponent - 9 + (significand > 0.875)
    codes = (groups / torch.exp2(exponent.float())[..., None]).to(torch.float8_e4m3fn).flatten(1)
    tail = rotated(kv.float()[:, None])[:, 0, PLAIN:].to(kv.dtype).bfloat16()
    scales = torch.nn.functional.pad(exponent + 127, (0, 1)).to(torch.uint8)
    rows = torch.cat([codes.view(torch.uint8), tail.view(torch.uint8), scales], 1)
    slots = slots[: len(q)]
    exists = (slots >= 0) & (slots < len(cache) * cache.shape[1])
    cache.flatten(1)[_row_bytes(cache, slots[exists])] = rows[: len(slots)][exists]


def decode_reference(
    q: torch.Tensor,
    main_cache: torch.Tensor,
    main_indices: torch.Tensor,
    main_lengths: torch.Tensor,
    scale: float,
    attn_sink: torch.Tensor,
    out: torch.Tensor,
    *extra: Any,
) -> None:
    values = []
    counted = []
    for cache, slots, lengths in [(main_cache, main_indices, main_lengths), extra][: 1 + (extra[0] is not None)]:
        counts = torch.arange(slots.shape[1], device=q.device) < lengths[:, None]
        counts &= (slots >= 0) & (slots < len(cache) * cache.shape[1])
        rows = cache.flatten(1)[_row_bytes(cache, slots * counts)] * counts[..., None]
        factors = torch.exp2(rows[..., DATA_BYTES:-1].float() - 127).repeat_interleave(GROUP, -1)
        plain = rows[..., :PLAIN].view(torch.float8_e4m3fn).float() * factors
        values.append(torch.cat([plain, rows[..., PLAIN:DATA_BYTES].view(torch.bfloat16).float()], -1))
        counted.append(counts)
    keys = torch.cat(values, 1)
    scores = (scale * q.float() @ keys.mT).masked_fill(~torch.cat(counted, 1)[:, None], -torch.inf)
    weights = torch.cat([scores, attn_sink[:, None].expand(len(q), -1, 1)], -1).softmax(-1)
    out.copy_(weights[..., :-1].nan_to_num() @ keys)


def random_cache(device: torch.device, slots: int, block_size: int) -> torch.Tensor:
    """Rows of about N(0, 1) / 8, in blocks padded as a server pads them."""
    blocks = fly.cdiv(slots, block_size)
    data_bytes = block_size * DATA_BYTES
    pitch = fly.cdiv(block_size * ROW_BYTES, DATA_BYTES) * DATA_BYTES
    storage = torch.full((blocks, pitch), 124, dtype=torch.uint8, device=device)
    data = storage[:, :data_bytes].view(blocks, block_size, DATA_BYTES)
    values = torch.randn(blocks, block_size, DIM, dtype=torch.bfloat16, device=device)
    data[..., :PLAIN] = values[..., :PLAIN].to(torch.float8_e4m3fn).view(torch.uint8)
    data[..., PLAIN:] = (values[..., PLAIN:] / 8).view(torch.uint8)
    return storage[:, : block_size * ROW_BYTES].view(blocks, block_size, ROW_BYTES)


def insert_examples(
    device: torch.device, tokens: int, *, heads: int, dtype: Literal["bfloat16", "float16"]
) -> list[tuple[Any, ...]]:
    cache = random_cache(device, 16 * tokens, 64)
    steps = torch.arange(4096.0, device=device)
    angles = steps[:, None] * 10000 ** (-steps[:32] / 32)
    table = torch.cat([angles.cos(), angles.sin()], 1)
    options = {"dtype": getattr(torch, dtype), "device": device}
    examples = []
    for slots in torch.randperm(16 * tokens, device=device).view(16, tokens):
        q = torch.randn(tokens, heads, DIM, **options)
        kv = torch.randn(tokens, DIM, **options)
        examples.append((q, kv, cache, slots.clone(), torch.randint_like(slots, len(table)), table, 1e-6))
    return examples


def decode_examples(
    device: torch.device, tokens: int, *, heads: int, dtype: Literal["bfloat16", "float16"], window: int, extra: int
) -> list[tuple[Any, ...]]:
    """Full lists, of rows that no other token or example lists."""
    count = min(max(_COLD_BYTES // (tokens * (window + extra) * ROW_BYTES), 1), 16)

    def lists(width: int) -> list[tuple[Any, ...]]:
        cache = random_cache(device, count * tokens * width, 64)
        lengths = torch.full((tokens,), width, device=device)
        slots = torch.randperm(count * tokens * width, device=device).view(count, tokens, width)
        return [(cache, each.int(), lengths.int()) for each in slots]

    examples = []
    for main, others in zip(lists(window), lists(extra) if extra else [(None, None, None)] * count):
        q = torch.randn(tokens, heads, DIM, dtype=getattr(torch, dtype), device=device)
        examples.append((q, *main, DIM**-0.5, torch.randn(heads, device=device), torch.empty_like(q), *others))
    return examples
