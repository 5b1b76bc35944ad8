import math

import pytest
import torch
from references.sorting import assert_sorted

from flydsl import kernels

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

SCORINGS = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
    "sqrtsoftplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)).sqrt(),
}


def route(device, logits, bias=None, operator=kernels.moe_route, **options):
    return [out.cpu() for out in operator(logits.to(device), None if bias is None else bias.to(device), **options)]


def assert_routed(weights, ids, logits, bias, topk, scoring="sigmoid", groups=1, topk_groups=1, **weighing):
    scores = SCORINGS[scoring](logits.double())
    members = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    worth = members.sort(descending=True).values[..., : 1 if bias is None else 2].sum(-1)
    losers = worth.sort(descending=True, stable=True).indices[:, topk_groups:]
    merit = members.scatter(1, losers[..., None].expand(-1, -1, members.shape[2]), -math.inf).flatten(1)
    best = merit.sort(descending=True, stable=True)
    assert weights.dtype == torch.float32 and ids.dtype == torch.int32
    assert_distinct(ids, logits.shape[1])
    if bias is None:
        assert torch.equal(ids.long(), best.indices[:, :topk])
    # Rounding may swap experts whose biased scores are very close.
    torch.testing.assert_close(merit.gather(1, ids.long()), best.values[:, :topk], rtol=1e-6, atol=1e-7)
    picked = scores.gather(1, ids.long())
    expected = picked / picked.sum(1, keepdim=True) if weighing.get("renormalize", True) else picked
    torch.testing.assert_close(weights.double(), expected * weighing.get("scale", 1), rtol=1e-5, atol=0)


def assert_distinct(ids, experts):
    assert ((ids >= 0) & (ids < experts)).all() and (ids.sort().values.diff() > 0).all()


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize(
    ("experts", "dtype", "bias_dtype", "options"),
    [
        (896, torch.float32, torch.bfloat16, {"topk": 16}),
        (256, torch.bfloat16, torch.float32, {"topk": 8, "groups": 8, "topk_groups": 4, "scale": 2.5}),
        (160, torch.float16, None, {"topk": 6, "scoring": "softmax", "groups": 8, "topk_groups": 3}),
        (1024, torch.bfloat16, None, {"topk": 10, "scoring": "softmax", "renormalize": False}),
        (385, torch.float32, torch.float16, {"topk": 6, "scoring": "sqrtsoftplus", "scale": 1.5}),
        (60, torch.float32, torch.float32, {"topk": 40, "scoring": "softmax", "renormalize": False}),
        (6, torch.float32, torch.float32, {"topk": 2, "groups": 6, "topk_groups": 2}),
        (1, torch.float16, None, {"topk": 1}),
    ],
)
def test_matches_float64(device, experts, dtype, bias_dtype, options):
    logits = (torch.randn(37, experts) * 2).to(dtype)
    bias = bias_dtype and (torch.randn(experts) / 10 - 1).to(bias_dtype)  # negative merits must beat excluded groups
    assert_routed(*route(device, logits, bias, **options), logits, bias, **options)


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [0, 1, 2, 1024, 1025])
def test_takes_strided_inputs_at_every_threshold(device, tokens):
    logits = torch.randn(40, tokens, device=device).T
    bias = torch.randn(80, device=device)[::2]
    assert_routed(*route(device, logits, bias, topk=4), logits.cpu(), bias.cpu(), topk=4)


def test_sqrt_softplus_is_accurate_far_from_zero(device):
    logits = torch.linspace(-40, 60, 96).view(3, 32)
    options = {"topk": 32, "scoring": "sqrtsoftplus", "renormalize": False}
    assert_routed(*route(device, logits, **options), logits, None, **options)


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("case", ["k3", "deepseek", "norenorm", "sqrtsoftplus", "softmax"])
def test_matches_aiter(device, golden, case):
    data = {key.partition("_")[2]: value for key, value in golden("topk").items() if key.startswith(f"{case}_")}
    topk, groups, topk_groups, renormalize = data["params"].tolist()
    options = {"topk": topk, "groups": groups, "topk_groups": topk_groups, "renormalize": bool(renormalize)}
    options |= {"scoring": case if case in SCORINGS else "sigmoid", "scale": float(data.get("route_scale", 1))}
    weights, ids = route(device, data["logits"], data["bias_bf16"], **options)
    assert torch.equal(ids, data["ids"])
    torch.testing.assert_close(weights, data["weights"], rtol=2e-6, atol=1e-7)


def test_ties_go_to_the_lowest_id_and_nan_comes_last(any_device):
    logits = torch.zeros(6, 896)
    logits[1, 100:892:12] = 1
    logits[2:4] = math.nan
    logits[4] = math.inf
    logits[5] = -math.inf
    logits[3, [800, 5, 895, 40]] = torch.tensor([1, 1, math.inf, -math.inf])
    logits[5, 30] = 1
    weights, ids = route(any_device, logits, torch.zeros(896).bfloat16(), topk=16)
    first = range(16)
    expected = first, range(100, 292, 12), first, [895, 5, 800, 40, *range(5), *range(6, 13)], first, [30, *range(15)]
    assert ids.tolist() == [list(row) for row in expected]
    assert weights.sum(1).tolist() == pytest.approx([1, 1, 0, 1, 1, 1]) and not weights[3, 3:].any()


