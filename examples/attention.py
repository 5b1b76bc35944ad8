"""Causal flash attention's forward pass, in bf16, for [batch, heads, seq, dim] with any seq.

On an H100 the compiler gives the copies to a producer wave, and has each softmax overlap the product before it.
"""

import math

import torch

import flydsl as fly

M = 128  # queries for each block
GROUP = 8  # heads that run together. Their keys and values stay in the cache


@fly.kernel(threads=256)
def flash(q: fly.Tensor, k: fly.Tensor, v: fly.Tensor, out: fly.Tensor, N: fly.Constexpr, D: fly.Constexpr) -> None:
    # The last queries see the most keys, so their blocks go first.
    first = (fly.num_blocks(0) - 1 - fly.block_id(0)) // GROUP * M
    head = fly.block_id(1) * GROUP + fly.block_id(0) % GROUP
    batch = fly.block_id(2)
    if head >= q.shape[1]:
        return
    rows = first + fly.arange(M)[:, None]
    dims = fly.arange(D)
    scale = math.log2(math.e) / math.sqrt(D)
    queries = q[batch, head, rows, dims]
    peak = fly.full((M, 1), -math.inf)
    total = fly.zeros((M, 1))
    acc = fly.zeros((M, D))
    for start in fly.range(0, first + M, N, stages=2):
        keys = start + fly.arange(N)
        scores = fly.dot(queries, k[batch, head, keys[:, None], dims].T)
        if start + N > first:  # on the diagonal; this also hides the keys past the end, which load as 0
            scores = fly.where(keys <= rows, scores, -math.inf)
        new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True) * scale)
        p = fly.exp2(fly.fma(scores, scale, -new_peak))
        fade = fly.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + fly.sum(p, axis=1, keepdims=True)
        acc = fly.dot(p.to(v.dtype), v[batch, head, keys[:, None], dims], acc * fade)
    out[batch, head, rows, dims] = (acc * (1 / total)).to(out.dtype)


@fly.op("example::flash", "(q: bf16[B, H, S, D], k: bf16[B, H, S, D], v: bf16[B, H, S, D]) -> (out: bf16[B, H, S, D])")
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
    batch, heads, seq, dim = q.shape
    staged_bytes = 2 * 2 * dim * q.element_size()  # for each key: it and its value, in two stages
    keys = 128 if 128 * staged_bytes < 0.6 * fly.properties(q.device).shared_bytes else 64
    flash[GROUP * fly.cdiv(seq, M), fly.cdiv(heads, GROUP), batch](q, k, v, out, N=keys, D=dim)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 1, 2, 203, 64, device=device).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(attention(q, k, v).double(), expected, rtol=1e-2, atol=1e-2)
    print(f"attention matches torch on {device}")
