"""A few tokens times 4-bit weights, which have a scale and a zero point for each group of a row.

The time goes on reading the weights, so the depth is split between blocks until they fill the GPU.
"""

import torch

import flydsl as fly

GROUP = 128
# One block's tile.
OUTPUTS = 64
TOKENS = 16
BLOCKS_PER_SM = 4
SUMMED = 512  # elements, by each block that adds the splits up


@fly.kernel
def product(x: fly.Tensor, packed: fly.Tensor, zeros: fly.Tensor, scales: fly.Tensor, parts: fly.Tensor) -> None:
    outputs = fly.block_id(0) * OUTPUTS + fly.arange(OUTPUTS)[:, None]
    tokens = fly.block_id(1) * TOKENS + fly.arange(TOKENS)
    split = fly.block_id(2)
    groups = fly.cdiv(scales.shape[0], fly.num_blocks(2))  # of each split
    total = fly.zeros((OUTPUTS, TOKENS))
    for group in fly.range(split * groups, (split + 1) * groups, stages=4):
        depth = group * GROUP + fly.arange(GROUP)
        codes = packed[outputs, group * (GROUP // 2) + fly.arange(GROUP // 2)].view(fly.u4)
        weights = (codes.to(x.dtype) - zeros[group, outputs]) * scales[group, outputs]
        total = fly.dot(weights, x[tokens[:, None], depth].T, total)
    parts[split, tokens, outputs] = total


@fly.kernel
def add_up(parts: fly.Tensor, out: fly.Tensor, SPLITS: fly.Constexpr[int]) -> None:
    places = fly.block_id(0) * SUMMED + fly.arange(SUMMED)
    out[places] = fly.sum(parts[fly.arange(SPLITS)[:, None], places], axis=0).to(out.dtype)


@fly.op(
    "example::int4_matmul",
    f"""(x: f16[M, G * {GROUP}], packed: u8[N, G * {GROUP // 2}], zeros: f16[G, N], scales: f16[G, N])
        -> (out: f16[M, N])""",
)
def int4_matmul(x, packed, zeros, scales, out) -> None:
    """A byte has two weights of a row, the first in its low half."""
    tiles = fly.cdiv(len(packed), OUTPUTS), fly.cdiv(len(x), TOKENS)
    room = BLOCKS_PER_SM * fly.properties(x.device).multiprocessors // max(tiles[0] * tiles[1], 1)
    splits = max(min(room, len(scales) // 4), 1)  # each has enough groups to fill its stages
    parts = out.new_empty(splits, *out.shape, dtype=torch.float32)
    product[*tiles, splits](x, packed, zeros, scales, parts)
    add_up[fly.cdiv(out.numel(), SUMMED)](parts.flatten(1), out.flatten(), SPLITS=splits)


def reference(x: torch.Tensor, packed: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed % 16, packed // 16], -1).view(len(packed), -1, GROUP)
    weights = (codes.double() - zeros.T[..., None]) * scales.T[..., None]
    return x.double() @ weights.flatten(1).T


def random_inputs(tokens: int, outputs: int, depth: int, device: str) -> list[torch.Tensor]:
    return [
        torch.randn(tokens, depth, device=device).half(),
        torch.randint(256, (outputs, depth // 2), dtype=torch.uint8, device=device),
        torch.randint(16, (depth // GROUP, outputs), device=device).half(),
        torch.rand(depth // GROUP, outputs, device=device).half() / 64,
    ]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = random_inputs(5, 72, 9 * GROUP, device)
    torch.testing.assert_close(int4_matmul(*inputs).double(), reference(*inputs), rtol=2e-3, atol=2e-3)
    print(f"the int4 product matches torch on {device}")
