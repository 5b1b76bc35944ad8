"""The loops of the GEMM and attention examples in Triton, with the same masks, compiled with no GPU."""

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

_OPTIONS = {"num_warps": 4, "num_stages": 2}  # the examples' 256 threads, and Triton's usual stages on AMD


@triton.jit
def _gemm(a, b, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        x = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
        y = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(x, y, total)
    tl.store(out + rows * n + columns, total.to(tl.bfloat16), (rows < m) & (columns < n))


@triton.jit
def _flash(q, k, v, out, seq, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    first = tl.program_id(0) * M
    head = tl.program_id(1) * seq * D
    rows = first + tl.arange(0, M)[:, None]
    dims = tl.arange(0, D)[None, :]
    scale = 1.4426950408889634 / D**0.5
    queries = tl.load(q + head + rows * D + dims, rows < seq, 0)
    peak = tl.full((M,), -float("inf"), tl.float32)
    total = tl.zeros((M,), tl.float32)
    acc = tl.zeros((M, D), tl.float32)
    for start in range(0, first + M, N):
        keys = start + tl.arange(0, N)
        at = head + keys[:, None] * D + dims
        scores = tl.dot(queries, tl.load(k + at, keys[:, None] < seq, 0).T)
        if start + N > first:
            scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.bfloat16), tl.load(v + at, keys[:, None] < seq, 0), acc * fade[:, None])
    tl.store(out + head + rows * D + dims, (acc * (1 / total)[:, None]).to(tl.bfloat16), rows < seq)


def gemm(target: str, **tile: int) -> str:
    return _assembly(_gemm, target, tile, tensors="a b out", aligned="n k")


def attention(target: str, **tile: int) -> str:
    return _assembly(_flash, target, tile, tensors="q k v out", aligned="")


def _assembly(kernel: Any, target: str, tile: dict[str, int], tensors: str, aligned: str) -> str:
    """With what a launch would tell Triton of small, aligned tensors."""
    signature = {}
    facts = {}
    for index, name in enumerate(kernel.arg_names):
        signature[name] = "constexpr" if name in tile else "i32"
        if name in aligned.split():
            facts[index,] = [["tt.divisibility", 16]]
        if name in tensors.split():
            signature[name] = "*bf16"
            facts[index,] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    source = triton.compiler.ASTSource(kernel, signature, tile, facts)
    return triton.compile(source, target=GPUTarget("hip", target, 64), options=_OPTIONS).asm["amdgcn"]
