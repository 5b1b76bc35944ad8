"""A first kernel, and a torch op made from it."""

import torch

import flydsl as fly


@fly.kernel(threads=256)
def rms_norm(x: fly.Tensor, gamma: fly.Tensor, out: fly.Tensor, eps: float, D: fly.Constexpr[int]) -> None:
    row, cols = fly.block_id(0), fly.arange(D)
    v = x[row, cols].to(fly.f32)
    out[row, cols] = (v * fly.rsqrt(fly.sum(v * v) / D + eps) * gamma[cols]).to(out.dtype)


@fly.op("demo::norm", "(x: bf16[M, D], gamma: bf16[D]) -> (out: bf16[M, D])")
def norm(x: torch.Tensor, gamma: torch.Tensor, out: torch.Tensor) -> None:
    rms_norm[x.shape[0]](x, gamma, out, 1e-5, D=x.shape[1])


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, gamma = torch.randn(4, 3584, device=device).bfloat16(), torch.randn(3584, device=device).bfloat16()
    expected = torch.nn.functional.rms_norm(x.double(), [3584], gamma.double(), 1e-5)
    torch.testing.assert_close(norm(x, gamma), expected.bfloat16())
    print(f"rms_norm matches torch on {device}")
