"""What servers hand over, and want back: FP8 tokens, a scale on the output, unsummed routes, and batches."""

import pytest
import torch
from harness import poisoned, relative_error, to_device
from moe_harness import case, prepared
from references import experts as reference
from references.experts import FP8, random_layer

from flydsl.kernels import batched_moe, fused_moe, moe_sorting, prepare_experts

BF16 = torch.bfloat16
EXPERTS = 3
WIDTH = 288
TOLERANCES = {"fp8": 1.5e-2, "mxfp4": 5e-3, "bf16": 5e-3}


def layer_and_experts(form, device="cpu"):
    layer = random_layer(form, EXPERTS, WIDTH, 192)
    return layer, prepared(layer.given, device)


def routing(tokens, experts=EXPERTS):
    return torch.rand(tokens, 2) + 0.1, torch.rand(tokens, experts).topk(2).indices.int()


def fp8_tokens(rows, scale_shape):
    """With scales whose first axes lie together, as DeepEP has them, and the values that they mean."""
    x = (torch.randn(*rows, WIDTH) * 60).to(FP8)
    scales = (torch.rand(scale_shape) + 0.5) / 60
    if scales.ndim > 1:
        scales = scales.mT.contiguous().mT
    return x, scales, x.double() * scales.double().expand(*rows, 3).repeat_interleave(128, -1)[..., :WIDTH]


@pytest.mark.parametrize(
    ("form", "tokens", "scale_shape"),
    [
        case("fp8", 1, (1, 3), sweep_unless_on=["sm_90"]),
        case("fp8", 20, (20, 3), sweep_unless_on=["sm_90", "gfx950"]),
        case("fp8", 20, (20, 1), sweep_unless_on=[]),
        case("mxfp4", 1, (), sweep_unless_on=["gfx950"]),
        case("bf16", 20, (1,), sweep_unless_on=[]),
    ],
)
def test_fp8_tokens_and_a_scale_on_the_output(device, form, tokens, scale_shape):
    layer, experts = layer_and_experts(form, device)
    x, x_scale, meant = fp8_tokens([tokens], scale_shape)
    routes = routing(tokens)
    options = {"activation": "silu", "x_scale": to_device(x_scale, device), "output_scale": 2.5}
    out = fused_moe(x.to(device), experts, *(part.to(device) for part in routes), **options)
    assert out.dtype is BF16
    assert relative_error(out, 2.5 * reference.routes(layer, meant, *routes, dtype=BF16).sum(1)) < TOLERANCES[form]


@pytest.mark.parametrize(
    ("tokens", "is_sorted"),
    [(1, False), case(20, False, sweep_unless_on=["sm_90"]), case(20, True, sweep_unless_on=["gfx950"])],
)
def test_unsummed_routes_are_zeros_where_they_are_dropped(device, tokens, is_sorted):
    layer, experts = layer_and_experts("bf16", device)
    x = torch.randn(tokens, WIDTH).bfloat16()
    weights, ids = routing(tokens)
    ids[0, 1] = -1
    given = x.to(device), experts, weights.to(device), ids.to(device)
    options = (
        {"sorting": moe_sorting(given[3], given[2], EXPERTS, WIDTH, BF16, 8), "block_size": 8} if is_sorted else {}
    )
    out = poisoned((tokens, 2, WIDTH), BF16, device)
    fused_moe(*given, activation="silu", reduction="none", out=out, output_scale=0.5, **options)
    assert relative_error(out, 0.5 * reference.routes(layer, x, weights, ids)) < 5e-3 and not out[0, 1].any()


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [1, 60])
def test_a_rank_may_get_every_route(device, tokens):
    layer, experts = layer_and_experts("fp8", device)
    x = torch.randn(tokens, WIDTH).bfloat16()
    weights, ids = routing(tokens)
    ids[0, 0] = 5
    expert_map = torch.tensor([0, 1, 2, *[-1] * 45]).to(device)
    out = fused_moe(x.to(device), experts, weights.to(device), ids.to(device), activation="silu", expert_map=expert_map)
    assert relative_error(out, reference.routes(layer, x, weights, ids).sum(1)) < TOLERANCES["fp8"]


