import math

import pytest
import torch
from harness import to_device
from references import kimi_k3 as reference

from flydsl import kernels

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu


def raw(tensor):
    return tensor.view(torch.uint8).cpu()


@pytest.mark.parametrize("mode", ["rounddown", "roundup", "even", "ceil"])
def test_quantize_matches_aiter(device, golden, mode):
    data = golden("quant")
    values, scales = kernels.mxfp4_quantize(data["x_bf16"].to(device), mode)
    assert (values.dtype, scales.dtype) == (FP4, E8M0)
    assert torch.equal(raw(scales), data[f"fp4_{mode}_scale"]) and torch.equal(raw(values), data[f"fp4_{mode}_packed"])


def test_dequantize_matches_aiter(any_device, golden):
    data = {name: tensor.to(any_device) for name, tensor in golden("quant").items()}
    assert torch.equal(
        kernels.mxfp4_dequantize(data["fp4_roundup_packed"], data["fp4_roundup_scale"]), data["fp4_roundup_dequant"]
    )
    codes = torch.arange(256, dtype=torch.uint8, device=any_device)
    assert torch.equal(kernels.mxfp4_dequantize(codes, torch.full_like(codes[:16], 127)), data["all_bytes_decoded"])
    ones = kernels.mxfp4_dequantize(torch.full_like(codes, 0x22).repeat(16), codes)[::32]
    torch.testing.assert_close(ones, data["all_scales_decoded"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_quantize_takes_the_nearest_value_under_the_least_scale_that_fits(device, dtype):
    x = (torch.randn(3, 96, 50) * torch.exp2(torch.randint(-12, 12, (3, 1, 50)))).to(dtype).transpose(1, 2)
    values, scales = kernels.mxfp4_quantize(x.to(device))
    groups = x.double().unflatten(-1, (3, 32))
    scale = torch.exp2((groups.abs().amax(-1) / 6).log2().ceil())
    assert torch.equal(reference.e8m0_values(raw(scales)), scale)
    restored = reference.dequantize(raw(values), raw(scales))
    nearest = (groups[..., None] - reference.FP4 * scale[..., None, None]).abs().amin(-1).flatten(-2)
    assert torch.equal((restored - x).abs(), nearest)
    assert torch.equal(kernels.mxfp4_dequantize(values, scales, dtype).cpu(), restored.to(dtype))


def test_a_group_that_is_not_finite_stays_so(any_device):
    x = torch.ones(3, 32, device=any_device)
    x[0, 3] = math.inf
    x[1, 9] = math.nan
    assert kernels.mxfp4_dequantize(*kernels.mxfp4_quantize(x)).isnan().all(1).tolist() == [True, True, False]


@pytest.mark.sweep_unless_on("sm_90")
def test_shuffles_match_aiter(any_device, golden):
    data = {name: tensor.to(any_device) for name, tensor in golden("shuffles").items()}
    assert torch.equal(kernels.shuffle_weight(data["w"]), data["w_16x16"])
    assert torch.equal(kernels.shuffle_weight_a16w4(data["w"], 16, False), data["w_16x16"])
    assert torch.equal(kernels.shuffle_weight_a16w4(data["w"], 16, True), data["w_a16w4_interleaved"])
    assert torch.equal(kernels.shuffle_scale_a16w4(data["scale"], 2, False), data["scale_a16w4_separated"])
    assert torch.equal(kernels.shuffle_scale_a16w4(data["scale"], 2, True), data["scale_a16w4_interleaved"])
    assert torch.equal(kernels.e8m0_shuffle(data["scale"]), data["scale_e8m0_shuffle"])


@pytest.mark.parametrize("dtype", [FP4, torch.float8_e4m3fn, torch.bfloat16])
def test_shuffles_follow_the_formulas_and_keep_the_type(device, dtype):
    weights = torch.randint(0, 256, (3, 48, 416), dtype=torch.uint8)
    scales = torch.randint(0, 256, (96, 43), dtype=torch.uint8)
    shuffled = kernels.shuffle_weight(to_device(weights, device).view(dtype))
    assert shuffled.dtype == dtype and shuffled.is_shuffled and torch.equal(raw(shuffled), reference.layout_w(weights))
    shuffled = kernels.shuffle_scale_a16w4(to_device(scales.view(E8M0), device), 3)
    assert shuffled.dtype == E8M0 and torch.equal(raw(shuffled), reference.layout_s(scales, 0x7F))


BYTES = torch.zeros(32, 64, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.mxfp4_quantize(torch.zeros(2, 48)), ValueError, "multiple of 32"),
        (lambda: kernels.mxfp4_quantize(BYTES), TypeError, "x must be torch.float32"),
        (lambda: kernels.mxfp4_quantize(torch.zeros(32), "up"), ValueError, "round_mode"),
        (lambda: kernels.mxfp4_dequantize(BYTES, BYTES), ValueError, "a scale for each 16 bytes"),
        (lambda: kernels.mxfp4_dequantize(BYTES, torch.ones(32, 4)), TypeError, "scales must be"),
        (lambda: kernels.mxfp4_dequantize(kernels.shuffle_weight(BYTES), BYTES[:, :4]), ValueError, "preshuffled"),
        (lambda: kernels.shuffle_weight(BYTES[:20]), ValueError, "multiple of 16 rows"),
        (lambda: kernels.shuffle_weight(kernels.shuffle_weight(BYTES)), ValueError, "already preshuffled"),
        (lambda: kernels.shuffle_weight_a16w4(BYTES[:, :32], 16, True), ValueError, "multiple of 64 bytes"),
        (lambda: kernels.shuffle_scale_a16w4(BYTES, 2), ValueError, "32 rows for each of 2 experts"),
        (lambda: kernels.e8m0_shuffle(BYTES[None]), ValueError, "scale must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_rows_at_all():
    values, scales = kernels.mxfp4_quantize(torch.zeros(0, 64))
    assert kernels.mxfp4_dequantize(values, scales).shape == (0, 64)
