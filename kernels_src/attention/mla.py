"""`mla_decode`: multi-head latent attention of one token of each sequence, over a paged cache.

All the heads attend to the same rows. A row has a latent vector, which is both key and value, and then the rest of the
key. `shares.py` says how the rows are divided between the blocks. Scores are in base 2.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.attention import shares
from flydsl.kernels.attention.shares import Division, Shares, side_of
from flydsl.kernels.softmax import LOG2_E

LATENT = 512
ROW = LATENT + 64

_NAME = "mla_decode"
_MAX_ROWS = (1 << 31) - 1024  # of a sequence, and chunks of a batch: both are counted in 32 bits
_STAGES = 2
_SPARE_BYTES = 8 << 10  # of shared memory, beside the queries and the stages


class _Tiling(NamedTuple):
    heads: int
    page_size: int
    division: Division


def _locate(table: fly.Tensor, sequence: fly.Tile | int, chunk: fly.Tile, tiling: _Tiling) -> tuple[fly.Tile, fly.Tile]:
    """The page of each of a chunk's rows, and its place there. A chunk that lies in one page is a box."""
    rows = fly.arange(tiling.division.rows)[:, None]
    chunks_in_page, rest = divmod(tiling.page_size, tiling.division.rows)
    if not rest:
        return table[sequence, chunk // chunks_in_page], chunk % chunks_in_page * tiling.division.rows + rows
    position = chunk * tiling.division.rows + rows
    return table[sequence, position // tiling.page_size], position % tiling.page_size


@fly.kernel(threads=256, dependent_launch=True)
def attend(
    q: fly.Tensor,
    cache: fly.Tensor,
    table: fly.Tensor,
    lengths: fly.Tensor,
    firsts: fly.Tensor | None,
    spans: fly.Tensor | None,
    factor: float,
    parts: fly.Tensor,
    weights: fly.Tensor,
    out: fly.Tensor,
    tiling: fly.Constexpr[_Tiling],
) -> None:
    """One block for each group of heads and each share. `factor` takes a product to a score."""
    fly.release_dependents()
    rows = tiling.division.rows
    heads = fly.block_id(0) * tiling.heads + fly.arange(tiling.heads)[:, None]
    share = fly.block_id(1)
    latent = fly.arange(LATENT)
    rest = fly.arange(LATENT, ROW)
    batch = Shares(tiling.division, lengths, table.shape[1] * tiling.page_size, firsts, spans)
    size = batch.size()
    start = share.to(fly.i32) * size

    for sequence in range(*batch.span(share)):
        length = batch.length(sequence)
        first = batch.first(sequence)
        latent_query = q[sequence, heads, latent]
        rest_query = q[sequence, heads, rest]
        chunks = fly.cdiv(length, rows)
        own = fly.maximum(start - first, 0), fly.minimum(start + size - first, chunks)
        if own[0] >= own[1]:
            continue

        peak = fly.full((tiling.heads, 1), -math.inf)
        totals = fly.zeros((tiling.heads, rows))
        sums = fly.zeros((tiling.heads, LATENT))
        for chunk in fly.range(*own, stages=_STAGES):
            page, place = _locate(table, sequence, chunk, tiling)
            exists = fly.arange(rows) < length - chunk * rows
            values = fly.load(cache, (page, place, latent), mask=exists[:, None])  # the others may hold NaN
            products = fly.dot(rest_query, cache[page, place, rest].T)
            products = fly.dot(latent_query, values.T, products)
            scores = fly.where(exists, products * factor, -math.inf)
            new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
            p = fly.exp2(scores - new_peak)
            fade = fly.exp2(peak - new_peak)
            peak = new_peak
            totals = fly.fma(totals, fade, p)
            sums = fly.dot(p.to(values.dtype), values, sums * fade)

        total = fly.sum(totals, axis=1, keepdims=True)
        result = sums * (1 / total)
        if own[1] - own[0] == chunks:
            out[sequence, heads, latent] = result.to(out.dtype)
        else:
            side = side_of(first, start)
            parts[share, side, heads, latent] = result
            weights[share, side, heads] = peak + fly.log2(total)


def _tiling(q: torch.Tensor, page_size: int) -> _Tiling:
    """The longest chunks that fit shared memory, and then as many heads as fit beside them."""
    gpu = fly.properties(q.device)
    room = (gpu.shared_bytes - _SPARE_BYTES) // (ROW * q.element_size())  # in rows, of the cache or of q
    lengths = (64, 32) if "wgmma" in gpu.features else (32,)  # other units take 64 rows into registers, and spill
    rows = next((count for count in lengths if _STAGES * count + 16 <= room), 16)
    most = next((count for count in (64, 32) if "wgmma" in gpu.features and _STAGES * rows + count <= room), 16)
    heads = next((count for count in (16, 32) if q.shape[1] <= count < most), most)
    groups = fly.cdiv(q.shape[1], heads)
    return _Tiling(heads, page_size, Division(rows, max(gpu.multiprocessors // groups, 1), 64 // rows))


@fly.op(
    f"flydsl::{_NAME}",
    f"""(q: bf16|f16[T, H, {ROW}], cache: q.dtype[P, S, {ROW}], block_table: i32|i64[T, N], lengths: i32|i64[T],
         scale: float) -> (out: q.dtype[T, H, {LATENT}])""",
    replayed=True,
)
def _op(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    out: torch.Tensor,
) -> None:
    tokens, heads, _ = q.shape
    if not heads:
        return
    page_size = cache.shape[1]
    capacity = block_table.shape[1] * page_size
    if not page_size:
        raise ValueError(f"{_NAME}: the cache's pages must have 1 or more rows")
    tiling = _tiling(q, page_size)
    division = tiling.division
    most_chunks = tokens * fly.cdiv(capacity, division.rows)
    if max(capacity, most_chunks) > _MAX_ROWS:
        raise ValueError(f"{_NAME}: block_table {list(block_table.shape)} has room for more rows than can be counted")
    if not out.numel():
        return
    firsts, spans = shares.new_plan(lengths, capacity, division)
    parts = q.new_empty(division.shares, 2, heads, LATENT, dtype=torch.float32)
    weights = parts.new_empty(division.shares, 2, heads)
    busy = min(fly.cdiv(most_chunks, division.least), division.shares)
    launch = attend[fly.cdiv(heads, tiling.heads), busy]
    launch(q, cache, block_table, lengths, firsts, spans, scale * LOG2_E, parts, weights, out, tiling)
    grid, tile = shares.merging(out, division)
    shares.merge[grid](lengths, capacity, firsts, parts, weights, out, division, tile)


def mla_decode(
    q: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor, lengths: torch.Tensor, scale: float
) -> torch.Tensor:
    """The attention of q [T, heads, 576] over each token's rows of the cache [pages, rows in a page, 576].

    Token t has `lengths[t]` rows, and row n is in page `block_table[t, n // size]`. The result is [T, heads, 512].
    """
    with torch.no_grad():
        out: torch.Tensor = _op(q, cache, block_table, lengths, scale)
    return out
