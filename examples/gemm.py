"""A bf16 matrix product, with a block on each multiprocessor that takes tile after tile.

On an H100 the compiler gives the copies to a producer wave, which fetches a tile's first operands while the others
store the last tile. The two blocks of a cluster take tiles that lie one above the other, and share those of `b`.
On a GPU of several dies, the neighbours that run on one take a patch of eight tiles by four.
"""

import torch

import flydsl as fly

M = 128  # rows of a tile
K = 64
GROUP = 4  # rows of clusters that run together, so that they share what is in the cache


@fly.kernel(threads=256, cluster=2, neighbours=32)
def gemm(a: fly.Tensor, b: fly.Tensor, out: fly.Tensor, N: fly.Constexpr) -> None:
    down = fly.cdiv(out.shape[0], 2 * M)
    across = fly.cdiv(out.shape[1], N)
    for pair in range(fly.block_id(0) // 2, down * across, fly.num_blocks(0) // 2):
        top = pair // (GROUP * across) * GROUP
        height = fly.minimum(down - top, GROUP)
        place = pair % (GROUP * across)
        row = 2 * (top + place % height) + fly.block_id(0) % 2
        rows = row * M + fly.arange(M)[:, None]
        columns = place // height * N + fly.arange(N)
        total = fly.zeros((M, N))
        for start in fly.range(0, a.shape[1], K, stages=6):  # or as many as fit
            depth = start + fly.arange(K)
            total = fly.dot(a[rows, depth], b[depth[:, None], columns], total)
        out[rows, columns] = total.to(out.dtype)


@fly.op("example::matmul", "(a: bf16[M, K], b: bf16[K, N]) -> (out: bf16[M, N])")
def matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    clusters = fly.properties(a.device).multiprocessors // 2
    pairs = {width: fly.cdiv(out.shape[0], 2 * M) * fly.cdiv(out.shape[1], width) for width in (128, 256)}
    width = 128 if pairs[128] <= clusters else 256  # wide tiles are faster, unless they leave multiprocessors idle
    gemm[2 * min(pairs[width], clusters)](a, b, out, N=width)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((200, 328), (328, 304)))
    expected = a.double() @ b.double()
    error = (matmul(a, b) - expected).norm() / expected.norm()
    print(f"relative error {error:.1e}")
    assert error < 3e-3
