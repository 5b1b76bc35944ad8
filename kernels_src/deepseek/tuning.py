"""What the tuner needs for DeepSeek-V4's operators: inputs to time them on, and references to check them by."""

from __future__ import annotations

from typing import Any, Literal

import torch

import flydsl as fly
from flydsl.kernels.deepseek.cache import DATA_BYTES, DIM, GROUP, GROUPS, LEAST_MAGNITUDE, PLAIN, ROW_BYTES
from flydsl.kernels.deepseek.lists import RowList
from flydsl.kernels.formats import e8m0

_COLD_BYTES = 160 << 20  # of rows that a set of examples lists, so that they do not stay in a cache
_MAX_EXAMPLES = 16
_BLOCK_SIZE = 64
_POSITIONS = 4096


def _row_bytes(cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into `cache.flatten(1)` of each slot's data and then its scales."""
    block_size = cache.shape[1]
    slots = slots.long()[..., None]
    row = slots % block_size
    data = row * DATA_BYTES + torch.arange(DATA_BYTES, device=cache.device)
    scales = block_size * DATA_BYTES + row * GROUPS + torch.arange(GROUPS, device=cache.device)
    return slots // block_size, torch.cat([data, scales], -1)


def _has(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    blocks, block_size, _ = cache.shape
    return (slots >= 0) & (slots < blocks * block_size)


def _rotated(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Of [tokens, heads, 512]. It rounds as the kernel's multiply-adds do, since the cache must match to the byte."""
    even = x[..., PLAIN::2].double()
    odd = x[..., PLAIN + 1 :: 2]
    cos, sin = angles[:, None].chunk(2, -1)
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return torch.cat([x[..., :PLAIN], turned.flatten(-2).float()], -1)


def _packed(kv: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Each token's row as bytes: its data, and then its scales."""
    groups = kv[:, :PLAIN].float().view(len(kv), -1, GROUP)
    largest = groups.abs().amax(-1).clamp(min=LEAST_MAGNITUDE)
    significand, exponent = largest.frexp()
    scale_exponent = exponent - 9 + (significand > 0.875)  # FP8 ends at 0.875 * 2^9
    codes = (groups / torch.exp2(scale_exponent.float())[..., None]).to(torch.float8_e4m3fn).flatten(1)
    rotated = _rotated(kv.float()[:, None], angles)[:, 0, PLAIN:].to(kv.dtype).bfloat16()
    scales = torch.nn.functional.pad(scale_exponent + e8m0.BIAS, (0, 1)).to(torch.uint8)
    return torch.cat([codes.view(torch.uint8), rotated.view(torch.uint8), scales], 1)


def _unpacked(rows: torch.Tensor) -> torch.Tensor:
    """The reverse, in f32."""
    scales = torch.exp2(rows[..., DATA_BYTES:-1].float() - e8m0.BIAS).repeat_interleave(GROUP, -1)
    plain = rows[..., :PLAIN].view(torch.float8_e4m3fn).float() * scales
    rotated = rows[..., PLAIN:DATA_BYTES].view(torch.bfloat16).float()
    return torch.cat([plain, rotated], -1)


def insert_reference(
    q: torch.Tensor,
    kv: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float,
) -> None:
    angles = cos_sin[positions]
    mean_square = q.float().square().mean(-1, keepdim=True)
    q.copy_(_rotated(q.float() * (mean_square + eps).rsqrt(), angles))
    slots = slots[: len(q)]
    rows = _packed(kv, angles)[: len(slots)]
    exists = _has(cache, slots)
    cache.flatten(1)[_row_bytes(cache, slots[exists])] = rows[exists]


def _listed_rows(listed: RowList) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, width, 512], with zeros for the entries that do not count; and which do."""
    cache, slots, lengths = listed
    is_current = torch.arange(slots.shape[1], device=slots.device) < lengths[:, None]
    counts = is_current & _has(cache, slots)
    rows = cache.flatten(1)[_row_bytes(cache, slots * counts)]
    return _unpacked(rows * counts[..., None]), counts


def decode_reference(
    q: torch.Tensor, main: RowList, extra: RowList | None, scale: float, sink: torch.Tensor, out: torch.Tensor
) -> None:
    rows, counts = _listed_rows(main)
    if extra is not None:
        extra_rows, extra_counts = _listed_rows(extra)
        rows = torch.cat([rows, extra_rows], 1)
        counts = torch.cat([counts, extra_counts], 1)
    scores = (scale * q.float() @ rows.mT).masked_fill(~counts[:, None], -torch.inf)
    sinks = sink[:, None].expand(len(q), -1, 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    out.copy_(weights.nan_to_num() @ rows)


def random_cache(device: torch.device, slots: int, block_size: int) -> torch.Tensor:
    """Rows of about N(0, 1) / 8, in blocks padded as a server pads them."""
    blocks = fly.cdiv(slots, block_size)
    pitch = fly.cdiv(block_size * ROW_BYTES, DATA_BYTES) * DATA_BYTES
    one_eighth = e8m0.BIAS - 3  # for the scales, which are all that is not overwritten
    storage = torch.full((blocks, pitch), one_eighth, dtype=torch.uint8, device=device)
    data = storage[:, : block_size * DATA_BYTES].view(blocks, block_size, DATA_BYTES)
    values = torch.randn(blocks, block_size, DIM, dtype=torch.bfloat16, device=device)
    data[..., :PLAIN] = values[..., :PLAIN].to(torch.float8_e4m3fn).view(torch.uint8)
    data[..., PLAIN:] = (values[..., PLAIN:] / 8).view(torch.uint8)
    return storage[:, : block_size * ROW_BYTES].view(blocks, block_size, ROW_BYTES)


def insert_examples(
    device: torch.device, tokens: int, *, heads: int, dtype: Literal["bfloat16", "float16"]
) -> list[tuple[Any, ...]]:
    all_slots = _MAX_EXAMPLES * tokens
    cache = random_cache(device, all_slots, _BLOCK_SIZE)
    pairs = GROUP // 2
    frequencies = 10000 ** (-torch.arange(pairs, device=device) / pairs)
    angles = torch.arange(_POSITIONS, device=device)[:, None] * frequencies
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    examples = []
    for slots in torch.randperm(all_slots, device=device).view(_MAX_EXAMPLES, tokens):
        q = torch.randn(tokens, heads, DIM, dtype=getattr(torch, dtype), device=device)
        kv = torch.randn(tokens, DIM, dtype=q.dtype, device=device)
        positions = torch.randint_like(slots, _POSITIONS)
        examples.append((q, kv, cache, slots.clone(), positions, cos_sin, 1e-6))
    return examples


def _full_lists(device: torch.device, count: int, tokens: int, width: int) -> list[RowList]:
    """So many, into one cache, of rows that no other token or list has."""
    all_slots = count * tokens * width
    cache = random_cache(device, all_slots, _BLOCK_SIZE)
    lengths = torch.full((tokens,), width, device=device)
    slots = torch.randperm(all_slots, device=device).view(count, tokens, width)
    return [RowList(cache, indices.int(), lengths.int()) for indices in slots]


def decode_examples(
    device: torch.device, tokens: int, *, heads: int, dtype: Literal["bfloat16", "float16"], window: int, extra: int
) -> list[tuple[Any, ...]]:
    call_bytes = tokens * (window + extra) * ROW_BYTES
    count = min(max(_COLD_BYTES // call_bytes, 1), _MAX_EXAMPLES)
    main_lists = _full_lists(device, count, tokens, window)
    extra_lists = _full_lists(device, count, tokens, extra) if extra else None
    examples = []
    for index, main_list in enumerate(main_lists):
        extra_list = extra_lists[index] if extra_lists else None
        q = torch.randn(tokens, heads, DIM, dtype=getattr(torch, dtype), device=device)
        sink = torch.randn(heads, device=device)
        examples.append((q, main_list, extra_list, DIM**-0.5, sink, torch.empty_like(q)))
    return examples
