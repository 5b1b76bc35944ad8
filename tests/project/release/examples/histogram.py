"""A histogram of integers. Each block counts in shared memory, and adds its counts to the result once."""

import torch

import flydsl as fly

TILE, BLOCKS = 8192, 528  # four blocks for each multiprocessor of an H100


@fly.kernel(threads=512)
def count(x: fly.Tensor, out: fly.Tensor, BINS: fly.Constexpr[int]) -> None:
    bins, counts = fly.arange(BINS), fly.shared((BINS,), fly.i32)
    counts[bins] = 0
    for start in range(fly.block_id(0) * TILE, x.shape[0], fly.num_blocks(0) * TILE):
        values = fly.load(x, start + fly.arange(TILE), other=-1, cache="stream")
        fly.atomic_add(counts, values, 1)
    fly.atomic_add(out, bins, counts[bins])


@fly.op("example::histogram", "(x: i32[N], bins: int) -> (out: i32[bins])")
def histogram(x: torch.Tensor, bins: int, out: torch.Tensor) -> None:
    count[min(BLOCKS, fly.cdiv(len(x), TILE))](x, out.zero_(), BINS=bins)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randint(-5, 310, (20_011,), dtype=torch.int32, device=device)
    assert torch.equal(histogram(x, 301).double(), x.double().histc(301, -0.5, 300.5))
    print(f"histogram matches torch on {device}")
