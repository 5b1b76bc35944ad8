"""Every format of experts, through the direct kernels and the grouped ones, and how its weights are kept."""

import itertools

import pytest
import torch
from harness import poisoned, relative_error, run
from moe_harness import prepared
from references import experts as reference
from references.experts import FP8, random_layer

import flydsl as fly
from flydsl import kernels
from flydsl.kernels import PreparedExperts, fused_moe, prepare_experts
from flydsl.kernels.formats import paired, repacking

BF16 = torch.bfloat16
F16 = torch.float16
DIRECT = 1
GROUPED = 20


def thinned(ids):
    """Of three experts, the first keeps a few of its routes, the second none, and the last all."""
    is_kept = (ids == 2) | ((ids == 0) & (torch.arange(len(ids))[:, None] < 10))
    return torch.where(is_kept, ids, -1)


def check(experts, layer, tokens, dtype=BF16, activation="silu", is_thinned=False):
    """One token takes the direct kernels."""
    device = experts.w1.device
    x = torch.randn(tokens, experts.model_dim).to(dtype)
    weights = torch.rand(tokens, 2) + 0.1
    ids = torch.rand(tokens, experts.num_experts).topk(2).indices
    ids = thinned(ids) if is_thinned else ids
    arguments = x.to(device), experts, weights.to(device), ids.to(device)
    (decision,) = fly.explain(fused_moe, *arguments, activation=activation)
    assert (decision.variants["sort"] == "none") == (tokens == DIRECT)
    out = fused_moe(*arguments, activation=activation, out=poisoned(x.shape, dtype, device))
    tolerance = {"fp8": 1.5e-2, "int4": 8e-3}.get(experts.format, 5e-3)  # int4's weights are rounded to x's type
    assert relative_error(out, reference.routes(layer, x, weights, ids, activation).sum(1)) < tolerance


def case(form, dtype, *ordinary_on, **options):
    name = "-".join([form, str(dtype)[6:], *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(form, dtype, options, id=name, marks=pytest.mark.sweep_unless_on(*ordinary_on))


@pytest.mark.parametrize("tokens", [DIRECT, GROUPED])
@pytest.mark.parametrize(
    ("form", "dtype", "options"),
    [
        case("f16", F16, "sm_90"),
        case("bf16", BF16, "gfx950", gated=False, biases=True),
        case("fp8", BF16, "sm_90", "gfx950"),
        case("fp8", F16, "sm_90", block=(1, 1024), biases=True),
        case("fp8", BF16, block=(32, 32), scale_type=BF16),
        case("fp8", BF16, gated=False, scale_type=torch.float8_e8m0fnu),
        case("int4", BF16, "sm_90", "gfx950", extra=True),
        case("int4", F16, "sm_90", block=(1, 96), scale_type=F16, gated=False),
        case("int4", BF16, block=(1, 1024), scale_type=BF16),
        case("nvfp4", BF16, "sm_90", "gfx950", extra=True),
        case("nvfp4", F16, "sm_90", biases=True),
        case("mxfp4", BF16, "sm_90", gated=False),
    ],
)
def test_widths_that_no_tile_divides(device, form, dtype, options, tokens):
    layer = random_layer(form, 3, 288, 192, **options)
    experts = prepared(layer.given, device, gated=options.get("gated", True))
    assert (experts.format, experts.gated) == (form, options.get("gated", True))
    check(experts, layer, tokens, dtype, "silu" if experts.gated else "relu2")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("form", "tokens"),
    [
        *itertools.product(["fp8", "int4", "nvfp4", "mxfp4", "f16"], [DIRECT, 200]),
        *itertools.product(["int4", "nvfp4"], [GROUPED]),  # `test_moe.py` has the others' short tiles on every target
    ],
)
def test_on_every_target(any_device, form, tokens):
    """The sizes decide the variants, and only the emulator's time depends on how many of the routes are real."""
    layer = random_layer(form, 3, 1440, 96, extra=True, block=(1, 128) if form == "int4" else None)
    is_thinned = tokens > GROUPED and any_device.type == "cpu"
    check(prepared(layer.given, any_device), layer, tokens, F16, is_thinned=is_thinned)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [DIRECT, GROUPED])
@pytest.mark.parametrize("block", [(128, 128), (1024, 1024)])
def test_fp8_scales_that_take_gate_and_up_for_one_matrix(device, block, tokens):
    layer = random_layer("fp8", 3, 288, 192, block=block)
    made, w1 = reference.random_matrix("fp8", 3, 384, 288, block)
    layer = layer._replace(given=layer.given | {"w1": made[""], "w1_scale": made["_scale"]}, w1=w1)
    check(prepared(layer.given, device), layer, tokens)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=pytest.mark.sweep_unless_on(*on))
        for form, *on in [("mxfp4", "sm_90"), ("fp8",), ("bf16",)]
    ],
)
def test_an_expert_with_far_more_routes_than_the_rest(device, form):
    layer = random_layer(form, 64, 128, 64)
    x = torch.randn(128, 128).bfloat16()
    weights = torch.rand(128, 1)
    ids = torch.tensor([5] * 100 + [9] * 9 + [3] * 8 + list(range(10, 21)))[torch.randperm(128), None]
    given = x.to(device), prepared(layer.given, device), weights.to(device), ids.to(device)
    out = fused_moe(*given, activation="silu", out=poisoned(x.shape, BF16, device))
    assert relative_error(out, reference.routes(layer, x, weights, ids).sum(1)) < (1.5e-2 if form == "fp8" else 5e-3)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [GROUPED, 90])
