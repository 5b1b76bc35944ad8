import functools

import pytest
import torch
from harness import relative_error, run, to_device
from moe_harness import case, check, checkpoint, fp8_tolerance, prepared, routing
from references import kimi_k3 as reference

import flydsl as fly
from flydsl import kernels
from flydsl.kernels import PreparedExperts, SiLU, SiTU, SwiGLU, fused_moe, prepare_experts
from flydsl.kernels.formats import fp8, repacking

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
SEPARATED = "gate_up_separated_preshuffled"
INTERLEAVED = "gate_up_interleaved_preshuffled"

# Experts, width and inner width. Compiling takes most of these tests' time, and tests of one shape share kernels.
COMMON = 3, 384, 128
MANY_SMALL = 64, 64, 32


@pytest.mark.parametrize(
    ("form", "tokens", "reduction"),
    [
        case("mxfp4", 12, "ordered", sweep_unless_on=["sm_70", "sm_90", "gfx950"]),
        case("fp8", 12, "ordered", sweep_unless_on=["sm_90", "gfx942"]),
        case("bf16", 12, "ordered", sweep_unless_on=["sm_70", "gfx950"]),
        ("mxfp4", 170, "atomic"),
        case("fp8", 170, "atomic", sweep_unless_on=["sm_80", "gfx950"]),
        ("bf16", 170, "atomic"),
    ],
)
def test_every_format_at_few_and_many_tokens(any_device, form, tokens, reduction):
    weights = checkpoint(form, *COMMON)
    x = torch.randn(tokens, 384).bfloat16()
    check(prepared(weights, any_device), weights, x, *routing(tokens, 3), reduction=reduction)


@pytest.mark.parametrize(
    "reduction", [case("ordered", sweep_unless_on=["gfx950"]), case("atomic", sweep_unless_on=["sm_90"])]
)
def test_few_routes_to_many_experts(any_device, reduction):
    weights = checkpoint("mxfp4", 64, 288, 96, biases=True)
    x = torch.randn(2, 288).bfloat16()
    check(prepared(weights, any_device), weights, x, *routing(2, 64, 3), "situ", reference.situ, reduction=reduction)


@pytest.mark.parametrize(
    ("form", "tokens"),
    [
        case("mxfp4", 9, sweep_unless_on=["gfx950"]),
        case("mxfp4", 200, sweep_unless_on=["sm_90"]),
        case("bf16", 9, sweep_unless_on=[]),
    ],
)
def test_widths_that_no_tile_divides_with_nan_in_the_scales_padding(device, form, tokens):
    weights = checkpoint(form, 3, 160, 96)
    x = torch.randn(tokens, 160).bfloat16()
    experts = prepared(weights, device)
    if form == "mxfp4":
        scales = {name: reference.layout_s(weights[name]).to(device) for name in ("w1_scale", "w2_scale")}
        experts = PreparedExperts(**experts.tensors() | scales, layout=experts.layout)
    check(experts, weights, x, *routing(tokens, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
def test_skewed_and_repeated_routes(device, form):
    weights = checkpoint(form, 40)
    x = torch.randn(70, 256).bfloat16()
    check(prepared(weights, device), weights, x, torch.rand(70, 3), torch.tensor([[7, 39, 7]]).repeat(70, 1))


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [2, 30])
@pytest.mark.parametrize("reduction", ["ordered", "atomic"])
def test_ids_outside_the_experts_add_nothing(device, tokens, reduction):
    weights = checkpoint("mxfp4", *MANY_SMALL)
    x = torch.randn(tokens, 64).bfloat16()
    route_weights, ids = routing(tokens, 64, 4)
    ids = ids.long()
    ids[0] = torch.tensor([-1, 64, 2**32 + 1, -(2**40)])
    ids[1, 1:3] = -1
    route_weights[0] = torch.nan
    out = check(prepared(weights, device), weights, x, route_weights.half(), ids, reduction=reduction)
    assert not out[0].any()


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [2, 30])
def test_an_expert_map(device, tokens):
    weights = checkpoint("mxfp4", *MANY_SMALL)
    x = torch.randn(tokens, 64).bfloat16()
    table = (torch.randperm(128) - 64).clamp(min=-1).int()
    route_weights, ids = routing(tokens, 130, 4)
    local = torch.cat([table, torch.tensor([-1, -1])])[ids]
    experts = prepared(weights, device)
    check(experts, weights, x, route_weights, ids, local=local, expert_map=table.to(device), reduction="ordered")


