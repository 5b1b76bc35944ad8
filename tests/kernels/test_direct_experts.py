"""The kernels for a few tokens, on small experts."""

import pytest
import torch
from harness import poisoned, relative_error
from references import kimi_k3 as reference
from references.mxfp4_experts import preshuffled, random_experts, typed

from flydsl import kernels
from flydsl.kernels.experts.direct import DirectPlan, run_direct_experts
from flydsl.kernels.experts.projections import Result, Weights, experts_of
from flydsl.kernels.experts.tilings import Direct
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.routing.routes import Routing


def small_experts(x, ids, weights, plain, device, **plan):
    out = poisoned(x.shape, torch.bfloat16, device)
    experts = experts_of(Weights(*typed(*(part.to(device) for part in preshuffled(plain)))), kernels.SiTU())
    routing = Routing(weights.to(device), ids.to(device))
    run_direct_experts(Tokens(x.to(device)), experts, routing, DirectPlan(**plan), Result(out))
    return out.cpu()


def test_matches_aiter(device, golden):
    data = golden("moe_a16w4")
    plain = data["w1"], data["w1_scale"].view(3, 128, 4), data["w2"], data["w2_scale"].view(3, 128, 2)
    out = small_experts(data["x_bf16"], data["topk_ids"], data["topk_weights"], plain, device)
    assert relative_error(out, data["out_bf16"].double()) < 1e-3


@pytest.mark.sweep_unless_on("sm_90")
def test_padding_routes_add_nothing_and_situ_is_not_clamped(device):
    plain = random_experts(4, 256, 96)
    x = (torch.randn(3, 256) * 30).bfloat16()
    plain[1][0] = plain[3][3] = 0xFF  # what a clamped id would read is NaN
    ids = torch.tensor([[1, 2, 2], [-1, 2, 4], [-1, -1, 2**31 - 1]], dtype=torch.int32)
    weights = torch.where((ids >= 0) & (ids < 4), torch.rand(3, 3), torch.nan)
    out = small_experts(x, ids, weights, plain, device)
    for token, kept in enumerate(([0, 1, 2], [1])):
        expected = reference.experts(x[token], weights[token, kept], *(part[ids[token, kept].long()] for part in plain))
        assert relative_error(out[token], expected) < 4e-3
    assert not out[2].any()


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("bands", [1, 3])
def test_streamed_weights_with_small_and_large_scales(device, bands):
    plain = random_experts(3, 512, 96)
    x = torch.randn(2, 512).bfloat16()
    plain[1][1, ::7, 3] = 129
    plain[3][2, ::5, 1] = 140
    ids = torch.tensor([[1, 0], [2, 1]], dtype=torch.int32)
    weights = torch.rand(2, 2)
    out = small_experts(x, ids, weights, plain, device, gate_up=Direct(0, bands=bands))
    for token in range(2):
        expected = reference.experts(x[token], weights[token], *(part[ids[token].long()] for part in plain))
        assert relative_error(out[token], expected) < 4e-3
