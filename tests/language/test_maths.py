"""The error bounds that docs/language.md states."""

import math

import pytest
import torch
from harness import poisoned

import flydsl as fly

ULP = 2.0**-23  # as a relative error

# Each allows this error, given the argument and the exact result.
BOUNDS = {
    "exp2": lambda x, y: 2 * ULP * y + 2.0**-126,
    "exp": lambda x, y: (2 + x.abs()) * ULP * y + 2.0**-126,
    "sigmoid": lambda x, y: (3 + (-x).clamp(0, 200)) * ULP * y + 2.0**-126,
    "rsqrt": lambda x, y: 2 * ULP * y,
    "log": lambda x, y: 2 * ULP * y,
    "log2": lambda x, y: 2 * ULP * y,
    "tanh": lambda x, y: 3 * ULP * y,
    "erf": lambda x, y: 3 * ULP * y + 2.0**-149,
    "sin": lambda x, y: 3 * ULP * y + 2.0**-37 * (x.abs() > 0.5),
    "cos": lambda x, y: 3 * ULP * y + 2.0**-37,
}


@fly.kernel
def evaluate(x, out, name: fly.Constexpr[str]):
    i = fly.block_id(0) * 512 + fly.arange(512)
    out[i] = getattr(fly, name)(x[i])


@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_the_stated_bound(device, name):
    count = 1 << (22 if device.type == "cuda" else 16)
    any_bits = torch.randint(-(2**31), 2**31, (count,)).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-45, math.pi, 88.7, -87.3])
    x = torch.cat([any_bits, torch.randn(count) * 2, 1 + torch.randn(count) / 100, torch.randn(count) * 40, special])
    out = poisoned(len(x), torch.float32, device)
    evaluate[fly.cdiv(len(x), 512)](x.to(device), out, name)
    actual, exact = out.cpu().double(), getattr(torch, name)(x.double())
    finite = exact.float().isfinite()
    torch.testing.assert_close(actual[~finite], exact.float().double()[~finite], equal_nan=True)
    excess = ((actual - exact).abs() / BOUNDS[name](x.double(), exact.abs()))[finite & (actual != exact.float())]
    assert (excess <= 1).all(), f"{excess.max():.2f} times the bound"


def test_halves_are_computed_in_f32_and_rounded_back(device):
    x = torch.randn(512).bfloat16()
    out = poisoned(512, torch.bfloat16, device)
    evaluate[1](x.to(device), out, "tanh")
    torch.testing.assert_close(out.cpu().double(), x.double().tanh(), rtol=2**-8, atol=0)
