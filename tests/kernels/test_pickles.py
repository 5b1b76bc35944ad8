"""What version 0.1.0 wrote with `torch.save` still loads, although the classes have moved since."""

import dataclasses
from pathlib import Path

import pytest
import torch
from harness import relative_error
from references import layer as layer_reference

from flydsl import kernels


@pytest.fixture
def saved():
    return torch.load(Path(__file__).with_name("data") / "pickled_by_0_1_0.pt", weights_only=False)


def test_each_object_gets_todays_class(saved):
    assert type(saved["experts"]) is kernels.PreparedExperts and saved["experts"].format == "mxfp4"
    assert type(saved["layer"]) is kernels.KimiK3MoE and type(saved["layer"].config) is kernels.KimiK3MoEConfig
    assert type(saved["request"]) is kernels.KimiK3MXFP4ExpertRequest
    assert saved["request"].w13_layout is kernels.KimiK3MXFP4W13Layout.GATE_UP_SEPARATED_PRESHUFFLED
    assert saved["mode"] == kernels.kimi_k3_mxfp4_expert_mode()
    assert saved["dispatch"] is kernels.KimiK3RouteSortDispatch.UNSUPPORTED
    assert saved["activation"] == kernels.SiTU()


def test_a_result_still_finds_its_routing(saved):
    fields = dataclasses.asdict(saved["result"])
    assert fields["sorted_expert_ids"].tolist() == list(range(528, 544))
    assert fields["num_valid_ids"].tolist() == [544, 545]


def test_the_layer_runs_and_its_checkpoint_is_repacked_to_the_same_bytes(saved):
    layer = saved["layer"]
    inputs = torch.randn(2, 3, layer.config.hidden_dim).bfloat16()
    assert relative_error(layer(*inputs), layer_reference.layer(layer.config, saved["checkpoint"], *inputs)) < 8e-3

    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    fresh = kernels.KimiK3MoE(layer.config)
    for each in (layer, fresh):
        each.load_state_dict(saved["checkpoint"])
        assert each.state_dict().keys() == before.keys()
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)
