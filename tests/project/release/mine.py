"""A user's module. `mine.zip` holds its kernel, and `tuned.csv` has rows for its operator."""

import torch

import flydsl as fly
from flydsl import kernels

ACTIVATIONS = kernels.SiLU(limit=10.0), kernels.SwiGLU(), kernels.SiTU()
EPSILON = 1e-6


@fly.func
def normalised(row):
    return row * fly.rsqrt(fly.sum(row * row) / row.shape[0] + EPSILON)


@fly.kernel(threads=64, max_registers=128)
def gated(x, out, gain: float, WIDTH: fly.Constexpr[int], activation: fly.Constexpr):
    token = fly.block_id(0)
    columns = fly.arange(WIDTH)
    gate = fly.load(x, (token, columns), cache="stream").to(fly.f32)
    up = x[token, WIDTH + columns].to(fly.f32)
    result = normalised(activation(gate, up)) * gain
    fly.store(out, (token, columns), fly.where(fly.isnan(result), 0.0, result).to(out.dtype))


def run(x, activation):
    out = x.new_empty(len(x), x.shape[1] // 2)
    gated[len(x)](x, out, 0.5, out.shape[1], activation)
    return out


def warm_up(device, tokens):
    for activation in ACTIVATIONS:
        run(torch.empty(tokens, 256, dtype=torch.bfloat16, device=device), activation)


@fly.kernel
def double(x, out, N: fly.Constexpr[int]):
    columns = fly.block_id(1) * N + fly.arange(N)
    out[fly.block_id(0), columns] = 2 * x[fly.block_id(0), columns]


def example(device, tokens, *, width, dtype):
    x = torch.randn(tokens, width, device=device).to(getattr(torch, dtype))
    return [(x, torch.empty_like(x))] * 2


@fly.autotune(
    "mine::double",
    stages={"threads": [64, 128], "columns": [128, 256]},
    key=lambda x, out: {"tokens": len(x), "width": x.shape[1], "dtype": x.dtype},
    reference=lambda x, out: out.copy_(2 * x),
    outputs=["out"],
    example=example,
)
def doubled(x, out, *, threads, columns):
    double.options(threads=threads)[len(x), fly.cdiv(x.shape[1], columns)](x, out, columns)
