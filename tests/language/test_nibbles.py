"""`fly.i4` and `fly.u4`."""

import math

import pytest
import torch
from harness import check, poisoned, run

import flydsl as fly

BOTH = pytest.mark.parametrize("dtype", [fly.i4, fly.u4], ids=str)


def unpacked(words, dtype):
    """The low half of a byte comes first."""
    data = words.contiguous().view(torch.uint8).long()
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2)
    return (codes + 8) % 16 - 8 if dtype is fly.i4 else codes


@BOTH
@pytest.mark.parametrize("result", [torch.int32, torch.float16, torch.bfloat16, torch.float64, torch.bool], ids=str)
def test_a_tiles_words_unpack_and_convert(device, dtype, result):
    words = torch.randint(-(2**31), 2**31, (3, 50), dtype=torch.int32)
    check(lambda w: w.view(dtype).to(result), words, expected=unpacked(words, dtype).to(result), device=device)


@BOTH
def test_integers_wrap_and_floats_saturate(device, dtype):
    low, high = (-8, 7) if dtype is fly.i4 else (0, 15)
    integers = torch.arange(-40, 40)
    floats = torch.cat([torch.arange(-39, 38) / 2, torch.tensor([math.nan, math.inf, -math.inf])])
    cases = [(integers, (integers - low) % 16 + low), (floats, floats.nan_to_num().trunc().clamp(low, high).long())]
    for x, expected in cases:
        packed = run(lambda x: x.to(dtype).view(fly.u8), x, like=torch.empty(40, dtype=torch.uint8), device=device)
        assert torch.equal(unpacked(packed, dtype), expected)


@BOTH
def test_a_tensor_is_viewed_loaded_moved_and_stored(any_device, dtype):
    @fly.kernel
    def transposed(packed, out, picked):
        x = packed.view(dtype)
        rows = fly.arange(32)
        columns = fly.arange(96)
        tile = fly.load(x, (rows[:, None], columns), mask=rows[:, None] != 3, other=5)
        out.view(dtype)[columns[:, None], rows] = tile.T
        picked[0, rows] = x[rows, 2 * rows[0] + 33]
        picked[1, rows] = fly.take_along_axis(tile, 3 * rows[:, None], 1)[:, 0]

    packed = torch.randint(0, 256, (32, 48), dtype=torch.uint8)
    out = poisoned((96, 16), torch.uint8, any_device)
    picked = poisoned((2, 32), torch.int8, any_device)
    transposed[1](packed.to(any_device), out, picked)
    values = unpacked(packed, dtype)
    masked = values.index_fill(0, torch.tensor(3), 5)
    assert torch.equal(unpacked(out.cpu(), dtype), masked.T)
    assert picked.tolist() == [values[:, 33].tolist(), masked[:, ::3].diagonal().tolist()]


@fly.kernel
def product(x, words, out, dtype: fly.Constexpr):
    rows = fly.arange(64)[:, None]
    total = fly.zeros((64, 16))
    for start in fly.range(0, 256, 128, stages=2):
        depth = start + fly.arange(128)
        total = fly.dot(words.view(dtype)[rows, depth].to(fly.f16), x[fly.arange(16)[:, None], depth].T, total)
    out[rows, fly.arange(16)] = total


@BOTH
def test_staged_weights_become_halves_in_pairs(device, dtype):
    x = torch.randint(-9, 9, (16, 256))
    words = torch.randint(-(2**31), 2**31, (64, 32), dtype=torch.int32)
    out = poisoned((64, 16), torch.float32, device)
    arguments = x.half().to(device), words.to(device), out, dtype
    product[1](*arguments)
    assert torch.equal(out.cpu().long(), unpacked(words, dtype) @ x.T)
    assert "cvt.rn" not in fly.compile(product, *arguments, target="sm_90").asm


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x << 1, lambda x: x < 0, lambda x: -x, fly.sum])
def test_there_is_no_arithmetic(function):
    with pytest.raises(fly.CompileError, match="no arithmetic on i4"):
        run(lambda x: function(x.view(fly.i4)), torch.zeros(8, dtype=torch.uint8), like=torch.zeros(()))


def test_torchs_own_type_is_refused_with_advice():
    with pytest.raises(TypeError, match=r"pass its bytes or words, and write x\.view\(fly\.u4\)"):
        fly.kernel(lambda x: None)[1](torch.zeros(8, dtype=torch.uint8).view(torch.uint4))
