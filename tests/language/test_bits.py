import random
import re

import numpy as np
import pytest
import torch
from harness import run

import flydsl as fly

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TARGETS = ["sm_70", "sm_80", "sm_90", "gfx942", "gfx950"]


def samples(name):
    info = np.iinfo(name)
    edges = {0, 1, 2, info.max, info.max - 1, info.max // 3, info.max // 2 + 1, info.min, max(info.min, -1)}
    draw = random.Random(0)
    return sorted(edges) + [draw.randint(info.min, info.max) for _ in range(24)]


def tensor(values, name):
    return torch.from_numpy(np.array(values, name))


@fly.kernel
def apply(x, y, out, function: fly.Constexpr):
    i = fly.arange(128)
    out[i] = function(x[i], y[i]).to(out.dtype)


def compiled(function, left, right, target="sm_90"):
    x, y, out = (torch.empty(128, dtype=dtype) for dtype in (left, right, torch.int32))
    return fly.compile(apply, x, y, out, function, target=target)


def popcount_of_first(x, y):
    return fly.popcount(x)


@pytest.mark.parametrize("name", INTEGERS)
def test_popcount_counts_the_bits_of_the_types_own_width(device, name):
    values = samples(name)
    actual = run(fly.popcount, tensor(values, name), like=tensor([0] * len(values), "int32"), device=device)
    assert actual.tolist() == [(value % (1 << np.iinfo(name).bits)).bit_count() for value in values]


def test_popcount_takes_scalars_indices_and_literals(device):
    @fly.kernel
    def counts(out, n: int):
        i = fly.arange(64)
        out[i] = fly.popcount(i - 3) + fly.popcount(n) + fly.popcount(-1)

    out = torch.zeros(64, dtype=torch.int32, device=device)
    counts[1](out, -2)
    assert out.tolist() == [((i - 3) % 2**32).bit_count() + 63 + 32 for i in range(64)]


@pytest.mark.parametrize("name", ["int32", "uint32"])
def test_mulhi_gives_the_high_word_of_the_product(device, name):
    values = samples(name)
    expected = [[a * b >> 32 for b in values] for a in values]
    x = tensor(values, name)
    actual = run(lambda a, b: fly.mulhi(a[:, None], b), x, x, like=tensor(expected, name), device=device)
    assert actual.tolist() == expected


@pytest.mark.parametrize(("name", "literal"), [("int32", -7), ("uint32", 0xD2511F53)])
def test_a_literal_in_mulhi_takes_the_tiles_type(device, name, literal):
    values = samples(name)
    x = tensor(values, name)
    assert run(lambda a: fly.mulhi(literal, a), x, like=x, device=device).tolist() == [
        literal * a >> 32 for a in values
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "dtype", "nvidia", "amd"),
    [
        (popcount_of_first, torch.int32, "popc.b32", "v_bcnt_u32_b32"),
        (popcount_of_first, torch.int64, "popc.b64", "v_bcnt_u32_b32"),
        (fly.mulhi, torch.int32, "mul.hi.s32", "v_mul_hi_i32"),
        (fly.mulhi, torch.uint32, "mul.hi.u32", "v_mul_hi_u32"),
    ],
)
def test_the_instruction_is_in_the_assembly(target, function, dtype, nvidia, amd):
    assert (nvidia if target.startswith("sm_") else amd) in compiled(function, dtype, dtype, target).asm


@pytest.mark.parametrize(
    ("function", "left", "right", "message"),
    [
        (popcount_of_first, torch.float32, torch.float32, "popcount needs integers, not f32"),
        (popcount_of_first, torch.float8_e5m2, torch.float32, "popcount needs integers, not f8e5m2"),
        (popcount_of_first, torch.bool, torch.bool, "popcount needs integers, not bool"),
        (fly.mulhi, torch.float32, torch.float32, "mulhi needs two i32 or two u32, not f32 and f32"),
        (fly.mulhi, torch.int64, torch.int64, "mulhi needs two i32 or two u32, not i64 and i64"),
        (fly.mulhi, torch.int16, torch.int32, "mulhi needs two i32 or two u32, not i16 and i32"),
        (fly.mulhi, torch.int32, torch.uint32, "mulhi needs two i32 or two u32, not i32 and u32"),
        (lambda x, y: fly.mulhi(x, 0.5), torch.int32, torch.int32, "mulhi needs two i32 or two u32, not i32 and f32"),
        (lambda x, y: fly.mulhi(x, -1), torch.uint32, torch.uint32, "-1 does not fit in u32"),
    ],
)
def test_other_types_are_refused(function, left, right, message):
    with pytest.raises(fly.CompileError, match=re.escape(message)):
        compiled(function, left, right)
