"""Each way in which the grouped kernels cut their work, on a card so small that a little work fills it."""

import dataclasses

import pytest
import torch
from harness import relative_error
from moe_harness import check, checkpoint, prepared, routing
from references import kimi_k3 as reference
from references.experts import random_layer, routes as each_route

import flydsl as fly
from flydsl import kernels
from flydsl.kernels.experts import grouped


@pytest.fixture
def cuts(device, monkeypatch):
    """Those of gate_up and of down, once a call has been made."""
    if "wgmma" not in fly.properties(device).features:
        pytest.skip("only wgmma takes tall tiles")
    properties = fly.properties
    monkeypatch.setattr(fly, "properties", lambda where: dataclasses.replace(properties(where), multiprocessors=2))
    cuts_of = grouped.cuts_of
    seen = []

    def noted(*arguments):
        seen[:] = cuts_of(*arguments)
        return seen

    monkeypatch.setattr(grouped, "cuts_of", noted)
    return seen


def check_with_routes(device, weights, counts, dtype=torch.bfloat16):
    """Each expert gets so many tokens."""
    ids = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts)), None].int()
    x = torch.randn(len(ids), weights["w2"].shape[1]).to(dtype)
    check(prepared(weights, device), weights, x, torch.rand(ids.shape) + 0.1, ids, reduction="atomic")


def rows(cut):
    return [height.rows for height in cut.heights]


def test_an_experts_last_tile_is_trimmed_and_its_tokens_are_gathered(device, cuts, monkeypatch):
    monkeypatch.setattr("flydsl.kernels.experts.cuts._LEAST_GATHERED_INNER", 128)
    check_with_routes(device, checkpoint("mxfp4", 5, 128, 128), [48, 49, 80, 81, 97])
    gate_up, down = cuts
    assert rows(gate_up) == rows(down) == [48, 64, 80, 96]
    assert gate_up.is_gathered and gate_up.is_looped


@pytest.mark.sweep
def test_16_bit_tiles_are_trimmed(device, cuts):
    check_with_routes(device, checkpoint("bf16", 5, 256, 128), [64, 96, 112, 128, 128 + 60])
    assert rows(cuts[0]) == [64, 96, 112, 128]


def test_a_narrow_shard_adds_to_its_result_a_slab_at_a_time(device, cuts):
    check_with_routes(device, checkpoint("fp8", 2, 1664, 128), [50, 66])  # the last slab overhangs
    assert cuts[1].slabs == 3


@pytest.mark.sweep
def test_experts_of_many_tiles_make_their_activations_a_slab_at_a_time(device, cuts):
    check_with_routes(device, checkpoint("bf16", 1, 64, 2176), [600])
    assert cuts[0].slabs == 2


@pytest.mark.parametrize("block_size", [pytest.param(15, marks=pytest.mark.sweep), 32])
def test_a_launch_of_its_own_quantises_what_narrow_tiles_make(device, cuts, block_size):
    layer = random_layer("fp8", 3, 256, 192)
    weights, ids = routing(40, 3)
    x = torch.randn(40, 256).bfloat16()
    routes = weights.to(device), ids.to(device)
    sorting = kernels.moe_sorting(*routes[::-1], 3, 256, torch.bfloat16, block_size)
    options = {"activation": "silu", "sorting": sorting, "block_size": block_size}
    out = kernels.fused_moe(x.to(device), prepared(layer.given, device), *routes, **options)
    assert relative_error(out, each_route(layer, x, weights, ids).sum(1)) < 1.5e-2
    assert cuts[0].tiling.columns == 64


@pytest.mark.parametrize("counts", [[3, 0, 2], pytest.param([30, 1, 40], marks=pytest.mark.sweep)])
def test_f16_tokens_meet_mxfp4_as_two_terms(device, cuts, counts):
    weights = checkpoint("mxfp4", 3)
    ids = torch.repeat_interleave(torch.tensor(counts))[:, None].int()
    x = torch.randn(len(ids), 256).half()
    route_weights = torch.ones(ids.shape)
    given = x.to(device), prepared(weights, device), route_weights.to(device), ids.to(device)
    out = kernels.fused_moe(*given, activation="silu")
    assert cuts[0].form.terms == 2
    # One term of bf16 would be ten times as far off.
    assert relative_error(out, reference.moe(x, route_weights, ids, reference.silu, **weights)) < 5e-4
