"""A product of int8 activations and weights, with a scale for each token and for each output. Its sums are exact."""

import torch

import flydsl as fly

# One block's tile.
M = 128
N = 256
K = 128


@fly.kernel(threads=256)
def product(x: fly.Tensor, x_scales: fly.Tensor, w: fly.Tensor, w_scales: fly.Tensor, out: fly.Tensor) -> None:
    tokens = fly.block_id(0) * M + fly.arange(M)[:, None]
    outputs = fly.block_id(1) * N + fly.arange(N)
    total = fly.zeros((M, N), fly.i32)
    for start in fly.range(0, x.shape[1], K, stages=4):
        depth = start + fly.arange(K)
        total = fly.dot(x[tokens, depth], w[outputs[:, None], depth].T, total)
    out[tokens, outputs] = (total.to(fly.f32) * x_scales[tokens] * w_scales[outputs]).to(out.dtype)


@fly.op("example::int8_matmul", "(x: i8[M, K], x_scales: f32[M], w: i8[N, K], w_scales: f32[N]) -> (out: bf16[M, N])")
def int8_matmul(
    x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, w_scales: torch.Tensor, out: torch.Tensor
) -> None:
    product[fly.cdiv(len(x), M), fly.cdiv(len(w), N)](x, x_scales, w, w_scales, out)


def reference(x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, w_scales: torch.Tensor) -> torch.Tensor:
    return (x.double() * x_scales[:, None]) @ (w.double() * w_scales[:, None]).T


def random_inputs(tokens: int, outputs: int, depth: int, device: str) -> list[torch.Tensor]:
    x = torch.randint(-128, 128, (tokens, depth), dtype=torch.int8, device=device)
    w = torch.randint(-128, 128, (outputs, depth), dtype=torch.int8, device=device)
    return [x, torch.rand(tokens, device=device), w, torch.rand(outputs, device=device)]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = random_inputs(150, 264, 304, device)
    torch.testing.assert_close(int8_matmul(*inputs).double(), reference(*inputs), rtol=4e-3, atol=1e-6)
    print(f"the int8 product matches torch on {device}")
