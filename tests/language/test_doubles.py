"""`fly.f64`. The references are exact fractions, or mpmath."""

import math
import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from harness import check, poisoned, run
from random_kernels import formats

import flydsl as fly

ULP = 2.0**-52
EDGES = [0.0, 5e-324, 1e-310, 2.3e-308, 1e-160, 0.1, 1.0, 2.5, 3.0, 2.0**53, 1e160, 1.7e308, math.inf, math.nan]
EDGES = torch.tensor([sign * edge for edge in EDGES for sign in (1, -1)], dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def any_bits(count):
    return torch.randint(-(2**63), 2**63 - 1, (count,)).view(torch.float64)


def assert_same(actual, expected):
    """To the bit, but for NaN's."""
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@fly.kernel
def elementwise(out, tensors, function: fly.Constexpr):
    i = fly.block_id(0) * 128 + fly.arange(128)
    out[i] = function(*(x[i] for x in tensors))


def mapped(function, *inputs, device, dtype=torch.float64):
    out = poisoned(len(inputs[0]), dtype, device)
    elementwise[fly.cdiv(len(out), 128)](out, [x.contiguous().to(device) for x in inputs], function)
    return out.cpu()


BINARY = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.truediv)),
    *((each, each) for each in (operator.floordiv, operator.mod, operator.lt, operator.ge, operator.ne)),
    (lambda a, b: fly.copysign(fly.sqrt(a), fly.where(fly.isnan(b), 1, b)), None),
]


@pytest.mark.parametrize(("function", "reference"), BINARY)
def test_arithmetic_is_ieee_754s(device, function, reference):
    reference = reference or (lambda a, b: np.copysign(np.sqrt(a), np.where(np.isnan(b), 1, b)))
    pairs = [torch.cartesian_prod(EDGES, EDGES).T, any_bits(2000).view(2, -1), normal(2, 1000)]
    a, b = torch.cat(pairs, 1)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(reference(a.numpy(), b.numpy()))
    assert_same(mapped(function, a, b, device=device, dtype=expected.dtype).double(), expected.double())


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round", "abs", "isinf", "isnan"])
def test_the_exact_functions_of_one_number(device, name):
    x = torch.cat([EDGES, normal(100) * 2.0**40, torch.arange(-9, 9) / 2])
    expected = getattr(torch, name)(x)
    assert_same(mapped(getattr(fly, name), x, device=device, dtype=expected.dtype).double(), expected.double())


def test_fma_rounds_once(device):
    a, b = normal(2, 600) * torch.tensor([1.0, 1e-155, 1e150], dtype=torch.float64).repeat_interleave(200)
    c = torch.where(torch.rand(600) < 0.5, -a * b, a * b * 2.0 ** torch.randint(-60, 9, (600,)))
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a.tolist(), b.tolist(), c.tolist())]
    assert_same(mapped(fly.fma, a, b, c, device=device), exact)


@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "f8e4m3fn", "i64", "u64", "i32", "u8", "bool"])
def test_conversions_round_once(device, name):
    ties = torch.tensor([1 + 2.0**-bits for bits in (4, 8, 11, 24)], dtype=torch.float64)
    x = torch.cat([EDGES, ties, ties + 2.0**-40, ties - 2.0**-40, normal(300) * 2.0 ** torch.randint(-140, 70, (300,))])
    with np.errstate(all="ignore"):
        expected = formats.convert(x.numpy(), name).astype(np.float64)
    assert_same(mapped(lambda x: x.to(getattr(fly, name)).to(fly.f64), x, device=device), expected)


def test_python_floats_keep_their_bits_beside_an_f64(device):
    @fly.kernel
    def scaled(x, wide, narrow, scale: float):
        total = 0.1
        for _ in range(2):
            total += x[0] * 0.3
        wide[0] = total * scale
        wide[1] = scale
        narrow[0] = scale * 0.1

    x = torch.full((1,), 0.7, dtype=torch.float64, device=device)
    for scale in (1 / 3, 1e-30 / 7):  # the second launch is a warm one
        wide = poisoned(2, torch.float64, device)
        narrow = poisoned(1, torch.float32, device)
        scaled[1](x, wide, narrow, scale)
        assert wide.tolist() == [(0.1 + 0.7 * 0.3 + 0.7 * 0.3) * scale, scale]
        assert narrow.item() == np.float32(scale) * np.float32(0.1)


def test_reductions_scans_and_moves(any_device):
    x = torch.randint(-(2**40), 2**40, (3, 333)).double()  # whole, so that sums are exact, and too wide for f32

    def everything(x):
        columns = [each(x, 1, keepdims=True).to(fly.f64) for each in (fly.sum, fly.max, fly.argmin)]
        best, positions = fly.topk(x, 3)
        return fly.concatenate([*columns, best, positions.to(fly.f64), fly.cumsum(x, 1), x.T.reshape(3, -1)], 1)

    columns = [each(x, 1, keepdim=True) for each in (torch.sum, torch.amax, torch.argmin)]
    expected = torch.cat([*columns, *x.topk(3), x.cumsum(1), x.T.reshape(3, -1)], 1)
    check(everything, x, expected=expected, device=any_device)


