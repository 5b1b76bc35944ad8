"""Softmax over rows. A block holds one row in registers, so memory is read once."""

import torch

import flydsl as fly


@fly.kernel
def softmax_rows(x: fly.Tensor, out: fly.Tensor, N: fly.Constexpr[int]) -> None:
    row, cols = fly.block_id(0), fly.arange(N)
    v = x[row, cols].to(fly.f32)
    e = fly.exp(v - fly.max(v))
    out[row, cols] = (e * (1 / fly.sum(e))).to(out.dtype)


@fly.op("example::softmax", "(x: f16|bf16|f32[M, N]) -> (out: x.dtype[M, N])")
def softmax(x: torch.Tensor, out: torch.Tensor) -> None:
    threads = min(1024, 32 * fly.cdiv(x.shape[1], 1024))  # about 32 elements each
    softmax_rows.options(threads=threads)[x.shape[0]](x, out, N=x.shape[1])


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(7, 1001, device=device).bfloat16() * 4 - 100
    torch.testing.assert_close(softmax(x), x.double().softmax(-1).bfloat16(), rtol=1e-2, atol=0)
    print(f"softmax matches torch on {device}")
