"""The error bounds that docs/language.md states."""

import math

import numpy as np
import pytest
import torch
from harness import check, poisoned, run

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
    "log1p": lambda x, y: 3 * ULP * y,
    "expm1": lambda x, y: 2 * ULP * y,
    "softplus": lambda x, y: (4 + (-x).clamp(0, 200)) * ULP * y + 2.0**-126,
    "tanh": lambda x, y: 3 * ULP * y,
    "erf": lambda x, y: 3 * ULP * y + 2.0**-149,
    "sin": lambda x, y: 3 * ULP * y + 2.0**-37 * (x.abs() > 0.5),
    "cos": lambda x, y: 3 * ULP * y + 2.0**-37,
}
EXACT = {"softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x))}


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
    x = torch.cat([x, x[2 * count : 3 * count] - 1, x[2 * count : 3 * count] - 2])
    out = poisoned(len(x), torch.float32, device)
    evaluate[fly.cdiv(len(x), 512)](x.to(device), out, name)
    actual, exact = out.cpu().double(), EXACT.get(name, getattr(torch, name, None))(x.double())
    finite = exact.float().isfinite()
    torch.testing.assert_close(actual[~finite], exact.float().double()[~finite], equal_nan=True)
    excess = ((actual - exact).abs() / BOUNDS[name](x.double(), exact.abs()))[finite & (actual != exact.float())]
    assert (excess <= 1).all(), f"{excess.max():.2f} times the bound"


def test_halves_are_computed_in_f32_and_rounded_back(device):
    x = torch.randn(512).bfloat16()
    out = poisoned(512, torch.bfloat16, device)
    evaluate[1](x.to(device), out, "tanh")
    torch.testing.assert_close(out.cpu().double(), x.double().tanh(), rtol=2**-8, atol=0)


EDGES = [0.0, 1e-45, 0.5, 1.0, 1.5, 2.0, 3.0, 2.0**24 - 1, 2.0**24, 3e38, math.inf, math.nan]


@fly.kernel
def raised(x, y, out):
    i = fly.block_id(0) * 512 + fly.arange(512)
    out[i] = fly.pow(x[i], y[i])


def test_pow_is_within_its_bound_and_has_cs_special_cases(device):
    count = 1 << (21 if device.type == "cuda" else 15)
    bases = torch.cat([torch.randint(0, 0x7F800000, (count,)).int().view(torch.float32), torch.rand(count) + 0.5])
    exponents = (torch.rand(2 * count) * 290 - 155) / bases.log2()  # for results of every size
    whole = torch.randn(count) * 3, torch.randint(-9, 10, (count,)).float()
    edges = torch.tensor([sign * edge for edge in EDGES for sign in (1, -1)])
    x, y = map(torch.cat, zip((bases, exponents), whole, torch.cartesian_prod(edges, edges).T))
    out = poisoned(len(x), torch.float32, device)
    raised[fly.cdiv(len(x), 512)](x.to(device), y.to(device), out)
    actual, exact = out.cpu().double(), x.double() ** y.double()
    is_plain = exact.float().isfinite() & (exact != 0)
    torch.testing.assert_close(actual[~is_plain], exact.float().double()[~is_plain], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | exact.isnan(), exact.signbit() | exact.isnan())
    bound = (3 + exact.abs().log().abs() / 32) * ULP * exact.abs() + 2.0**-149
    excess = ((actual - exact).abs() / bound)[is_plain]
    assert (excess <= 1).all(), f"{excess.max():.2f} times the bound"


@pytest.mark.parametrize(
    "function", [lambda x, y: x**y, lambda x, y: 2**y, lambda x, y: x**-3, lambda x, y: x**0, lambda x, y: x**1.7]
)
def test_the_operator_takes_any_exponent_beside_a_float(device, function):
    x = torch.rand(100) + 0.5
    y = torch.randn(100)
    check(function, x, y, expected=function(x.double(), y.double()).float(), device=device, tolerance=4 * ULP)


@pytest.mark.parametrize("function", [lambda n: n**n, lambda n: 2**n, lambda n: n**-1])
def test_a_power_of_integers_needs_a_small_constant_exponent(function):
    with pytest.raises(fly.CompileError, match="compile-time exponent from 1 to 64"):
        run(function, torch.ones(8, dtype=torch.int32), like=torch.ones(8))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int16])
def test_the_extremes_that_skip_nan(any_device, dtype):
    x = torch.randint(-99, 99, (5, 300)).double()
    if dtype.is_floating_point:
        x[torch.rand(5, 300) < 0.5] = math.nan
        x[1] = math.nan
        x[2, :-1] = math.nan
        x[3, 7] = -math.inf
    low, high = (torch.from_numpy(each.reduce(x.numpy(), 1, keepdims=True)) for each in (np.fmin, np.fmax))
    expected = torch.cat([low, high, torch.fmin(x, x.flip(1)), torch.fmax(x, x.flip(1))], 1).to(dtype)

    def extremes(x):
        reduced = [each(x, 1, keepdims=True) for each in (fly.nanmin, fly.nanmax)]
        return fly.concatenate([*reduced, fly.fmin(x, x[:, ::-1]), fly.fmax(x, x[:, ::-1])], 1)

    check(extremes, x.to(dtype), expected=expected, device=any_device)