@pytest.mark.parametrize(
    ("form", "is_fp8"),
    [
        case("fp8", True, sweep_unless_on=["sm_90"]),
        case("fp8", False, sweep_unless_on=["gfx950"]),
        case("mxfp4", True, sweep_unless_on=["sm_90"]),
        case("bf16", False, sweep_unless_on=[]),
    ],
)
@pytest.mark.parametrize("counts", [[19, 0, 99], [-1, 0, 0]])
def test_batches(device, form, is_fp8, counts):
    layer, experts = layer_and_experts(form, device)
    x = meant = torch.randn(EXPERTS, 40, WIDTH).bfloat16()
    options = {"activation": "gelu_tanh", "output_scale": 2, "expected_count": 2}
    if is_fp8:
        x, x_scale, meant = fp8_tokens((EXPERTS, 40), (EXPERTS, 40, 3))
        options["x_scale"] = to_device(x_scale, device)
    x[0, 19:] = torch.nan
    out = poisoned(x.shape, BF16, device)
    assert batched_moe(x.to(device), experts, torch.tensor(counts).int().to(device), out=out, **options) is out
    for expert, count in enumerate(max(count, 0) for count in counts):
        assert out[expert, count:].isnan().all()
        if count:
            expected = 2 * reference.outputs(
                layer, expert, meant[expert, :count], "gelu_tanh", BF16 if is_fp8 else None
            )
            assert relative_error(out[expert, :count], expected) < TOLERANCES[form]


def test_under_torch_compile():
    _, experts = layer_and_experts("fp8")
    x, x_scale, _ = fp8_tokens((EXPERTS, 40), (EXPERTS, 40, 3))
    counts = torch.tensor([1, 1, 1]).int()

    def both(x, x_scale, weights, ids):
        batches = batched_moe(x, experts, counts, activation="gelu_tanh", x_scale=x_scale, expected_count=2)
        routes = fused_moe(x[0, :1], experts, weights, ids, activation="silu", x_scale=x_scale[0, :1], reduction="none")
        return torch.cat([batches[:, 0], routes[0]])

    arguments = x, x_scale, *routing(1)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(*arguments), both(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_scale": None}, "x_scale must be a tensor of torch.float32"),
        ({"x_scale": torch.ones(4, 2)}, r"x_scale must have shape \(4, 3\) for blocks of 128, \(4, 1\) for tokens"),
        ({"x": torch.zeros(4, WIDTH).bfloat16()}, "x_scale must be None unless x is FP8"),
        ({"x": torch.zeros(4, WIDTH).half()}, "x must be torch.bfloat16 for bf16 experts, or FP8"),
        ({"out": torch.zeros(4, WIDTH).half()}, "out must be torch.bfloat16"),
        ({"out": torch.zeros(4, WIDTH).bfloat16(), "reduction": "none"}, r"out must have shape \(4, 2, 288\)"),
        ({"output_scale": torch.ones(())}, "output_scale must be a number"),
    ],
)
def test_wrong_arguments_are_refused_by_name(change, message):
    x, x_scale, _ = fp8_tokens([4], (4, 3))
    weights, ids = routing(4)
    arguments = {"x": x, "experts": layer_and_experts("bf16")[1], "topk_weights": weights, "topk_ids": ids}
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe(**arguments | {"activation": "silu", "x_scale": x_scale} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 4, WIDTH).bfloat16()}, r"x must have shape \[3, tokens, 288\]"),
        ({"counts": torch.zeros(2).int()}, "counts must have shape"),
        ({"counts": [1, 2, 3]}, "counts must be a torch.Tensor"),
        ({"expected_count": 0}, "expected_count must be a positive int"),
        ({"activation": "situ"}, "activation must be SiLU with no limit, GELU or ReLU2 for experts that are not gated"),
    ],
)
def test_wrong_batches_are_refused_by_name(change, message):
    experts = prepare_experts(**random_layer("bf16", EXPERTS, WIDTH, 32, gated=False).given, gated=False)
    arguments = {"x": torch.zeros(3, 4, WIDTH).bfloat16(), "counts": torch.zeros(3).int(), "activation": "relu2"}
    with pytest.raises((TypeError, ValueError), match=message):
        batched_moe(experts=experts, **arguments | change)