@pytest.mark.parametrize("kind", ["add", "min", "max", "exchange"])
def test_atomics(any_device, kind):
    @fly.kernel
    def update(totals, values, found):
        i = fly.arange(128)
        atomic = getattr(fly, f"atomic_{kind}")
        scratch = fly.shared(128, fly.f64)
        scratch[i] = totals[i]
        atomic(scratch, i, values[i])
        found[i] = atomic(totals, i, scratch[i], mask=i != 5)

    totals, values = normal(2, 128)
    combine = {"add": torch.add, "min": torch.minimum, "max": torch.maximum, "exchange": lambda a, b: b}[kind]
    is_masked = torch.arange(128) == 5
    updated = totals.to(any_device, copy=True)
    found = poisoned(128, torch.float64, any_device)
    update[1](updated, values.to(any_device), found)
    assert_same(updated.cpu(), torch.where(is_masked, totals, combine(totals, combine(totals, values))))
    assert_same(found.cpu(), torch.where(is_masked, 0, totals))


@pytest.mark.parametrize(("m", "n", "k", "other"), [(64, 16, 32, torch.float64), (5, 1, 70, torch.float16)])
def test_dot(any_device, m, n, k, other):
    @fly.kernel
    def product(a, b, out):
        rows = fly.arange(m)[:, None]
        total = fly.zeros((m, n), fly.f64)
        for start in fly.range(0, k, 16, stages=2):
            depth = start + fly.arange(16)
            total = fly.dot(a[rows, depth], b[depth[:, None], fly.arange(n)], total)
        out[rows, fly.arange(n)] = total

    a = torch.randint(-(2**36), 2**36, (m, k))
    b = torch.randint(-99, 99, (k, n))
    out = poisoned((m, n), torch.float64, any_device)
    product[1](a.double().to(any_device), b.to(other).to(any_device), out)
    assert_same(out.cpu(), (a @ b).double())


def test_printing(device, capsys):
    fly.kernel(lambda x: fly.print(x[0]))[1](torch.full((1,), 1 / 3, dtype=torch.float64, device=device))
    assert repr(1 / 3) in capsys.readouterr().out


def test_a_store_does_not_narrow_it_in_silence():
    with pytest.raises(fly.CompileError, match="would lose precision of this f64"):
        mapped(lambda x: x, normal(8), device="cpu", dtype=torch.float32)
    with pytest.raises(fly.CompileError, match="takes no scales"):
        run(lambda x: fly.dot(x, x, a_scale=x[:1]), normal(16), like=normal())


# The exact function, and the bound in units of 2^-52.
MATHS = {
    "exp": (mpmath.exp, 1),
    "exp2": (lambda x: 2**x, 1),
    "expm1": (mpmath.expm1, 2),
    "log": (mpmath.log, 1),
    "log2": (lambda x: mpmath.log(x, 2), 1),
    "log1p": (mpmath.log1p, 2),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), 1),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 2),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), 2),
    "tanh": (mpmath.tanh, 3),
    "erf": (mpmath.erf, 2),
    "sin": (mpmath.sin, 2),
    "cos": (mpmath.cos, 2),
}
NEAREST_TO_A_RIGHT_ANGLE = 6381956970095103 * 2.0**797  # of all f64


def assert_within(actual, rough, exact, inputs, bounds):
    """torch's result settles the special cases, and mpmath's the rest."""
    is_plain = rough.isfinite() & (rough != 0) & torch.stack(inputs).isfinite().all(0)
    is_special = ~is_plain & ((actual.abs() > 1e-307) | (rough != 0) | (inputs[0] == 0))
    assert_same(actual[is_special], rough[is_special])
    with mpmath.workprec(120):
        for got, bound, *given in zip(*(each[is_plain].tolist() for each in (actual, bounds, *inputs))):
            wanted = exact(*map(mpmath.mpf, given))
            assert abs(got - wanted) <= abs(wanted) * bound * ULP + 5e-324, (given, (got / wanted - 1) / ULP)


@pytest.mark.parametrize("name", MATHS)
def test_the_maths_functions_are_within_their_bounds(device, name):
    exact, bound = MATHS[name]
    count = 3000 if device.type == "cuda" else 150
    hard = torch.tensor([NEAREST_TO_A_RIGHT_ANGLE, math.pi, 709.78, -745.0, 1023.9], dtype=torch.float64)
    spreads = [normal(count) * spread for spread in (1e-9, 0.5, 3, 300)]
    x = torch.cat([EDGES, hard, any_bits(count), 1 + normal(count) / 100, *spreads])
    rough = torch.logaddexp(x, torch.zeros_like(x)) if name == "softplus" else getattr(torch, name)(x)
    assert_within(mapped(getattr(fly, name), x, device=device), rough, exact, [x], torch.full_like(x, bound))


def test_pow_is_within_its_bound(device):
    bases = torch.cat([any_bits(300).abs(), torch.rand(600, dtype=torch.float64) + 0.5])
    exponents = (torch.rand(900, dtype=torch.float64) * 2120 - 1080) / bases.log2()
    x, y = map(torch.cat, zip((bases, exponents), normal(2, 200), torch.cartesian_prod(EDGES, EDGES).T))
    rough = x**y
    assert_within(mapped(fly.pow, x, y, device=device), rough, mpmath.power, [x, y], 2 + rough.abs().log().abs() / 32)
