import re

import numpy as np
import pytest
import torch
from harness import check, poisoned, run
from random_kernels import philox as reference

import flydsl as fly
from flydsl.builtins import randomness

# Random123's known answers: a counter, a key and the result.
KNOWN = [
    "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
]


def test_the_published_answers(device):
    table = np.array([[int(word, 16) for word in line.split()] for line in KNOWN], np.uint32).T.copy()
    assert np.array_equal(reference.philox(table[:4], table[4:6]), table[6:])

    def generate(counter, key):
        return fly.stack(randomness.philox(tuple(counter), tuple(key)))

    counter, key, result = map(torch.from_numpy, (table[:4], table[4:6], table[6:]))
    assert run(generate, counter, key, like=result, device=device).tolist() == result.tolist()


def anywhere(dtype, shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("seed_type", "offset_type"), [("i4", "i4"), ("u4", "i8"), ("i8", "u4"), ("u8", "u8"), ("i1", "i2")]
)
def test_seeds_and_offsets_of_each_width(device, seed_type, offset_type):
    seed = anywhere(seed_type, (4, 1))
    offset = anywhere(offset_type, 37)
    expected = torch.from_numpy(np.stack(reference.words(seed, offset)))
    inputs = map(torch.from_numpy, (seed, offset))
    actual = run(lambda *both: fly.stack(fly.randint4x(*both)), *inputs, like=expected, device=device)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", [0, -3, 2**63 + 5])
def test_a_literal_seed(device, seed):
    expected = reference.words(np.uint64(seed % 2**64), np.arange(50, dtype=np.int32))[0].view(np.int32)
    check(lambda: fly.randint(seed, fly.arange(50)).view(fly.i32), expected=torch.from_numpy(expected), device=device)


@fly.kernel
def draw(out, seed: int, one: fly.Constexpr, four: fly.Constexpr):
    i = fly.block_id(0) * 256 + fly.arange(256)
    for row, tile in enumerate([one(seed, i), *four(seed, i)]):
        out[row, i] = tile


def drawn(one, four, device):
    out = poisoned((5, 1 << 14), torch.float32, device)
    draw[64](out, 2**40 + 7, one, four)
    assert torch.equal(out[0], out[1])
    uniforms = map(reference.uniform, reference.words(np.int64(2**40 + 7), np.arange(1 << 14)))
    return out[1:].cpu().numpy(), list(uniforms)


def test_uniform_numbers_have_tritons_bits(device):
    actual, expected = drawn(fly.rand, fly.rand4x, device)
    assert np.array_equal(actual, expected)


def test_the_largest_uniform_number_is_below_one(device):
    words = torch.tensor([0, -1, 2**31 - 1, -(2**31)], dtype=torch.int32)
    check(randomness._uniform, words, expected=torch.tensor([0, 0, 1 - 2**-24, 1 - 2**-24]), device=device)


def test_normal_numbers_follow_tritons_formula(device):
    actual, (a, b, c, d) = drawn(fly.randn, fly.randn4x, device)
    np.testing.assert_allclose(actual, [*reference.normals(a, b), *reference.normals(c, d)], 4 * 2.0**-23, 1e-12)
    assert abs(actual.mean()) < 0.02 and abs(actual.std() - 1) < 0.02


def test_one_instruction_gives_both_words_of_a_product():
    asm = fly.compile(draw, torch.empty(5, 256), 1, fly.rand, fly.rand4x, target="sm_90").asm
    assert len(re.findall(r"mul\.wide\.u32", asm)) >= 2 * 17
    assert "mul.hi" not in asm


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fly.rand(0.5, fly.arange(8)), "a seed must be an integer, not f32"),
        (lambda x: fly.rand(1, x), "an offset must be an integer, not f32"),
        (lambda x: fly.rand(2**64, fly.arange(8)), "does not fit in u64"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(fly.CompileError, match=message):
        run(function, torch.ones(8), like=torch.ones(8))
