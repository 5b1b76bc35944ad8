import math

import pytest
import torch
from harness import to_device
from references import kimi_k3 as reference

from flydsl import kernels

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def route_sort(logits, bias, device, model_dim=3584):
    outputs = kernels.kimi_k3_b1_route_sort(to_device(logits, device), to_device(bias, device), model_dim=model_dim)
    return [tensor.cpu() for tensor in outputs]


def assert_sorted_consistently(weights, ids, entries, entry_weights, experts, valid, moe_buf):
    assert ids.dtype == entries.dtype == experts.dtype == valid.dtype == torch.int32
    assert len(set(ids[0].tolist())) == 16 and ids.min() >= 0 and ids.max() < 896
    ascending, choices = ids[0].sort()
    expected_entries = torch.full((16, 32), 0x10000001, dtype=torch.int32)
    expected_weights = torch.zeros(16, 32)
    expected_entries[:, 0] = choices << 24
    expected_weights[:, 0] = weights[0, choices]
    assert torch.equal(experts, ascending) and torch.equal(entries, expected_entries.flatten())
    torch.testing.assert_close(entry_weights, expected_weights.flatten(), rtol=0, atol=0, equal_nan=True)
    assert valid.tolist() == [512, 1] and moe_buf.dtype == torch.bfloat16 and not moe_buf.any()


@pytest.mark.parametrize("spread", [0.1, 1, 3])
def test_matches_float64(any_device, spread):
    for _ in range(8):
        logits = torch.randn(1, 896) * spread - 1
        bias = (torch.randn(896) / 20).bfloat16()
        outputs = route_sort(logits, bias, any_device)
        weights, ids = reference.route(logits, bias)
        assert torch.equal(outputs[1].long(), ids)
        torch.testing.assert_close(outputs[0].double(), weights, rtol=2e-6, atol=0)
        assert_sorted_consistently(*outputs)


def test_matches_aiter(device, golden):
    data = golden("topk")
    sorting = golden("moe_sorting")
    for logits, ids, weights in zip(data["k3_logits"], data["k3_ids"], data["k3_weights"]):
        outputs = route_sort(logits[None], data["k3_bias_bf16"], device)
        assert torch.equal(outputs[1][0], ids)
        torch.testing.assert_close(outputs[0][0], weights, rtol=1e-6, atol=1e-7)
    # Logits and a bias that lead to the routing of aiter's sorting example.
    ids = sorting["k3b1_topk_ids"][0].long()
    weights = sorting["k3b1_topk_weights"][0].double()
    logits = torch.zeros(896)
    bias = torch.zeros(896)
    logits[ids] = (weights / 2).logit().float()
    bias[ids] = torch.arange(32.0, 16, -1)
    _, _, entries, entry_weights, experts, valid, _ = route_sort(logits[None], bias.bfloat16(), device)
    assert torch.equal(entries, sorting["k3b1_sorted_ids"]) and torch.equal(experts, sorting["k3b1_sorted_expert_ids"])
    assert torch.equal(valid, sorting["k3b1_num_valid_ids"])
    torch.testing.assert_close(entry_weights, sorting["k3b1_sorted_weights"] / weights.sum().float())


def filled(value, **others):
    logits = torch.full((1, 896), float(value))
    for name, positions in others.items():
        logits[0, positions] = {"one": 1.0, "inf": math.inf}[name]
    return logits


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        (filled(0), range(16)),
        (filled(0, one=list(range(100, 892, 44))), range(100, 804, 44)),
        (filled(math.nan), range(16)),
        (filled(math.nan, one=[800, 5], inf=[895]), [895, 5, 800, 0, 1, 2, 3, 4, *range(6, 14)]),
        (filled(math.inf), range(16)),
        (filled(-math.inf, one=[30]), [30, *range(15)]),
    ],
    ids=["all equal", "18 tied", "all NaN", "mostly NaN", "all inf", "mostly -inf"],
)
def test_ties_go_to_the_lowest_id_and_any_input_gives_distinct_ids(device, logits, expected):
    outputs = route_sort(logits, torch.zeros(896).bfloat16(), device)
    assert outputs[1][0].tolist() == list(expected)
    assert_sorted_consistently(*outputs)


