"""What the engines' plugins share. `tests/engines/` runs them in the engines."""

import json

import pytest
import torch
from harness import python

import flydsl as fly
from flydsl.cli import main
from flydsl.kernels.integrations import packings, report
from flydsl.kernels.integrations.engines import Engine, Unserved
from flydsl.kernels.integrations.resident import ResidentExperts

EXPERTS, WIDTH, INNER = 2, 96, 64


def test_the_plugins_import_nothing_until_they_are_turned_on(tmp_path):
    script = """
        import sys, flydsl_plugins
        flydsl_plugins.vllm(), flydsl_plugins.sglang()
        print("flydsl" in sys.modules, "torch" in sys.modules)
    """
    assert python(script, tmp_path).stdout == "False False\n"


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("torch.moved:name", "torch.moved:name cannot be found"), ("json:dumps", "json:dumps no longer takes layer")],
)
def test_a_name_that_has_moved_is_reported_with_both_versions(path, complaint):
    with pytest.raises(fly.ToolchainError, match=rf"does not fit torch 2\.\S+: {complaint}.* tested with 1\.0\. Wait"):
        Engine("torch", tested="1.0", remedy="Wait").find(path, takes="obj layer")


def test_one_line_says_what_became_of_each_layer():
    outcomes = [report.Outcome(f"layers.{number}.experts", "fp8", is_routed=True) for number in (0, 1, 2, 4)]
    outcomes.append(report.Outcome("layers.3.experts", refusal="it is odd"))
    assert report.summary(outcomes, "vLLM") == (
        "flydsl runs 4 of 5 MoE layers. layers.{0-2,4}.experts: fp8 experts and routing; "
        "layers.3.experts: left to vLLM, as it is odd"
    )


def words(*shape):
    return torch.randint(-(2**31), 2**31, (EXPERTS, *shape), dtype=torch.int32)


def nibbles(*shape):
    return torch.randint(0, 256, (EXPERTS, *shape), dtype=torch.uint8)


def powers(*shape):
    return 2.0 ** torch.randint(-8, 0, (EXPERTS, *shape))


# Each has a packing, and the tensors that an engine has for a matrix of n rows and a depth of k.
STORED = {
    "awq": (
        packings.AWQ,
        lambda n, k: {"qweight": words(k, n // 8), "scales": powers(k // 32, n), "qzeros": words(k // 32, n // 8)},
    ),
    "transposed": (
        packings.TRANSPOSED_INT4,
        lambda n, k: {"qweight": words(k // 8, n), "scales": powers(k // 32, n), "qzeros": words(k // 32, n // 8)},
    ),
    "paired": (
        packings.PAIRED_ZEROS,
        lambda n, k: {"qweight": nibbles(n, k // 2), "scales": powers(n, k // 32), "qzeros": nibbles(n // 2, k // 32)},
    ),
    "wide scales": (packings.PLAIN, lambda n, k: {"weight": nibbles(n, k // 2), "weight_scale": powers(n, k // 32)}),
    "padded scales": (
        packings.PLAIN,
        lambda n, k: {"weight": nibbles(n, k // 2), "weight_scale": nibbles(n, k // 32), "bias": powers(n)},
    ),
}


def layer_of(stored):
    layer = torch.nn.Module()
    for prefix, shape in {"w13": (2 * INNER, WIDTH), "w2": (WIDTH, INNER)}.items():
        for name, tensor in stored(*shape).items():
            layer.register_parameter(f"{prefix}_{name}", torch.nn.Parameter(tensor, requires_grad=False))
    return layer


@pytest.mark.parametrize("form", STORED)
def test_repacking_can_be_undone_and_redone_at_the_same_addresses(form):
    packing, stored = STORED[form]
    layer = layer_of(stored)
    loaded = {name: each.clone() for name, each in layer.state_dict().items()}
    weights = next(layer.parameters()).data_ptr()
    resident = ResidentExperts(layer, packing, gated=True, alternating=form == "padded scales")
    resident.prepare(layer)
    assert resident.experts.w1.data_ptr() == weights
    prepared = {name: each.view(torch.uint8).clone() for name, each in resident.experts.tensors().items()}

    resident.restore(layer)
    torch.testing.assert_close(dict(layer.state_dict()), loaded, rtol=0, atol=0)
    resident.prepare(layer)
    for name, each in resident.experts.tensors().items():
        assert torch.equal(each.view(torch.uint8), prepared[name])


def test_a_parameter_that_would_be_ignored_is_refused():
    layer = layer_of(lambda n, k: {"weight": powers(n, k).bfloat16(), "pre_quant_scale": powers(k)})
    with pytest.raises(Unserved, match="no use for the parameter w13_pre_quant_scale"):
        ResidentExperts(layer, packings.PLAIN, gated=True, alternating=False)


@pytest.mark.parametrize(
    ("changes", "fields", "complaint"),
    [
        ({"num_experts": None}, "", "it is not that of a model with experts"),
        ({}, "ep=3", "ep=3 must divide its 4 experts"),
        ({}, "engine=other", "engine must be one of vllm, sglang"),
        ({"hidden_act": "mish"}, "", "do not have the activation 'mish'"),
        ({"quantization_config": {"quant_method": "gguf"}}, "", "do not have the format of quant_method='gguf'"),
    ],
)
def test_a_configuration_that_cannot_be_built_says_why(changes, fields, complaint, tmp_path, capsys):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "moe_intermediate_size": 32}
    (path := tmp_path / "my config.json").write_text(json.dumps(sizes | changes))
    assert main(["build", f"{path} {fields}", "--target", "sm_90", "-o", str(tmp_path / "bundle.zip")]) == 1
    assert complaint in capsys.readouterr().err