def test_gpt_oss_with_alternating_rows_and_biases(device):
    weights = checkpoint("mxfp4", biases=True)
    x = torch.randn(12, 256).bfloat16() * 4
    stored = {n: t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if "w1" in n else t for n, t in weights.items()}
    check(prepared(stored, device, alternating=True), weights, x, *routing(12), SwiGLU(), reference.swiglu)


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
def test_half_precision_and_strided_tokens(device, form):
    weights = checkpoint(form)
    x = torch.randn(12, 300).half()[:, 3:259]
    check(prepared(weights, device), weights, x, *routing(12), SiLU(0.5), functools.partial(reference.silu, limit=0.5))


@pytest.mark.sweep_unless_on("sm_90")
def test_fp8_scales_as_e8m0(device):
    weights = checkpoint("fp8", *COMMON)
    x = torch.randn(12, 384).bfloat16()
    weights |= {name: weights[name].to(E8M0) for name in ("w1_scale", "w2_scale")}
    check(prepared(weights, device), weights, x, *routing(12, 3), reduction="ordered")


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [1, 30])
def test_out_may_be_x_and_the_fixed_order_gives_the_same_bits(device, tokens):
    experts = prepared(checkpoint("mxfp4", *MANY_SMALL), device)
    x = torch.randn(tokens, 64).bfloat16().to(device)
    routes = [part.to(device) for part in routing(tokens, 64, 4)]
    expected = fused_moe(x, experts, *routes, activation="silu", reduction="ordered")
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(fused_moe(x, experts, *routes, activation="silu"), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(fused_moe(x, experts, *routes, activation="silu", out=x, reduction="atomic"), expected)


@pytest.mark.parametrize(
    "dtype", [case(torch.float16, sweep_unless_on=["gfx950"]), case(torch.bfloat16, sweep_unless_on=["sm_90"])]
)
def test_direct_order_gives_the_sorted_paths_bits(device, dtype, monkeypatch):
    weights = checkpoint("mxfp4", 256, 128, 64)
    x = torch.randn(2, 128).to(dtype) * 20
    route_weights, ids = routing(2, 256, 6)
    experts = prepared(weights, device)
    ids[1, 3] = ids[0, 2]
    ids[0, 0] = -1
    arguments = experts, weights, x, route_weights, ids, SiLU(10), functools.partial(reference.silu, limit=10)
    direct = check(*arguments, reduction="ordered")
    monkeypatch.setenv("FLYDSL_DISABLE", "direct_order")
    assert torch.equal(check(*arguments, reduction="ordered"), direct)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_direct_order_keeps_those_bits_under_graph_replay(dtype, monkeypatch):
    with torch.device("cuda"):
        experts = prepare_experts(**checkpoint("mxfp4", 256, 4096, 512))
        x = torch.randn(1, 4096).to(dtype)
        routes = routing(1, 256, 6)
        outs = []
        sorts = []
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for disabled in ("", "direct_order"):
                monkeypatch.setenv("FLYDSL_DISABLE", disabled)
                outs.append(fused_moe(x, experts, *routes, activation=SiLU(10)))
                sorts.append(fly.explain(fused_moe, x, experts, *routes, activation=SiLU(10))[0].variants["sort"])
        assert sorts == ["none", "1"]
        for _ in range(65):
            before = outs[0].clone()
            for held, new in zip((x, *routes), (torch.randn(1, 4096), *routing(1, 256, 6))):
                held.copy_(new)
            graph.replay()
            assert torch.equal(*outs) and not torch.equal(outs[0], before)


def test_no_tokens(device):
    x = torch.empty(0, 256, device=device).bfloat16()
    routes = [part.to(device) for part in routing(0)]
    assert fused_moe(x, prepared(checkpoint("bf16"), device), *routes, activation="silu").shape == (0, 256)


@pytest.mark.parametrize(("block_size", "reduction"), [(32, "atomic"), case(256, "ordered", sweep_unless_on=[])])
def test_prepared_routing(device, block_size, reduction):
    weights = checkpoint("mxfp4", 3)
    x = torch.randn(12, 256).bfloat16()
    route_weights, ids = routing(12)
    mask = torch.tensor([1, 0, 1, 0, 1]).int()
    live = torch.tensor([9]).int()
    given = [tensor.to(device) for tensor in (ids, route_weights, mask, live)]
    sorting = kernels.moe_sorting(*given[:2], 5, 256, torch.bfloat16, block_size, *given[2:])
    local = torch.where(torch.arange(12)[:, None] < 9, torch.tensor([0, -1, 1, -1, 2])[ids], -1)
    options = {"sorting": sorting, "block_size": block_size, "reduction": reduction}
    check(prepared(weights, device), weights, x, route_weights, ids, local=local, **options)


def test_routing_sorted_for_fewer_tokens_is_refused():
    route_weights, ids = routing(40)
    sorting = kernels.moe_sorting(ids[:3], route_weights[:3], 5, 256, torch.bfloat16, 8)
    given = torch.randn(40, 256).bfloat16(), prepared(checkpoint("mxfp4"), "cpu"), route_weights, ids
    with pytest.raises(ValueError, match="too few for 40 tokens"):
        fused_moe(*given, activation="silu", sorting=sorting[:4], block_size=8)
    with pytest.raises(ValueError, match="sorting was made for 3 tokens, as its moe_buf shows, but x has 4"):
        fused_moe(given[0][:4], given[1], route_weights[:4], ids[:4], activation="silu", sorting=sorting, block_size=8)


def sorted_by(sorter, tokens, topk, block_size, device="cpu"):
    """The weights, the ids and their sorting, for five experts."""
    logits = torch.randn(tokens, 5, device=device)
    route_weights, ids, *sorting = kernels.moe_route_sort(logits, topk=topk, block_size=block_size)
    if sorter == "moe_sorting":
        sorting = kernels.moe_sorting(ids, route_weights, 5, 64, torch.bfloat16, block_size)[:4]
    return route_weights, ids, sorting


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


@pytest.mark.parametrize("sorter", ["moe_sorting", "moe_route_sort"])
@pytest.mark.parametrize(
    ("tokens", "topk", "message"),
    [(3, 1, "2 routes of each token, but topk_ids has 1"), (2, 2, "3 tokens, but x has 2"), (4, 2, "but x has 4")],
)
def test_a_sorting_for_other_ids_is_refused(sorter, tokens, topk, message):
    experts = prepare_experts(**checkpoint("bf16", 5, 64, 32))
    sorting = sorted_by(sorter, 3, 2, 16)[2]
    x = torch.randn(tokens, 64).bfloat16()
    with pytest.raises(ValueError, match=message):
        fused_moe(x, experts, *routing(tokens, 5, topk), activation="silu", sorting=sorting, block_size=16)


def test_another_block_size_that_gives_as_many_blocks_is_refused():
    experts = prepare_experts(**checkpoint("bf16", 5, 64, 32))
    route_weights, ids, sorting = sorted_by("moe_sorting", 3, 2, 16)
    call = functools.partial(fused_moe, torch.randn(3, 64).bfloat16(), experts, route_weights, ids, activation="silu")
    with pytest.raises(ValueError, match="made with block_size=16, but the call says 15"):
        call(sorting=sorting, block_size=15)
    with pytest.raises(ValueError, match="84 rows, so it was not made for 3 tokens of 2 routes each"):
        call(sorting=copies(sorting), block_size=15)


def test_a_compiled_graph_refuses_a_sorting_for_other_ids():
    experts = prepare_experts(**checkpoint("bf16", 5, 64, 32))

    def layer(x, route_weights, ids):
        sorting = kernels.moe_sorting(ids, route_weights, 5, 64, torch.bfloat16, 16)
        return fused_moe(
            x, experts, route_weights[:, :1], ids[:, :1], activation="silu", sorting=sorting, block_size=16
        )

    with pytest.raises(ValueError, match="2 routes of each token"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(1, 64).bfloat16(), *routing(1))


@pytest.mark.parametrize(
    ("sorter", "tokens"),
    [case("moe_sorting", 1, sweep_unless_on=["gfx950"]), case("moe_route_sort", 9, sweep_unless_on=[])],
)
def test_a_copied_sorting_serves_its_own_ids_and_gives_nan_for_fewer(device, sorter, tokens):
    weights = checkpoint("bf16", 5, 64, 32)
    experts = prepared(weights, device)
    x = torch.randn(tokens, 64).bfloat16()
    route_weights, ids, sorting = sorted_by(sorter, tokens, 2, 16, device)
    options = {"sorting": copies(sorting), "block_size": 16}
    check(experts, weights, x, route_weights.cpu(), ids.cpu(), **options)
    out = fused_moe(x.to(device), experts, route_weights[:, :1], ids[:, :1], activation="silu", **options)
    assert out.isnan().all()


def test_misaligned_scales_are_named():
    experts = prepared(checkpoint("mxfp4"), "cpu")
    shifted = torch.empty(experts.w2_scale.numel() + 1, dtype=torch.uint8)[1:].view(experts.w2_scale.shape)
    experts = PreparedExperts(**experts.tensors() | {"w2_scale": shifted}, layout=experts.layout)
    with pytest.raises(ValueError, match="w2_scale must start at a multiple of 16 bytes"):
        fused_moe(torch.randn(4, 256).bfloat16(), experts, *routing(4), activation="silu")


@pytest.mark.sweep_unless_on("gfx950")
def test_inputs_inside_out_are_found_by_their_addresses(device):
    weights = checkpoint("mxfp4")
    x = torch.randn(2, 256).bfloat16()
    route_weights, ids = routing(2)
    expected = reference.moe(x, route_weights, ids, reference.silu, **weights)
    experts = prepared(weights, device)
    options = {"activation": "silu", "reduction": "atomic"}
    out = torch.cat([x[:1], x]).to(device)[1:]
    fused_moe(torch.from_dlpack(out), experts, route_weights.to(device), ids.to(device), out=out, **options)
    assert relative_error(out, expected) < 8e-3
    inside = out.view(torch.float32)[:, :2].copy_(route_weights)
    fused_moe(x.to(device), experts, inside, ids.to(device), out=out, **options)
    assert relative_error(out, expected) < 8e-3


@pytest.mark.parametrize("layout", [case(SEPARATED, sweep_unless_on=[]), case(INTERLEAVED, sweep_unless_on=["gfx950"])])
@pytest.mark.parametrize("tokens", [1, 12])
def test_aiters_tensors_are_adopted_without_a_copy(device, layout, tokens):
    weights = checkpoint("mxfp4", 20, 384)
    interleave = layout == INTERLEAVED
    w1, w2, w1_scale, w2_scale = (weights[name].to(device) for name in ("w1", "w2", "w1_scale", "w2_scale"))
    tensors = (
        kernels.shuffle_weight_a16w4(w1, 16, interleave),
        kernels.shuffle_weight_a16w4(w2),
        kernels.shuffle_scale_a16w4(w1_scale.flatten(0, 1), 20, interleave),
        kernels.e8m0_shuffle(w2_scale.flatten(0, 1)),
    )
    experts = PreparedExperts(*tensors, layout=layout)
    assert [(t.data_ptr(), len(t)) for t in experts.tensors().values()] == [(t.data_ptr(), 20) for t in tensors]
    check(experts, weights, torch.randn(tokens, 384).bfloat16(), *routing(tokens, 20))


def test_repacking_in_place(monkeypatch):
    monkeypatch.setattr(repacking, "_CHUNK_BYTES", 70_000)
    weights = checkpoint("mxfp4")
    expected = {name: reference.layout_w(weights[name].view(torch.uint8)) for name in ("w1", "w2")}
    experts = prepare_experts(**weights, inplace=True)
    for name, tensor in expected.items():
        assert getattr(experts, name).data_ptr() == weights[name].data_ptr()
        assert torch.equal(weights[name].view(torch.uint8), tensor)
    with pytest.raises(ValueError, match="w1 is already preshuffled"):
        prepare_experts(**weights, inplace=True)


@pytest.mark.sweep_unless_on("gfx950")
def test_the_golden_layer(device, golden):
    data = {name: to_device(tensor, device) for name, tensor in golden("moe_a16w4").items()}
    scales = [data[f"{name}_scale"].view(*data[name].shape[:2], -1) for name in ("w1", "w2")]
    experts = prepare_experts(data["w1"], data["w2"], *scales)
    out = fused_moe(data["x_bf16"], experts, data["topk_weights"], data["topk_ids"], activation="situ")
    assert relative_error(out, data["out_bf16"].double()) < 5e-3


def test_the_golden_activations(device, golden):
    data = golden("activations")
    beta, linear_beta, limit = data["alt_params"].tolist()
    cases = {"situv2_k3": SiTU(), "situv2_alt": SiTU(beta, linear_beta), "swiglu": SwiGLU()}
    for name, function in (cases | {"silu": SiLU(), "silu_clamped": SiLU(limit)}).items():
        inputs = data["gate_bf16"].float(), data["up_bf16"].float()
        torch.testing.assert_close(
            run(function, *inputs, like=inputs[0], device=device), data[name], rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize("name", ["blk128_e4m3fn", "blk128_e4m3fnuz", "mxfp8"])
def test_the_golden_quantisations(any_device, golden, name):
    def quantized(x):
        if name == "mxfp8":
            return fp8.quantize_mx(x, fly.f8e4m3fn, "fit")
        return fp8.quantize_blocks(x.reshape(-1, 128), getattr(fly, name.replace("blk128_", "f8")))

    data = golden("quant")
    for index, expected in enumerate((data[name.replace("mxfp8", "mxfp8_e4m3fn")], data[f"{name}_scale"])):
        kind = fly.f32 if expected.is_floating_point() else fly.u8

        def part(x, index=index, kind=kind, shape=tuple(expected.shape)):
            return quantized(x)[index].view(kind).reshape(shape)

        assert torch.equal(run(part, data["x_bf16"], like=expected, device=any_device), expected)


@pytest.mark.parametrize("form", ["mxfp4", "fp8"])
def test_under_torch_compile(form):
    experts = prepared(checkpoint(form, *COMMON), "cpu")
    x = torch.randn(12, 384).bfloat16()
    routes = routing(12, 3)

    def layer(x, route_weights, ids):
        return fused_moe(x * 2, experts, route_weights, ids, activation=SiTU(2, 9), reduction="ordered") + 1

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, *routes), layer(x, *routes))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["mxfp4", "fp8", "bf16"])
def test_a_graph_follows_its_inputs(form):
    weights = checkpoint(form)
    x = torch.randn(40, 256).bfloat16().cuda()
    routes = [part.cuda() for part in routing(40)]
    experts = prepared(weights, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fused_moe(x, experts, *routes, activation="silu")
    for _ in range(3):
        inputs = torch.randn(40, 256).bfloat16(), *routing(40)
        for held, new in zip((x, *routes), inputs):
            held.copy_(new)
        graph.replay()
        assert relative_error(
            out, reference.moe(*inputs, reference.silu, **weights, fp8=FP8 if form == "fp8" else None)
        ) < fp8_tolerance(out.device)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("mxfp4", lambda w: {"w1": w["w1"].float()}, "w1 must have one of the types"),
        ("mxfp4", lambda w: {"w2": w["w2"].view(FP8)}, "w2 must be torch.float4"),
        ("mxfp4", lambda w: {"w1_scale": None}, "mxfp4 experts need w1_scale"),
        ("mxfp4", lambda w: {"w2_scale": w["w2_scale"].float()}, "w2_scale must be torch.float8_e8m0fnu"),
        ("mxfp4", lambda w: {"w2": w["w2"].transpose(1, 2)}, r"w2 must have shape \(5, 256, 64\)"),
        ("mxfp4", lambda w: {"w1": w["w1"][:, :, :8]}, "multiples of 32"),
        ("mxfp4", lambda w: {"w1_bias": torch.zeros(5, 128)}, r"w1_bias must have shape \(5, 256\)"),
        ("mxfp4", lambda w: {"w2_scale": w["w2_scale"].to("meta")}, "w2_scale is on meta"),
        ("fp8", lambda w: {"w1": w["w1"][:, :127]}, r"w1 must be \[experts, 2 \* inner, width\]"),
        ("fp8", lambda w: {"w1_scale": w["w1_scale"][:, 0, 0]}, r"w1_scale must have shape \(5, 2, 2\)"),
        ("fp8", lambda w: {"alternating": True}, "alternating rows cannot be FP8"),
        ("bf16", lambda w: {"w1_scale": torch.ones(5)}, "w1_scale must be None for bf16"),
    ],
)
def test_wrong_weights_are_refused_by_name_and_left_alone(form, change, message):
    weights = checkpoint(form)
    before = weights["w1"].view(torch.uint8).clone()
    with pytest.raises((TypeError, ValueError), match=message):
        prepare_experts(**weights | change(weights), inplace=True)
    assert torch.equal(weights["w1"].view(torch.uint8), before)