@pytest.mark.parametrize(("logit", "weight"), [(-3e38, 0), (-90, 0), (-87, 1 / 16), (3e38, 1 / 16), (-math.inf, 0)])
def test_weights_stay_finite_when_the_picked_scores_underflow(device, logit, weight):
    outputs = route_sort(filled(logit), torch.zeros(896).bfloat16(), device)
    assert outputs[0][0].tolist() == pytest.approx([weight] * 16)
    assert_sorted_consistently(*outputs)


def test_random_bits_give_distinct_ids(device):
    for _ in range(8):
        logits = torch.randint(-(2**31), 2**31, (1, 896)).int().view(torch.float32)
        bias = torch.randint(-(2**15), 2**15, (896,), dtype=torch.int16).view(torch.bfloat16)
        assert_sorted_consistently(*route_sort(logits, bias, device))


@pytest.mark.parametrize("model_dim", [2, 128, 4102, 7168])
def test_zeroes_a_buffer_of_any_even_width(device, model_dim):
    outputs = route_sort(torch.randn(1, 897)[:, 1:], torch.zeros(896).bfloat16(), device, model_dim)
    assert outputs[6].shape == (1, model_dim)
    assert_sorted_consistently(*outputs)


LOGITS = torch.zeros(1, 896)
BIAS = torch.zeros(896).bfloat16()
K3 = {"num_experts": 896, "topk": 16, "num_expert_group": 1, "topk_group": 1, "block_size_m": 32}


@pytest.mark.parametrize(
    ("logits", "bias", "message"),
    [
        (torch.zeros(2, 896), BIAS, r"logits must have shape \(1, 896\), got \(2, 896\)"),
        (LOGITS, BIAS.float(), "correction_bias must be torch.bfloat16, got torch.float32"),
        (torch.zeros(1, 1792)[:, ::2], BIAS, "logits must be contiguous"),
        (LOGITS, BIAS.to("meta"), "correction_bias is on meta"),
        (LOGITS.to("meta"), BIAS.to("meta"), "no target serves"),
        (LOGITS, None, "correction_bias must be a tensor"),
    ],
)
def test_a_refusal_names_its_rule(logits, bias, message):
    assert not kernels.supports_kimi_k3_b1_route_sort(logits, bias, **K3)
    assert kernels.kimi_k3_route_sort_dispatch(logits, bias, **K3).value == "unsupported"
    with pytest.raises(NotImplementedError, match=message):
        kernels.kimi_k3_b1_route_sort(logits, bias, model_dim=3)


def test_admits_only_kimi_k3s_routing():
    assert kernels.kimi_k3_route_sort_dispatch(LOGITS, BIAS, **K3).value == "flydsl_gfx950_b1"
    assert not any(kernels.supports_kimi_k3_b1_route_sort(LOGITS, BIAS, **K3 | {name: 8}) for name in K3)
    for model_dim in (0, -2, 7):
        with pytest.raises(ValueError, match="model_dim"):
            kernels.kimi_k3_b1_route_sort(LOGITS, BIAS, model_dim=model_dim)


def test_is_a_torch_op(device):
    logits = torch.randn(1, 896, device=device)
    bias = BIAS.to(device)
    torch.library.opcheck(torch.ops.flydsl.kimi_k3_b1_route_sort.default, (logits, bias, 64))
    compiled = torch.compile(kernels.kimi_k3_b1_route_sort, fullgraph=True)
    eager = kernels.kimi_k3_b1_route_sort(logits, bias, model_dim=64)
    assert all(map(torch.equal, compiled(logits, bias, model_dim=64), eager))
