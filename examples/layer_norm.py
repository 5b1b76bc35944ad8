"""LayerNorm with its gradients, as torch ops that autograd and `torch.compile` can use."""

from typing import Any

import torch

import flydsl as fly
from flydsl import Constexpr, Tensor


@fly.kernel(threads=128)
def forward(x: Tensor, w: Tensor, b: Tensor, y: Tensor, mean: Tensor, rstd: Tensor, eps: float, N: Constexpr) -> None:
    row = fly.block_id(0)
    cols = fly.arange(N)
    v = x[row, cols].to(fly.f32)
    mean[row] = m = fly.sum(v) / N
    rstd[row] = r = fly.rsqrt(fly.sum((v - m) ** 2) / N + eps)
    y[row, cols] = fly.fma((v - m) * r, w[cols], b[cols]).to(y.dtype)


@fly.kernel(threads=512)
def backward(
    dy: Tensor, x: Tensor, w: Tensor, mean: Tensor, rstd: Tensor, dx: Tensor, parts: Tensor, N: Constexpr
) -> None:
    part = fly.block_id(0)
    cols = fly.arange(N)
    weight = w[cols]
    dw = fly.zeros(N)
    db = fly.zeros(N)
    for row in fly.range(part, x.shape[0], fly.num_blocks(0), stages=6):
        g = dy[row, cols].to(fly.f32)
        r = rstd[row]
        normed = (x[row, cols] - mean[row]) * r
        slope = fly.sum(g * weight * normed) / N
        shift = fly.sum(g * weight) / N
        dx[row, cols] = ((g * weight - fly.fma(normed, slope, shift)) * r).to(dx.dtype)
        dw = fly.fma(g, normed, dw)
        db = db + g
    parts[0, part, cols] = dw
    parts[1, part, cols] = db


@fly.kernel(threads=256, dependent_launch=True)
def add_parts(parts: Tensor, dw: Tensor, db: Tensor, PARTS: Constexpr) -> None:
    rows = fly.arange(PARTS)[:, None]
    cols = fly.block_id(0) * 32 + fly.arange(32)
    dw[cols], db[cols] = (fly.sum(parts[i, rows, cols], axis=0).to(dw.dtype) for i in (0, 1))


@fly.op(
    "example::layer_norm",
    "(x: f16|bf16|f32[M, N], weight: x.dtype[N], bias: x.dtype[N], eps: float = 1e-5)"
    " -> (out: x.dtype[M, N], mean: f32[M], rstd: f32[M])",
)
def layer_norm_forward(x, weight, bias, eps, out, mean, rstd) -> None:
    forward[len(x)](x, weight, bias, out, mean, rstd, eps, N=x.shape[1])


@fly.op(
    "example::layer_norm_backward",
    "(dy: f16|bf16|f32[M, N], x: dy.dtype[M, N], weight: dy.dtype[N], mean: f32[M], rstd: f32[M])"
    " -> (dx: dy.dtype[M, N], dw: dy.dtype[N], db: dy.dtype[N])",
)
def layer_norm_backward(dy, x, weight, mean, rstd, dx, dw, db) -> None:
    blocks = fly.properties(x.device).multiprocessors
    parts = mean.new_empty(2, min(blocks, len(x)), x.shape[1])
    backward[parts.shape[1]](dy, x, weight, mean, rstd, dx, parts, N=x.shape[1])
    add_parts[fly.cdiv(x.shape[1], 32)](parts, dw, db, PARTS=blocks)


def save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or two launches fill their gradients with zeros


def gradients(ctx: Any, dy: torch.Tensor, *_: torch.Tensor) -> tuple:
    return *layer_norm_backward(dy, *ctx.saved_tensors), None


layer_norm_forward.register_autograd(gradients, setup_context=save)


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    return layer_norm_forward(x, weight, bias, eps)[0]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 333), 333, 333)]
    dy = torch.randn(7, 333, device=device)
    x, weight, bias = (each.double() for each in inputs)
    expected = torch.nn.functional.layer_norm(x, [333], weight, bias)
    out = layer_norm(*inputs)
    torch.testing.assert_close(out, expected.float())
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dy), torch.autograd.grad(expected, inputs, dy))
    print(f"layer_norm and its gradients match torch on {device}")