def test_mxfp4_scales_beyond_the_usual(device, tokens):
    layer = random_layer("mxfp4", 3, 256, 64)
    layer.given["w2_scale"][1, ::5, 1] = 140
    layer.given["w2_scale"][2, ::7, 0] = 0
    layer = layer._replace(w2=reference.kimi_k3.dequantize(layer.given["w2"], layer.given["w2_scale"]))
    check(prepared(layer.given, device), layer, tokens)


def alternated(given):
    mixed = {name: tensor for name, tensor in given.items() if "w1" in name and "global" not in name}
    return given | {name: t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for name, t in mixed.items()}


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [DIRECT, GROUPED])
def test_transposed_alternating_weights_of_odd_widths_are_used_where_they_lie(device, tokens):
    layer = random_layer("bf16", 3, 72, 41, biases=True)
    given = {name: tensor.to(device) for name, tensor in alternated(layer.given).items()}
    given |= {name: given[name].mT.contiguous().mT for name in ("w1", "w2")}
    experts = prepare_experts(**given, alternating=True)
    assert all(tensor.data_ptr() == given[name].data_ptr() for name, tensor in experts.tensors().items())
    assert all(torch.equal(tensor.cpu(), layer.given[name]) for name, tensor in experts.unpack().items())
    given["w2"].data.neg_()
    check(experts, layer._replace(w2=-layer.w2), tokens, activation="gelu")


@pytest.mark.parametrize("form", ["f16", "fp8"])
def test_nothing_is_copied_or_changed(form):
    given = random_layer(form, 3, 128, 64, biases=True, scale_type=BF16).given
    before = {name: tensor.clone() for name, tensor in given.items()}
    experts = prepare_experts(**given, inplace=True)
    for name, tensor in experts.unpack().items():
        assert tensor.data_ptr() == given[name].data_ptr() and torch.equal(tensor.float(), before[name].float())
    prepare_experts(**given)
    with pytest.raises(ValueError, match="w1 is marked as not preshuffled"):
        PreparedExperts(**experts.tensors(), layout="gate_up_separated_preshuffled")


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu2"])
def test_the_activations(device, name):
    gate, up = torch.randn(2, 256) * 3
    expected = (reference.FORMULAS[name](gate.double()) * up).float()
    out = run(kernels.activations.NAMED[name], gate, up, like=gate, device=device)
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_nvfp4_is_decoded_exactly_at_every_scale(device, dtype):
    scales = torch.arange(127, dtype=torch.uint8).view(FP8)[:, None].repeat(1, 2)
    codes = torch.stack([torch.randperm(32) % 16 for _ in scales]).byte()
    words = repacking.pack_nibbles(codes.view(-1, 4, 4, 2).permute(0, 2, 3, 1).flatten(1)).view(torch.uint32)
    expected = reference.kimi_k3.FP4[codes.long()] * scales[:, :1].double()
    out = run(
        lambda w, s: paired.decode_nvfp4(w, s, fly.bf16 if dtype is BF16 else fly.f16),
        words,
        scales,
        like=expected.to(dtype),
        device=device,
    )
    assert torch.equal(out.double() * paired.NVFP4_SHORTFALL, expected)


def same_bytes(a, b):
    return a.keys() == b.keys() and all(
        torch.equal(a[name].flatten().view(torch.uint8), b[name].flatten().view(torch.uint8)) for name in a
    )


def test_the_paired_layout_is_as_the_manual_says():
    given = random_layer("int4", 2, 64, 32, extra=True).given
    experts = prepare_experts(**given)
    n, k = torch.arange(64)[:, None], torch.arange(64)
    places = n // 16 * 16 * 64 + k // 32 * 512 + n % 16 * 32 + k % 8 // 2 * 8 + k % 2 * 4 + k % 32 // 8
    stored = repacking.unpack_nibbles(experts.w1).flatten(1)
    assert torch.equal(stored[:, places], repacking.unpack_nibbles(given["w1"]))
    places = n // 16 * 16 * 2 + torch.arange(2) * 16 + n % 16
    assert torch.equal(experts.w1_zero.flatten(1)[:, places], given["w1_zero"])
    assert experts.layout == "gate_up_separated_paired_v1"


