import math

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import check, poisoned, run

import flydsl as fly
from flydsl import dtypes

SMALL = {
    fly.f8e4m3fn: ml_dtypes.float8_e4m3fn,
    fly.f8e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    fly.f8e5m2: ml_dtypes.float8_e5m2,
    fly.f4e2m1: ml_dtypes.float4_e2m1fn,
}
NAN_CODES = {fly.f8e4m3fn: 0x7F, fly.f8e4m3fnuz: 0x80, fly.f8e5m2: 0x7F, fly.f4e2m1: 7}


@fly.kernel
def convert(x, out):
    i = fly.block_id(0) * 2048 + fly.arange(2048)
    out[i] = x[i].to(out.dtype)


def converted(x, dtype, device):
    """The result's codes, one to a byte."""
    out = poisoned(len(x) // 2 if dtype.bits == 4 else len(x), getattr(torch, dtype.torch_name), device)
    convert[fly.cdiv(len(x), 2048)](x.to(device), out)
    codes = out.view(torch.uint8).cpu().numpy()
    return np.stack([codes & 15, codes >> 4], 1).reshape(-1) if dtype.bits == 4 else codes


def saturating_reference(values, dtype):
    largest = float(ml_dtypes.finfo(SMALL[dtype]).max)
    with np.errstate(invalid="ignore"):
        codes = np.clip(values, -largest, largest).astype(SMALL[dtype]).view(np.uint8)
    return np.where(np.isnan(values), NAN_CODES[dtype], codes)


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_every_half_pattern_narrows_to_the_same_bits_on_every_target(any_device, dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    near_ties = (patterns.int() << 16) + torch.randint(-1, 2, patterns.shape, dtype=torch.int32)
    for x in (patterns.view(torch.float16), patterns.view(torch.bfloat16), near_ties.view(torch.float32)):
        np.testing.assert_array_equal(converted(x, dtype, any_device), saturating_reference(x.float().numpy(), dtype))


def test_fp4_ties_go_to_even(device):
    codes = converted(torch.tensor([0.25, 1.25, 2.5, 5.0]), fly.f4e2m1, device)
    assert codes.view(ml_dtypes.float4_e2m1fn).astype(float).tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("dtype", [*SMALL, fly.e8m0], ids=str)
def test_every_code_widens_exactly(device, dtype):
    codes = np.arange(256, dtype=np.uint8)
    x = torch.from_numpy(codes).view(getattr(torch, dtype.torch_name))
    if dtype.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], 1).reshape(-1)
    expected = torch.from_numpy(codes.view(SMALL.get(dtype, ml_dtypes.float8_e8m0fnu)).astype(np.float32))
    actual = run(lambda x: x.to(fly.f32), x, like=expected, device=device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("count", [1, 3, 8])
def test_e4m3_widens_to_f16_exactly_in_pairs(any_device, count):
    x = torch.randperm(256 * count).to(torch.uint8).view(torch.float8_e4m3fn)
    expected = x.half()
    actual = run(
        lambda x: fly.with_layout(x, f"t256 r{count}").to(fly.f16), x, like=expected, device=any_device, threads=256
    )
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual.nan_to_num().view(torch.int16), expected.nan_to_num().view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_products_of_halves_round_as_if_computed_in_f32(any_device, dtype):
    a, b = (torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).view(dtype) for shape in ((127, 24), (127, 1)))
    check(lambda a, b: a * b, a, b, expected=(a.float() * b.float()).to(dtype), device=any_device)


def test_e8m0_takes_the_nearest_power_of_two(device):
    x = torch.tensor([1.0, 1.49, 1.5, -4.0, 0.0, 2.0**-127, 1.5 * 2.0**-127, 3e38, math.inf, math.nan])
    assert converted(x, fly.e8m0, device).tolist() == [127, 127, 128, 129, 0, 0, 1, 254, 254, 255]


@pytest.mark.parametrize("dtype", [*SMALL, fly.e8m0, fly.f16, fly.bf16], ids=str)
def test_literals_are_rounded_like_run_time_values(dtype):
    x = torch.cat([torch.randn(500) * 10.0 ** torch.randint(-42, 38, (500,)), torch.randn(500), torch.arange(64) / 8])
    x = torch.cat([x, torch.tensor([-0.0, math.inf, -math.inf, 65520.0, 65519.0, 3.4e38])])
    codes = converted(x, dtype, "cpu")
    assert [dtypes.encode(v, dtype) for v in x.tolist()] == (
        codes.view(np.uint16) if dtype.bits == 16 else codes
    ).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_round_to_nearest_even(any_device, dtype):
    x = torch.randint(-(2**31), 2**31, (4099,)).int().view(torch.float32)
    check(lambda x: x.to(dtype), x, expected=x.to(dtype), device=any_device)