@pytest.mark.sweep_unless_on("sm_90")
def test_equal_groups_go_to_the_lowest(device):
    logits = torch.zeros(3, 256)
    logits[1, 200] = 1
    logits[2, 40:] = math.nan
    _, ids = route(device, logits.bfloat16(), torch.zeros(256), topk=40, groups=8, topk_groups=2)
    assert ids.tolist() == [[*range(40)], [200, *range(32), *range(192, 199)], [*range(40)]]


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize(("scoring", "topk"), [("sigmoid", 8), ("softmax", 8), ("sqrtsoftplus", 17)])
def test_any_bits_give_distinct_ids_and_finite_weights(device, topk, scoring):
    special = torch.tensor([math.nan, math.inf, -math.inf])
    bits = torch.randint(-(2**31), 2**31, (40, 72)).int().view(torch.float32)
    bits = torch.where(torch.rand(bits.shape) < 0.3, special[torch.randint(3, bits.shape)], bits)
    bits[:3] = special[:, None]
    weights, ids = route(device, bits[:-1], bits[-1], topk=topk, scoring=scoring, groups=4, topk_groups=2)
    assert_distinct(ids, 72)
    assert ((weights >= 0) & (weights <= 1)).all()


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("operator", [kernels.moe_route, pytest.param(kernels.moe_route_sort, marks=pytest.mark.sweep)])
def test_extreme_logits_give_finite_weights(device, operator, scoring, renormalize):
    """The bias picks the first four experts, however small their scores."""
    logits = torch.zeros(4, 16)
    logits[:, :4] = torch.tensor([-3e38, -90, -87, 3e38])[:, None]
    bias = (torch.arange(16) < 4) * 10.0
    options = {"scoring": scoring, "renormalize": renormalize, "groups": 2, "scale": 1e30}
    weights, ids, *_ = route(device, logits, bias, operator, topk=4, **options)
    assert ids.tolist() == [[0, 1, 2, 3]] * 4
    assert weights.isfinite().all() and not weights[0].any()
    if renormalize:
        assert weights[3].tolist() == pytest.approx([2.5e29] * 4)


@pytest.mark.parametrize("tokens", [0, 1, 2, 4, 5])
@pytest.mark.parametrize(
    ("experts", "options"),
    [(896, {"topk": 16}), pytest.param(48, {"topk": 11, "groups": 3, "topk_groups": 2}, marks=pytest.mark.sweep)],
)
def test_routes_and_sorts_together(device, tokens, experts, options):
    logits = torch.randn(tokens, experts)
    bias = (torch.randn(experts) / 20).bfloat16()
    weights, ids, *outputs = route(device, logits, bias, kernels.moe_route_sort, block_size=16, **options)
    assert_routed(weights, ids, logits, bias, **options)
    assert_sorted(outputs, ids, weights, experts, 16)


@pytest.mark.parametrize("operator", [kernels.moe_route, kernels.moe_route_sort])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.zeros(2, 8).double()}, TypeError, "logits must be torch.float32 or"),
        ({"logits": torch.zeros(8)}, ValueError, r"logits must have shape \[tokens, experts\]"),
        ({"logits": torch.zeros(2, 1025)}, ValueError, "experts in logits must be from 1 to 1024"),
        ({"logits": None}, TypeError, "logits must be a torch.Tensor"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias must have shape \[E\] with E = 8"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias is on meta"),
        ({"topk": 0}, ValueError, "topk must be from 1"),
        ({"topk": 2.0}, TypeError, "topk must be an int"),
        ({"topk": 3, "groups": 4}, ValueError, "only 2 experts are eligible"),
        ({"groups": 3}, ValueError, "groups must divide the 8 experts"),
        ({"groups": 2, "topk_groups": 3}, ValueError, "topk_groups must be from 1 to 2"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of 'sigmoid'"),
        ({"scale": "large"}, TypeError, "scale must be float"),
    ],
)
def test_a_refusal_names_its_cause(operator, change, error, message):
    with pytest.raises(error, match=message):
        operator(**{"logits": torch.zeros(2, 8), "topk": 2} | change)


@pytest.mark.sweep_unless_on("sm_90")
def test_compiles_whole_for_any_token_count(device):
    def both(logits, bias):
        return *kernels.moe_route(logits, bias, topk=4), *kernels.moe_route_sort(logits, bias, topk=4, block_size=8)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    bias = torch.nn.Parameter(torch.randn(40, device=device))
    for tokens in (3, 6, 20):
        logits = torch.randn(tokens, 40, device=device)
        outputs = [tensor.cpu() for tensor in compiled(logits, bias)]
        for weights, ids in (outputs[:2], outputs[2:4]):
            assert_routed(weights, ids, logits.cpu(), bias.detach().cpu(), topk=4)
        assert_sorted(outputs[4:], outputs[3], outputs[2], 40, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 256, 4096])
def test_a_graph_replays_with_new_logits(tokens):
    logits = torch.zeros(tokens, 896, device="cuda")
    bias = torch.randn(896, device="cuda") / 20
    kernels.moe_route_sort(logits, bias, topk=16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weights, ids, *outputs = kernels.moe_route_sort(logits, bias, topk=16)
    for _ in range(2):
        logits.normal_()
        graph.replay()
        assert_routed(weights.cpu(), ids.cpu(), logits.cpu(), bias.cpu(), topk=16)
        assert_sorted(outputs, ids, weights, 896, 32)
