"""A matrix transpose. The compiler turns each tile in shared memory, so that reads and writes are both contiguous."""

import torch

import flydsl as fly

TILE = 128


@fly.kernel(threads=256)
def transpose_tiles(x: fly.Tensor, out: fly.Tensor) -> None:
    rows, cols = fly.block_id(1) * TILE + fly.arange(TILE), fly.block_id(0) * TILE + fly.arange(TILE)
    out[cols[:, None], rows] = x[rows[:, None], cols].T


@fly.op("example::transpose", "(x: any[M, N]) -> (out: x.dtype[N, M])")
def transpose(x: torch.Tensor, out: torch.Tensor) -> None:
    transpose_tiles[fly.cdiv(x.shape[1], TILE), fly.cdiv(x.shape[0], TILE)](x, out)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(131, 77, device=device).bfloat16()
    assert torch.equal(transpose(x).double(), x.double().T)
    print(f"transpose matches torch on {device}")