def test_a_layout_is_never_guessed():
    weights = checkpoint("mxfp4")
    tensors = prepare_experts(**weights).tensors()
    with pytest.raises(TypeError, match="layout"):
        PreparedExperts(**tensors)
    with pytest.raises(ValueError, match=r"layout must be .* got 'plain'"):
        PreparedExperts(**tensors, layout="plain")
    with pytest.raises(ValueError, match="w1 is marked as 'gate_up_interleaved"):
        PreparedExperts(**tensors | {"w1": kernels.shuffle_weight_a16w4(weights["w1"], 16, True)}, layout=SEPARATED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4, 256)}, "x must be torch.bfloat16"),
        ({"x": torch.zeros(4, 128).bfloat16()}, r"x must have shape \[tokens, 256\]"),
        ({"experts": torch.zeros(3)}, "experts must come from prepare_experts"),
        ({"topk_ids": torch.zeros(4, 2)}, "topk_ids must be torch.int32 or torch.int64"),
        ({"topk_ids": torch.zeros(4, 3).int()}, "topk_ids must have shape"),
        ({"activation": "mish"}, "activation must be 'silu'"),
        ({"activation": torch.relu}, "activation must be a name"),
        ({"activation": type("ReLU", (kernels.SiLU,), {})()}, "ReLU2 value, got ReLU"),
        ({"out": torch.zeros(4, 256)}, "out must be torch.bfloat16"),
        ({"expert_map": torch.zeros(5)}, "expert_map must be torch.int32"),
        ({"reduction": "fast"}, "reduction must be"),
        ({"block_size": 32}, "block_size describes `sorting`"),
        ({"sorting": [torch.zeros(64).int()] * 4, "block_size": 32}, "its block_size is not 32"),
    ],
)
def test_wrong_arguments_are_refused_by_name(change, message):
    arguments = {"x": torch.zeros(4, 256).bfloat16(), "experts": prepare_experts(**checkpoint("mxfp4"))}
    arguments |= dict(zip(("topk_weights", "topk_ids"), routing(4)), activation="silu")
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe(**arguments | change)


def test_activations_refuse_bad_settings():
    with pytest.raises(ValueError, match="beta must be positive"):
        SiTU(0)
    with pytest.raises(TypeError, match="limit must be a number"):
        SiLU("7")