@pytest.mark.parametrize("name", ["int32", "uint32", "int64", "uint64"])
def test_integers_round_once_on_their_way_to_bf16(device, name):
    top = np.iinfo(name).bits - 2
    values = [(257 << top - 8) + 1, 257 << top - 8, (259 << top - 8) - 1, 0, 255, np.iinfo(name).max]
    nearest = [258 << top - 8, 256 << top - 8, 258 << top - 8, 0, 255, np.iinfo(name).max + 1]
    if name[0] == "i":
        values, nearest = ([*group, *(-v for v in group), np.iinfo(name).min] for group in (values, nearest))
    expected = torch.tensor([float(value) for value in nearest]).bfloat16()
    check(lambda x: x.to(fly.bf16), torch.from_numpy(np.array(values, name)), expected=expected, device=device)


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_floats_truncate_and_saturate_as_integers(device, name):
    x, info = torch.tensor([0.9, -0.9, 1.5, -2.5, 200.7, 3e9, -3e9, 1e30, -math.inf, math.nan]), np.iinfo(name)
    whole = [0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()]
    like = torch.from_numpy(np.array(whole, name))
    assert run(lambda x: x.to(like.dtype), x, like=like, device=device).numpy().tolist() == whole


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.int32),
        (torch.uint8, torch.float32),
        (torch.int64, torch.int8),
        (torch.bfloat16, torch.int16),
        (torch.int16, torch.int64),
        (torch.int32, torch.float4_e2m1fn_x2),
        (torch.float4_e2m1fn_x2, torch.int16),
    ],
)
def test_view_reinterprets_the_same_bytes(device, source, target):
    raw = torch.randint(0, 256, (5, 48), dtype=torch.uint8)
    actual = run(lambda x: x.view(target), raw.view(source), like=raw.view(target), device=device)
    assert torch.equal(actual.view(torch.uint8), raw)


def fields(word, bits):
    return word[:, None] >> fly.arange(32 // bits) * bits & (1 << bits) - 1


SMALL_INTEGERS = {
    "nibbles less a zero point": lambda w, z: fields(w, 4) - (z & 15)[:, None],
    "signed nibbles": lambda w, z: w[:, None] << 28 - fly.arange(8) * 4 >> 28,
    "three bits": lambda w, z: fields(w, 3) - 4,
    "ten bits, plus a byte": lambda w, z: fields(w, 10) + (z & 255)[:, None],
    "signed bytes": lambda w, z: w[:, None].view(fly.i8),
    "the high nibbles of signed bytes": lambda w, z: w[:, None].view(fly.i8) >> 4,
    "bytes less a zero point": lambda w, z: w[:, None].view(fly.u8).to(fly.i32) - (z & 255)[:, None],
    "a shift that varies": lambda w, z: (w >> (z & 7) * 2 + 3 & 31)[:, None],
    "a negated field": lambda w, z: 3 - fields(w, 2),
    "bools": lambda w, z: fields(w, 1) > 0,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_integers_become_halves_exactly(any_device, dtype):
    def every_kind(w, z, dtype):
        return fly.concatenate([make(w, z).to(dtype) for make in SMALL_INTEGERS.values()], axis=1)

    words = torch.randint(-(2**31), 2**31, (2, 128), dtype=torch.int32)
    w, z = words.long()[:, :, None]

    def parts(bits):
        return w >> torch.arange(32 // bits) * bits & (1 << bits) - 1

    signed_bytes = (parts(8) ^ 128) - 128
    expected = [parts(4) - (z & 15), (parts(4) ^ 8) - 8, parts(3) - 4, parts(10) + (z & 255), signed_bytes]
    expected += [signed_bytes >> 4, parts(8) - (z & 255), w >> (z & 7) * 2 + 3 & 31, 3 - parts(2), parts(1)]
    check(lambda w, z: every_kind(w, z, dtype), *words, expected=torch.cat(expected, 1).to(dtype), device=any_device)