@pytest.mark.parametrize("form", ["mxfp4", "int4", "nvfp4"])
def test_unpacking_and_reloading(form, monkeypatch):
    monkeypatch.setattr(repacking, "_CHUNK_BYTES", 10_000)
    first, second = (random_layer(form, 5, 96, 64, extra=True, biases=True).given for _ in range(2))
    held = {name: tensor.clone() for name, tensor in alternated(first).items()}
    experts = prepare_experts(**held, alternating=True, inplace=True)
    addresses = [tensor.data_ptr() for tensor in experts.tensors().values()]
    assert addresses[0] == held["w1"].data_ptr() and same_bytes(experts.unpack(), first)

    for name, tensor in second.items():
        held[name].data.copy_(tensor)
    assert prepare_experts(**held, into=experts) is experts
    assert [tensor.data_ptr() for tensor in experts.tensors().values()] == addresses
    assert same_bytes(experts.tensors(), prepare_experts(**second).tensors())
    prepare_experts(**first, into=experts)
    assert same_bytes(PreparedExperts(**experts.tensors(), layout=experts.layout).unpack(), first)


def test_reloading_takes_weights_that_lie_in_another_of_its_tensors():
    w1, w2 = torch.randn(2, 3, 64, 64, dtype=torch.bfloat16)
    experts = prepare_experts(w1.clone(), w2.clone(), gated=False)
    prepare_experts(experts.w2, experts.w1, gated=False, into=experts)
    assert torch.equal(experts.w1, w2) and torch.equal(experts.w2, w1)


def test_aiters_interleaved_tensors_unpack():
    given = random_layer("mxfp4", 2, 128, 128).given
    w1_scale, w2_scale = (given[name].flatten(0, 1) for name in ("w1_scale", "w2_scale"))
    weights = kernels.shuffle_weight_a16w4(given["w1"], 16, True), kernels.shuffle_weight(given["w2"])
    scales = kernels.shuffle_scale_a16w4(w1_scale, 2, True), kernels.e8m0_shuffle(w2_scale)
    assert same_bytes(PreparedExperts(*weights, *scales, layout="gate_up_interleaved_preshuffled").unpack(), given)


@pytest.mark.parametrize("form", ["mxfp4", "int4"])
def test_repacking_twice_is_refused_through_any_view_or_copy(form):
    given = random_layer(form, 3, 256, 256).given
    plain = given["w2"].clone()
    experts = prepare_experts(**given, inplace=True)
    for see in (lambda w: w, lambda w: w.data, torch.clone):
        for options in ({}, {"inplace": True}, {"into": experts}):
            with pytest.raises(ValueError, match="w1 is already preshuffled"):
                prepare_experts(**given | {"w1": see(given["w1"]), "w2": plain}, **options)
    given["w1"].data[:2].random_()
    with pytest.raises(ValueError, match="w1 is already preshuffled, as expert 2 shows"):
        prepare_experts(**given | {"w2": plain}, into=experts)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("int4", lambda w: {"format": "int8"}, "format must be one of 'mxfp4', 'nvfp4', 'int4'"),
        ("int4", lambda w: {"format": "nvfp4"}, "w1_scale must be torch.float8_e4m3fn for nvfp4, got torch.float32"),
        ("int4", lambda w: {"w1": w["w1"].view(torch.int32)}, "convert words with from_awq"),
        ("int4", lambda w: {"w1_scale": w["w1_scale"].repeat(1, 1, 2)}, r"\(3, 128, 128 / G\) .* multiple of 32"),
        ("int4", lambda w: {"w2_zero": w["w2_zero"][..., :1]}, r"w2_zero must have shape \(3, 128, 2\)"),
        ("int4", lambda w: {"w1_zero": w["w1_zero"].char() - 8}, "w1_zero must be from 0 to 15"),
        ("int4", lambda w: {"w1_global_scale": torch.ones(3)}, "w1_global_scale must be None for int4"),
        ("nvfp4", lambda w: {"w2_scale": w["w2_scale"][..., ::2]}, r"w2_scale must have shape \(3, 128, 4\)"),
        ("nvfp4", lambda w: {"w2_global_scale": torch.ones(3, 2)}, r"w2_global_scale must have shape \(3,\)"),
        ("nvfp4", lambda w: {"gated": False}, "w2 must have shape .* unless gated=True"),
        ("nvfp4", lambda w: {"into": prepared(random_layer("nvfp4", 3, 128, 64).given)}, "into must come from"),
        ("fp8", lambda w: {"w2_scale": torch.ones(3, 1, 3)}, r"w2_scale .* \(3, 128, 1\) for rows or \(3, 1, 1\)"),
        ("f16", lambda w: {"format": "bf16"}, "w1 must be torch.bfloat16 for bf16"),
        ("f16", lambda w: {"w1": w["w1"][:, :64]}, "unless gated=False"),
        ("f16", lambda w: {"gated": False, "alternating": True}, "alternating must be False"),
    ],
)
def test_wrong_tensors_are_refused_by_name_and_left_alone(form, change, message):
    given = random_layer(form, 3, 128, 64, extra=True).given
    before = {name: tensor.clone() for name, tensor in given.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        prepare_experts(**given | change(given), inplace=True)
    assert same_bytes(given, before)
