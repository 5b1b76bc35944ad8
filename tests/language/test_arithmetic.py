import math
import operator

import numpy as np
import pytest
import torch
from harness import check, poisoned, run

import flydsl as fly

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def wrapped(value, name):
    info = np.iinfo(name)
    return (value - info.min) % (1 << info.bits) + info.min


def edge_integers(name):
    info = np.iinfo(name)
    values = {0, 1, 2, 3, 7, 8, 100, info.bits - 1, info.bits, info.max, info.max - 1, info.max // 3, info.min}
    return sorted(values | {-value for value in values if 0 < value <= -info.min})


def integer_results(a, b, bits):
    shiftable = 0 <= b < bits
    return [
        *(a + b, a - b, a * b, a // b if b else 0, a % b if b else 0, -(-a // b) if b else 0),
        *(a & b, a | b, a ^ b, a << b if shiftable else 0, a >> (b if shiftable else bits)),
        *(min(a, b), max(a, b), -a, abs(a), ~a, a < b, a <= b, a > b, a >= b, a == b, a != b),
    ]


def integer_tiles(a, b):
    results = [a + b, a - b, a * b, a // b, a % b, fly.cdiv(a, b), a & b, a | b, a ^ b, a << b, a >> b]
    results += [fly.minimum(a, b), fly.maximum(a, b), -a, abs(a), ~a, a < b, a <= b, a > b, a >= b, a == b, a != b]
    return results


@fly.kernel
def all_integer_ops(a, b, out, N: fly.Constexpr[int], constants: fly.Constexpr):
    i = fly.arange(N)
    for j, right in enumerate(constants or [b[fly.block_id(0)]]):
        for k, result in enumerate(integer_tiles(a[i], right)):
            out[fly.block_id(0) + j, i, k] = result.to(out.dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("name", INTEGERS)
def test_integer_operators_give_pythons_answers_wrapped(device, name):
    check_integer_operators(device, name, folded=False)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize(
    "device",
    [pytest.param("sm_90", marks=pytest.mark.sweep), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.filterwarnings("ignore:a shift of")
def test_integer_operators_with_a_constant(device, name):
    """The folding is the same for every target."""
    check_integer_operators(device, name, folded=True)


def check_integer_operators(device, name, folded):
    values = edge_integers(name)
    others = values[::2] if folded else values
    bits = np.iinfo(name).bits
    expected = [[[wrapped(int(r), name) for r in integer_results(a, b, bits)] for a in values] for b in others]
    a = torch.from_numpy(np.array(values, name)).to(device)
    out = poisoned((len(others), len(values), 22), a.dtype, device)
    all_integer_ops[1 if folded else len(others)](a, a, out, len(values), others if folded else None)
    assert out.cpu().numpy().tolist() == expected


def test_arithmetic_on_coordinates_is_folded_to_the_same_answers(device):
    def mix(i):
        return (i * 7 - 300) // 12 + (i * 48 + 5) % 32 - ((i - 77) % 10) * (i >> 3) + (i & 31) - (3 - i) // -4

    check(lambda: mix(fly.arange(1009)), expected=mix(torch.arange(1009, dtype=torch.int32)), device=device)


def test_pythons_divmod_and_round(device):
    def results(x):
        return fly.stack([*divmod(x, 3), *divmod(7, x), round(x)])

    numbers = [-7.5, -2.5, 0.5, 1.5, 8.0]
    expected = torch.tensor([[*divmod(x, 3), *divmod(7, x), round(x)] for x in numbers]).T
    check(results, torch.tensor(numbers), expected=expected, device=device)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 7.0, 1e-40, -1e-45, 3e38, -1e30, 0.1, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_operators_round_once(device, dtype):
    a = torch.cat([torch.tensor(SPECIAL), torch.randn(48) * 10]).to(dtype)
    x, y = a.double()[:, None], a.double()
    expected = torch.stack([x + y, x - y, x * y, x / y, torch.minimum(x, y), torch.maximum(x, y)]).to(dtype)

    def operators(a):
        x = a[:, None]
        return fly.stack([x + a, x - a, x * a, x / a, fly.minimum(x, a), fly.maximum(x, a)])

    check(operators, a, expected=expected, device=device, threads=512)


def test_float_remainder_and_floor_division_follow_python(device):
    a = np.array([*SPECIAL, *np.random.default_rng(0).normal(size=16) * 10.0 ** np.arange(-8, 24, 2)], np.float32)
    with np.errstate(all="ignore"):
        quotient, remainder = np.divmod(a[:, None], a)
    actual = run(lambda a: a[:, None] % a, torch.from_numpy(a), like=torch.empty(32, 32), device=device).numpy()
    np.testing.assert_array_equal(actual, remainder)
    assert (np.signbit(actual) == np.signbit(remainder))[~np.isnan(remainder)].all()
    check(lambda a: a[:, None] // a, torch.from_numpy(a), expected=torch.from_numpy(quotient), device=device)


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round", "sqrt", "abs", "isnan", "isinf"])
def test_exact_functions(device, name):
    x = torch.cat([torch.tensor(SPECIAL), torch.randn(200) * 5])
    expected = getattr(torch, name)(x.double())
    check(getattr(fly, name), x, expected=expected.float() if expected.is_floating_point() else expected, device=device)


def test_a_multiply_and_an_add_are_fused_only_on_request(device):
    a, b = torch.randn(512), torch.randn(512)
    c = -(a * b)
    check(lambda a, b, c: a * b + c, a, b, c, expected=torch.zeros(512), device=device)
    check(fly.fma, a, b, c, expected=(a.double() * b.double() + c.double()).float(), device=device)


def test_comparisons_with_nan_and_masks(device):
    x = torch.tensor(SPECIAL)
    ops = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    ops += [lambda a, b: (a < 1) & (b < 1), lambda a, b: (a < 1) | ~(b < 1), lambda a, b: (a < 1) ^ (b < 1)]
    expected = torch.stack([op(x[:, None], x) for op in ops])
    check(lambda x: fly.stack([op(x[:, None], x) for op in ops]), x, expected=expected, device=device)


@pytest.mark.parametrize(
    ("left", "right", "op", "result"),
    [
        (torch.bfloat16, 2.5, operator.mul, torch.bfloat16),
        (torch.int8, 3, operator.add, torch.int8),
        (torch.int8, 0.5, operator.mul, torch.float32),
        (torch.int8, torch.int32, operator.add, torch.int32),
        (torch.int32, torch.float16, operator.add, torch.float16),
        (torch.float16, torch.bfloat16, operator.add, torch.float32),
        (torch.int32, torch.int32, operator.truediv, torch.float32),
        (torch.bool, torch.bool, operator.add, torch.int32),
        (torch.bool, torch.uint8, operator.mul, torch.uint8),
        (torch.float32, 2, operator.pow, torch.float32),
    ],
)
def test_promotion(left, right, op, result):
    a = torch.arange(1, 9).to(left)
    if isinstance(right, torch.dtype):
        b = torch.arange(8, 0, -1).to(right)
        check(op, a, b, expected=op(a.double(), b.double()).to(result))
    else:
        check(lambda a: op(a, right), a, expected=op(a.double(), right).to(result))


def test_integer_arguments_and_block_ids_do_not_overflow(device):
    @fly.kernel
    def products(out, page: int):
        out[fly.block_id(0)] = (page + fly.block_id(0)) * 37440 * fly.num_blocks(0)

    out = poisoned(3, torch.int64, device)
    for page in (1_000_000, -(2**31), 2**40 + 16):
        products[3](out, page)
        assert out.tolist() == [(page + block) * 37440 * 3 for block in range(3)]
