"""The converters, on tensors that are packed here one value at a time, as each tool defines its packing."""

import pytest
import torch
from references import kimi_k3

from flydsl import kernels

FP8 = torch.float8_e4m3fn
EXPERTS, ROWS, DEPTH, GROUP = 2, 32, 96, 32


def words(values, axis, order=range(8)):
    """Nibble i of a word holds value `order[i]` of eight neighbours along the axis."""
    eights = values.long().movedim(axis, -1).unflatten(-1, (-1, 8))
    return sum(eights[..., value] << 4 * place for place, value in enumerate(order)).int().movedim(-1, axis)


@pytest.fixture
def layer():
    """Codes [E, N, K], zero points and scales [E, N, K / G], and the weights that they mean."""
    codes = torch.randint(0, 16, (EXPERTS, ROWS, DEPTH))
    zeros = torch.randint(0, 16, (EXPERTS, ROWS, DEPTH // GROUP))
    scales = torch.rand(zeros.shape).half()
    return codes, zeros, scales, (codes - zeros.repeat_interleave(GROUP, -1)) * spread(scales)


def spread(scales):
    return scales.double().repeat_interleave(DEPTH // scales.shape[-1], -1)


def meaning(converted):
    weight, scale, zero, global_scale = converted
    if scale.dtype is FP8:
        return kimi_k3.fp4_values(weight) * spread(scale) * global_scale.double().view(-1, 1, 1)
    codes = torch.stack([weight % 16, weight // 16], -1).flatten(-2).double()
    return (codes - (8 if zero is None else spread(zero))) * spread(scale)


def test_awq(layer):
    codes, zeros, scales, weights = layer
    qweight, qzeros = (words(each.mT, -1, order=[0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    assert torch.equal(meaning(kernels.from_awq(qweight, qzeros, scales.mT)), weights)
    assert torch.equal(meaning(kernels.from_awq(qweight[1], qzeros[1], scales[1].T)), weights[1])


@pytest.mark.parametrize(("version", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq(layer, version, less):
    codes, zeros, scales, weights = layer
    g_idx = torch.arange(DEPTH).int().repeat(EXPERTS, 1) // GROUP

    def converted(zeros, g_idx):
        packed = words(codes.mT, -2), words((zeros.mT - less) % 16, -1)
        return kernels.from_gptq(*packed, scales.mT, g_idx, checkpoint_format=version)

    assert torch.equal(meaning(converted(zeros, g_idx)), weights)
    assert converted(torch.full_like(zeros, 8), None).zero is None
    with pytest.raises(ValueError, match=r"g_idx must put neighbouring columns .* desc_act=False"):
        converted(zeros, g_idx.flip(1))


def test_int4_of_compressed_tensors(layer):
    codes, zeros, scales, weights = layer
    assert torch.equal(meaning(kernels.from_compressed_tensors(words(codes, -1), scales, words(zeros, -2))), weights)
    assert torch.equal(meaning(kernels.from_compressed_tensors(words(codes, -1), scales)), (codes - 8) * spread(scales))


def test_int4_of_modelopt(layer):
    codes, _, scales, _ = layer
    signed = codes - 8
    packed = (signed[:, 0::2] % 16 + 16 * (signed[:, 1::2] % 16)).byte()
    assert torch.equal(meaning(kernels.from_modelopt(packed, scales)), signed * spread(scales))


def test_nvfp4s_global_scale_multiplies_in_modelopt_and_divides_in_compressed_tensors():
    packed = torch.randint(0, 256, (EXPERTS, ROWS, DEPTH // 2), dtype=torch.uint8)
    scales = torch.rand(EXPERTS, ROWS, DEPTH // 16).to(FP8)
    factor = torch.tensor([0.25, 8.0])
    weights = kimi_k3.fp4_values(packed) * spread(scales) * factor[:, None, None]
    assert torch.equal(meaning(kernels.from_modelopt(packed, scales, factor)), weights)
    converted = kernels.from_compressed_tensors(packed, scales, weight_global_scale=1 / factor[:, None])
    assert torch.equal(meaning(converted), weights)


def test_reordered_groups_of_fp4_are_refused():
    tensors = torch.zeros(ROWS, DEPTH // 2).byte(), torch.ones(ROWS, DEPTH // 16).to(FP8)
    g_idx = torch.arange(DEPTH) // 16
    kernels.from_compressed_tensors(*tensors, weight_global_scale=torch.ones(1), weight_g_idx=g_idx)
    with pytest.raises(ValueError, match="weight_g_idx must put neighbouring columns"):
        kernels.from_compressed_tensors(*tensors, weight_global_scale=torch.ones(1), weight_g_idx=g_idx.flip(0))


@pytest.mark.parametrize(
    ("convert", "shape", "expected"),
    [
        (kernels.from_modelopt, (2,), (2, 1, 1)),
        (kernels.from_modelopt, (2, 256), (2, 256, 1)),
        (kernels.from_modelopt, (2, 2, 1, 3, 1), (2, 2, 3)),
        (kernels.from_compressed_tensors, (2, 1), (2, 1, 1)),
        (kernels.from_compressed_tensors, (2, 2, 3), (2, 2, 3)),
    ],
)
def test_fp8_is_not_copied(convert, shape, expected):
    weight = torch.zeros(2, 256, 384).to(FP8)
    scale = torch.rand(shape)
    converted = convert(weight, scale)
    assert converted.weight is weight and converted.scale.data_ptr() == scale.data_ptr()
    assert converted.scale.shape == expected


def test_prepare_experts_takes_a_converters_results(layer):
    codes, zeros, scales, _ = layer
    w1 = kernels.from_compressed_tensors(words(codes, -1), scales, words(zeros, -2))
    w2 = kernels.from_gptq(words(codes, -2), None, torch.rand(EXPERTS, 1, DEPTH))
    plain = kernels.prepare_experts(w1, w2, gated=False).unpack()
    assert torch.equal(plain["w1_zero"], w1.zero) and torch.equal(plain["w2"], w2.weight) and "w2_zero" not in plain
    with pytest.raises(TypeError, match="w1_scale must be None, as w1 comes from a converter"):
        kernels.prepare_experts(w1, w2, scales, gated=False)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda w, s: kernels.from_awq(w.long(), w, s), "qweight must be a tensor of torch.int32"),
        (lambda w, s: kernels.from_awq(w, w, s), r"scales must have shape \(1, 256\)"),
        (lambda w, s: kernels.from_gptq(w, w, s), r"qzeros must have shape \(1, 4\)"),
        (lambda w, s: kernels.from_gptq(w, None, s, checkpoint_format="marlin"), "checkpoint_format must be"),
        (lambda w, s: kernels.from_compressed_tensors(w, s), r"weight_scale must have shape \(4, 32\)"),
        (lambda w, s: kernels.from_compressed_tensors(w.byte(), s.to(FP8)), "need weight_global_scale"),
        (lambda w, s: kernels.from_modelopt(w.byte(), s.to(FP8)), "need weight_scale_2"),
        (lambda w, s: kernels.from_modelopt(w.to(FP8), None), "weight_scale must be a tensor"),
        (lambda w, s: kernels.from_modelopt(w.to(FP8), s[0, 0], s), "weight_scale_2 must be None for FP8"),
        (lambda w, s: kernels.from_compressed_tensors(w.to(FP8), s, s), "weight_zero_point must be None for FP8"),
        (lambda w, s: kernels.from_compressed_tensors(w, s, weight_global_scale=s), "must be None for int4"),
        (lambda w, s: kernels.from_gptq(w, None, s, [0] * 32), "g_idx must be a tensor"),
    ],
)
def test_other_packings_are_refused_by_name(convert, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(torch.zeros(4, 32).int(), torch.ones(1, 32))
