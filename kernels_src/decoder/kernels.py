"""The decoder's small kernels: the embedding, and what MLA needs before and after `mla_decode`.

Their weights are the model's own, which no kernel writes, so they are loaded early. All but the first release the next
kernel at once, so that its weights too are on their way.
"""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.attention.mla import LATENT, ROW
from flydsl.kernels.decoder.config import HEAD_DIM
from flydsl.kernels.norms import rms_normalised

QUERY_DIM = HEAD_DIM + ROW - LATENT  # of a head, as `q_b_proj` gives it

_SPAN = 1024  # of an embedding, for each block
_TOKENS = 16  # for each block that applies a head's matrix
_KEY_COLUMNS = 64  # of that matrix, for each block
_VALUE_ROWS = 16


@fly.kernel
def look_up(tokens: fly.Tensor, table: fly.Tensor, first: int, out: fly.Tensor) -> None:
    fly.release_dependents()
    columns = fly.block_id(1) * _SPAN + fly.arange(_SPAN)
    out[fly.block_id(0), columns] = table[tokens[fly.block_id(0)].to(fly.i64) - first, columns]


@fly.op("flydsl::embed", "(tokens: i32|i64[T], table: bf16[V, W], first: int) -> (out: bf16[T, W])", replayed=True)
def embed(tokens: torch.Tensor, table: torch.Tensor, first: int, out: torch.Tensor) -> None:
    """The table starts at token `first`. Any token that it lacks gets zeros."""
    look_up[tokens.shape[0], fly.cdiv(table.shape[1], _SPAN)](tokens, table, first, out)


@fly.kernel(threads=256, dependent_launch=True)
def normalise_and_append(
    projected: fly.Tensor,
    gammas: fly.Tensor,
    eps: float,
    cache: fly.Tensor,
    table: fly.Tensor,
    lengths: fly.Tensor,
    query: fly.Tensor,
    rank: fly.Constexpr[int],
) -> None:
    fly.release_dependents(before_wait=True)
    token = fly.block_id(0)
    if fly.block_id(1) == 0:
        dims = fly.arange(rank)
        gamma = fly.load(gammas, dims, early=True)
        query[token, dims] = rms_normalised(projected[token, dims], gamma, eps).to(query.dtype)
        return
    latent = fly.arange(LATENT)
    rest = fly.arange(LATENT, ROW)
    gamma = fly.load(gammas, rank + latent, early=True)
    position = fly.load(lengths, token, early=True).to(fly.i64) - 1
    page = fly.load(table, (token, position // cache.shape[1]), other=-1, early=True)
    place = position % cache.shape[1]
    cache[page, place, rest] = projected[token, rank + rest]
    cache[page, place, latent] = rms_normalised(projected[token, rank + latent], gamma, eps).to(cache.dtype)


@fly.op(
    "flydsl::append_latent",
    f"""(rank: int, projected: bf16[T, rank + {ROW}], gammas: bf16[rank + {LATENT}], eps: float,
         mut cache: bf16[P, S, {ROW}], block_table: i32|i64[T, N], lengths: i32|i64[T]) -> (query: bf16[T, rank])""",
    replayed=True,
)
def append_latent(
    rank: int,
    projected: torch.Tensor,
    gammas: torch.Tensor,
    eps: float,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    query: torch.Tensor,
) -> None:
    """Normalises the first `rank` columns into the query, and makes the others each sequence's last row."""
    normalise_and_append[query.shape[0], 2](projected, gammas, eps, cache, block_table, lengths, query, rank)


@fly.kernel(dependent_launch=True)
def fold_keys(q: fly.Tensor, matrices: fly.Tensor, out: fly.Tensor) -> None:
    fly.release_dependents(before_wait=True)
    head = fly.block_id(0)
    columns = fly.block_id(1) * _KEY_COLUMNS + fly.arange(_KEY_COLUMNS)
    tokens = fly.block_id(2) * _TOKENS + fly.arange(_TOKENS)[:, None]
    dims = fly.arange(HEAD_DIM)
    keys = fly.load(matrices, (head, dims[:, None], columns), early=True)
    queries = q[tokens, head, dims]
    if fly.block_id(1) == 0:
        out[tokens, head, fly.arange(LATENT, ROW)] = q[tokens, head, fly.arange(HEAD_DIM, QUERY_DIM)]
    out[tokens, head, columns] = fly.dot(queries, keys).to(out.dtype)


@fly.op(
    "flydsl::latent_queries",
    f"(q: bf16[T, H, {QUERY_DIM}], matrices: bf16[H, {HEAD_DIM}, {LATENT}]) -> (out: bf16[T, H, {ROW}])",
    replayed=True,
)
def latent_queries(q: torch.Tensor, matrices: torch.Tensor, out: torch.Tensor) -> None:
    tokens, heads, _ = q.shape
    fold_keys[heads, LATENT // _KEY_COLUMNS, fly.cdiv(tokens, _TOKENS)](q, matrices, out)


@fly.kernel(dependent_launch=True)
def apply_values(attended: fly.Tensor, matrices: fly.Tensor, gate: fly.Tensor, out: fly.Tensor) -> None:
    fly.release_dependents(before_wait=True)
    head = fly.block_id(0)
    rows = fly.block_id(1) * _VALUE_ROWS + fly.arange(_VALUE_ROWS)
    tokens = fly.block_id(2) * _TOKENS + fly.arange(_TOKENS)[:, None]
    latent = fly.arange(LATENT)
    values = fly.load(matrices, (head, rows[:, None], latent), early=True)
    columns = head * HEAD_DIM + rows
    opening = fly.sigmoid(gate[tokens, columns].to(fly.f32))
    out[tokens, columns] = (fly.dot(attended[tokens, head, latent], values.T) * opening).to(out.dtype)


@fly.op(
    "flydsl::gated_values",
    f"""(attended: bf16[T, H, {LATENT}], matrices: bf16[H, {HEAD_DIM}, {LATENT}], gate: bf16[T, H * {HEAD_DIM}])
        -> (out: bf16[T, H * {HEAD_DIM}])""",
    replayed=True,
)
def gated_values(attended: torch.Tensor, matrices: torch.Tensor, gate: torch.Tensor, out: torch.Tensor) -> None:
    tokens, heads, _ = attended.shape
    apply_values[heads, HEAD_DIM // _VALUE_ROWS, fly.cdiv(tokens, _TOKENS)](attended, matrices, gate, out)
