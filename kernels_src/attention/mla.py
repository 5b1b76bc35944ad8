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
from flydsl.kernels.attention.shares import Division, Lengths, slot_of, span_of
from flydsl.kernels.softmax import LOG2_E, check_scale

LATENT = 512
ROW = LATENT + 64

_NAME = "mla_decode"
_MAX_ROWS = (1 << 31) - 1024  # of a sequence, and chunks of a batch: both are counted in 32 bits
_STAGES = 2
_LEAST_SIDE = 16  # of a matrix instruction
_LEAST_SHARE_ROWS = 64
# With more heads in a block, parts in f32 would take longer to write and merge than short sequences do to read.
_FEW_HEADS = 16
_MANY_HEADS = 64  # in a block, whose time is then that of its arithmetic
_MOST_WEIGHT = 2.0**14  # of a chunk whose scores exceed the peak. f16 holds that
_SPARE_BYTES = 8 << 10  # of shared memory, beside the queries and the stages


class _Tiling(NamedTuple):
    heads: int  # in a block's group
    overhangs: bool  # whether the last group of heads does
    page_size: int
    division: Division


def _locate(chunk: fly.Tile, tiling: _Tiling) -> tuple[fly.Tile, fly.Tile]:
    """Which of its sequence's pages has each of a chunk's rows, and where. A chunk that lies in one page is a box."""
    rows = fly.arange(tiling.division.rows)[:, None]
    chunks_in_page, rest = divmod(tiling.page_size, tiling.division.rows)
    if not rest:
        return chunk // chunks_in_page, chunk % chunks_in_page * tiling.division.rows + rows
    position = chunk * tiling.division.rows + rows
    return position // tiling.page_size, position % tiling.page_size


def _in_whole_rows(x: fly.Tile) -> fly.Tile:
    """A product leaves each thread with pairs, and as 16-bit numbers those would be stored 4 bytes at a time."""
    rows, columns = x.shape
    passage = fly.shared((rows, columns + 8), x.dtype)  # padded, for the sake of the banks
    passage[:, :columns] = x
    return passage[:, :columns]


def _to_add(p: fly.Tile, totals: fly.Tile) -> fly.Tile:
    """The totals have a column for each of a chunk's rows, or just one."""
    return p if p.shape == totals.shape else fly.sum(p, axis=1, keepdims=True)


