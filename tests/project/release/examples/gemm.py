"""A bf16 matrix product, pipelined by `stages`. On an H100 it compiles to TMA and wgmma."""

import torch

import flydsl as fly

M, N, K = 128, 256, 64  # one block's tile
GROUP = 16  # rows of tiles that run together, so that they share what is in the cache


@fly.kernel(threads=256)
def gemm(a: fly.Tensor, b: fly.Tensor, out: fly.Tensor) -> None:
    row = fly.block_id(1) * GROUP + fly.block_id(0) % GROUP
    if row * M >= out.shape[0]:
        return
    rows, columns = row * M + fly.arange(M)[:, None], fly.block_id(0) // GROUP * N + fly.arange(N)
    total = fly.zeros((M, N))
    for start in fly.range(0, a.shape[1], K, stages=4):
        depth = start + fly.arange(K)
        total = fly.dot(a[rows, depth], b[depth[:, None], columns], total)
    out[rows, columns] = total.to(out.dtype)


@fly.op("example::matmul", "(a: bf16[M, K], b: bf16[K, N]) -> (out: bf16[M, N])")
def matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    gemm[GROUP * fly.cdiv(out.shape[1], N), fly.cdiv(out.shape[0], GROUP * M)](a, b, out)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((200, 328), (328, 304)))
    expected = a.double() @ b.double()
    error = (matmul(a, b) - expected).norm() / expected.norm()
    print(f"relative error {error:.1e}")
    assert error < 3e-3