@fly.kernel(threads=256, dependent_launch=True)
def attend(
    q: fly.Tensor,
    cache: fly.Tensor,
    table: fly.Tensor,
    lengths: fly.Tensor,
    spans: fly.Tensor | None,
    factor: float,
    parts: fly.Tensor,
    weights: fly.Tensor,
    out: fly.Tensor,
    tiling: fly.Constexpr[_Tiling],
) -> None:
    """One block for each group of heads and each share. `factor` takes a product to a score.

    The op's signature ties q and the results to the batch, and `parts` has every slot, so only the heads need a test.
    `parts` and `out` have their heads laid flat: with a stride between those, each row's offset would take registers.
    """
    fly.release_dependents()
    rows = tiling.division.rows
    heads = fly.block_id(0) * tiling.heads + fly.arange(tiling.heads)[:, None]
    is_head = heads < q.shape[1] if tiling.overhangs else True
    share = fly.block_id(1).to(fly.i32)
    latent = fly.arange(LATENT)
    rest = fly.arange(LATENT, ROW)
    batch = Lengths(lengths, table.shape[1] * tiling.page_size, rows)
    size, first_sequence, end_sequence, next_first = span_of(share, batch, spans, tiling.division)
    start = share * size
    tries_old_peak = tiling.heads >= _MANY_HEADS

    for sequence in range(first_sequence, end_sequence):
        length = batch.rows(sequence)
        first = next_first
        latent_query = fly.load(q, (sequence, heads, latent), mask=is_head, check=False)
        rest_query = fly.load(q, (sequence, heads, rest), mask=is_head, check=False)
        chunks = fly.cdiv(length, rows)
        next_first += chunks
        own_start = fly.maximum(start - first, 0)
        own_end = fly.minimum(start + size - first, chunks)
        if own_start >= own_end:
            continue

        peak = fly.full((tiling.heads, 1), -math.inf)
        totals = fly.zeros((tiling.heads, 1 if tries_old_peak else rows))
        sums = fly.zeros((tiling.heads, LATENT))
        for chunk in fly.range(own_start, own_end, stages=_STAGES):
            entry, place = _locate(chunk, tiling)
            page = table[sequence, entry]
            rows_left = (length - chunk * rows).to(fly.i32)
            exists = fly.arange(rows) < rows_left
            values = fly.load(cache, (page, place, latent), mask=exists[:, None])  # the others may hold NaN
            products = fly.dot(rest_query, cache[page, place, rest].T)
            products = fly.dot(latent_query, values.T, products)

            # The old peak serves unless a weight grows too large. That spares finding the new one, and fading the sums.
            p = fly.zeros(products.shape)
            added = fly.zeros(totals.shape)
            needs_new_peak = True
            if tries_old_peak and chunk > own_start and rows_left >= rows:
                p = fly.exp2(fly.fma(products, factor, -peak))
                added = _to_add(p, totals)
                needs_new_peak = not fly.all(added < _MOST_WEIGHT)
            if needs_new_peak:
                scores = fly.where(exists, products * factor, -math.inf)
                new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
                p = fly.exp2(scores - new_peak)
                added = _to_add(p, totals)
                fade = fly.exp2(peak - new_peak)
                peak = new_peak
                totals *= fade
                sums *= fade
            totals += added
            sums = fly.dot(p.to(values.dtype), values, sums)

        total = fly.sum(totals, axis=1, keepdims=True)
        result = sums * (1 / total)
        if parts.dtype is out.dtype:
            result = _in_whole_rows(result.to(out.dtype))
        if own_end - own_start == chunks:
            fly.store(out, (sequence, heads * LATENT + latent), result.to(out.dtype), mask=is_head, check=False)
        else:
            slot = slot_of(share, first // size)
            fly.store(parts, (slot, heads * LATENT + latent), result, mask=is_head, check=False)
            weights[slot, heads] = peak + fly.log2(total)


def _tiling(q: torch.Tensor, page_size: int) -> _Tiling:
    """The longest chunks that fit shared memory, and then as many heads as fit beside them."""
    gpu = fly.properties(q.device)
    room = (gpu.shared_bytes - _SPARE_BYTES) // (ROW * q.element_size())  # in rows, of the cache or of q
    has_wgmma = "wgmma" in gpu.features
    row_counts = (64, 32) if has_wgmma else (32,)  # other units take 64 rows into registers, and spill
    head_counts = (64, 32) if has_wgmma else ()
    rows = next((count for count in row_counts if _STAGES * count + _LEAST_SIDE <= room), _LEAST_SIDE)
    most_heads = next((count for count in head_counts if _STAGES * rows + count <= room), _LEAST_SIDE)
    heads = next((count for count in (16, 32) if q.shape[1] <= count < most_heads), most_heads)
    groups = fly.cdiv(q.shape[1], heads)
    division = Division(
        rows,
        shares=max(gpu.multiprocessors // groups, 1),
        least=_LEAST_SHARE_ROWS // rows,
        few=shares.bound_if_few(q.shape[0]),
    )
    return _Tiling(heads, q.shape[1] % heads != 0, page_size, division)


def check_room(block_table: torch.Tensor, page_size: int) -> None:
    tokens, pages = block_table.shape
    capacity = pages * page_size
    if max(capacity, tokens * fly.cdiv(capacity, _LEAST_SIDE)) > _MAX_ROWS:
        raise ValueError(f"{_NAME}: block_table {list(block_table.shape)} has room for more rows than can be counted")


@fly.op(
    f"flydsl::{_NAME}",
    f"""(q: bf16|f16[T, H, {ROW}], cache: q.dtype[P, S, {ROW}], block_table: i32|i64[T, N], lengths: i32|i64[T],
         scale: float, releases_early: bool) -> (out: q.dtype[T, H, {LATENT}])""",
    replayed=True,
)
def mla_op(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    releases_early: bool,
    out: torch.Tensor,
) -> None:
    """With `releases_early`, the next kernel must read nothing early but weights."""
    check_scale(_NAME, scale)
    tokens, heads, _ = q.shape
    if not heads:
        return
    page_size = cache.shape[1]
    capacity = block_table.shape[1] * page_size
    if not page_size:
        raise ValueError(f"{_NAME}: the cache's pages must have 1 or more rows")
    check_room(block_table, page_size)
    if not out.numel():
        return
    tiling = _tiling(q, page_size)
    division = tiling.division
    most_chunks = tokens * fly.cdiv(capacity, division.rows)
    firsts, spans = shares.new_plan(lengths, capacity, division)
    part_type = torch.float32 if tiling.heads <= _FEW_HEADS else q.dtype
    parts = q.new_empty(2 * division.shares, heads, LATENT, dtype=part_type)
    weights = parts.new_empty(2 * division.shares, heads, dtype=torch.float32)
    # Even with no rows there is a block, as only this launch keeps `merge` from reading the plan too soon.
    busy = min(max(fly.cdiv(most_chunks, division.least), 1), division.shares)
    launch = attend[fly.cdiv(heads, tiling.heads), busy]
    launch(q, cache, block_table, lengths, spans, scale * LOG2_E, parts.flatten(1), weights, out.flatten(1), tiling)
    grid, tile = shares.merging(out, division, releases_early)
    shares.merge[grid](lengths, capacity, firsts, parts, weights, out, division, tile)


def mla_decode(
    q: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor, lengths: torch.Tensor, scale: float
) -> torch.Tensor:
    """The attention of q [T, heads, 576] over each token's rows of the cache [pages, rows in a page, 576].

    Token t has `lengths[t]` rows, and row n is in page `block_table[t, n // size]`. The result is [T, heads, 512].
    """
    with torch.no_grad():
        out: torch.Tensor = mla_op(q, cache, block_table, lengths, scale, False)
    return out
