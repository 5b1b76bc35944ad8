"""The shipped rows, the variants that `fused_moe` gets, and the tuning commands that need no GPU."""

import itertools
from pathlib import Path

import pytest
import torch

import flydsl as fly
from flydsl import cli, kernels
from flydsl.kernels.experts import tuning as moe_tuning
from flydsl.kernels.experts.dispatch import run_experts
from flydsl.runtime.tuning import checks
from flydsl.runtime.tuning.dispatch import OPERATORS, Arguments
from flydsl.runtime.tuning.spelling import shape_of
from flydsl.runtime.tuning.trial import Trial
from flydsl.runtime.tuning.variants import Admission, Key

SHAPE = "dtype=bfloat16 experts=256 inner=768 topk=8 weights=fp8 width=3072"
SHIPPED = sorted((Path(kernels.__file__).parent / "tables").glob("*.csv"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_row_is_measured_valid_and_reached(path):
    rows, problems = checks.check_table(path)
    assert rows and not problems
    for row in rows:
        assert row.us and row.fallback_us and row.tag and "H100" in row.device
        decision = OPERATORS[row.operator].decide(row.device, row.key)
        assert decision.source == f"the exact row: {row.place}" and decision.variants == row.variants


def test_the_models_have_rows_on_hopper_and_the_heuristic_on_amd():
    for fields, counts in (shape for shapes in moe_tuning.MODELS.values() for shape in shapes):
        for tokens in counts:
            hopper, amd = (
                run_experts.decide("", Key(target, shape_of(fields), tokens)) for target in ("sm_90", "gfx950")
            )
            assert hopper.source.startswith("the exact row") and amd.source == "the heuristic"
    assert len(moe_tuning.MODELS["minimax_m2.5"][0][1]) == 28


def test_the_shipped_rows_serve_only_their_own_shapes():
    fields = dict(moe_tuning.MODELS["kimi_k3"][0][0])
    own, other = (Key("sm_90", shape_of(fields | {"inner": inner}), 3) for inner in (384, 3072))
    assert run_experts.decide("", own).source.startswith("the nearest token count")
    assert run_experts.decide("", other).source == "the heuristic"


@pytest.mark.sweep
@pytest.mark.parametrize("more", [{"parts": 1}, {"batch": 8}])
def test_the_tuners_reference_knows_experts_with_no_gate_and_batches(device, more):
    fields = {"experts": 4, "topk": 1, "width": 192, "inner": 64, "weights": "fp8", "dtype": "bfloat16", **more}
    trial = Trial(run_experts, device, [Arguments(moe_tuning.example(device, 12, **fields)[0], {})])
    admission = Admission(run_experts.stages, Key(fly.target_of(device), shape_of(fields), 12))
    assert trial.error(run_experts.fallback(admission)) < 0.02


@pytest.mark.sampled
@pytest.mark.parametrize("weights", ["mxfp4", "nvfp4", "int4", "fp8", "bf16"])
def test_the_tuners_reference_agrees_with_the_kernels_on_both_sides_of_a_switch(device, weights):
    fields = {"experts": 8, "topk": 2, "width": 128, "inner": 128, "weights": weights, "dtype": "bfloat16"}
    trial = Trial(run_experts, device, [Arguments(moe_tuning.example(device, 2, **fields)[0], {})])
    admission = Admission(run_experts.stages, Key(fly.target_of(device), shape_of(fields), 2))
    for sort in ("none", "8"):
        assert trial.error(next(admission.completions({"sort": sort}, run_experts.heuristic))) < 0.02


@pytest.mark.parametrize("target", ["sm_70", "sm_80", "sm_90", "gfx942", "gfx950"])
def test_every_call_of_fused_moe_has_a_variant(target):
    layers = [(1, 1, 128, 128), (8, 2, 16384, 6144), (2048, 127, 384, 128), (256, 33, 8192, 128)]
    types = [("mxfp4", "bfloat16"), ("mxfp4", "float16"), ("fp8", "bfloat16"), ("bf16", "bfloat16")]
    types += [("nvfp4", "bfloat16"), ("int4", "float16"), ("f16", "float16")]
    calls = [(tokens, {}) for tokens in (1, 7, 300, 1 << 20)] + [
        (9, {"block_size": size}) for size in (1, 7, 160, 251, 256)
    ]
    for layer, (weights, dtype), (tokens, given_block) in itertools.product(layers, types, calls):
        fields = dict(zip(("experts", "topk", "width", "inner"), layer), weights=weights, dtype=dtype, **given_block)
        assert len(run_experts.fallback(Admission(run_experts.stages, Key(target, shape_of(fields), tokens)))) == 4


def test_fused_moe_explains_itself_and_rolls_back(monkeypatch, capsys):
    w1 = torch.zeros(64, 64, 32, dtype=torch.uint8)
    w2 = torch.zeros(64, 64, 16, dtype=torch.uint8)
    experts = kernels.prepare_experts(w1, w2, w1[..., :2], w2[..., :1])

    def decision():
        inputs = torch.zeros(1, 64).bfloat16(), experts, torch.zeros(1, 2), torch.zeros(1, 2).int()
        return fly.explain(kernels.fused_moe, *inputs, activation="silu")[0]

    assert decision().variants["sort"] == "none"
    direct = decision().variants
    monkeypatch.setenv("FLYDSL_DISABLE", "direct_order")
    assert decision().variants == {**direct, "sort": "1"}
    monkeypatch.setenv("FLYDSL_DISABLE", "direct_experts,atomic_reduction")
    assert (decision().variants["sort"], decision().variants["reduction"]) in (("8", "ordered"), ("16", "ordered"))
    assert "FLYDSL_DISABLE names direct_experts" in str(decision())
    monkeypatch.delenv("FLYDSL_DISABLE")
    assert cli.main(["explain", "fused_moe", "--shape", SHAPE, "--tokens", "16", "--target", "gfx942"]) == 0
    assert (
        "from the heuristic" in (out := capsys.readouterr().out) and "not sort=given: the routes are not already" in out
    )


def test_aiters_tables_are_lists_of_shapes(golden_folder, capsys):
    assert cli.main(["tune", "--list", "--shapes", str(golden_folder / "aiter-csv" / "kimik3_fp4_tuned_fmoe.csv")]) == 0
    assert "tokens=16 dtype=bfloat16 experts=896 inner=384 topk=16 weights=mxfp4 width=3584" in capsys.readouterr().out
    assert cli.main(["tune", "--list", "--shapes", str(golden_folder / "aiter-csv" / "tuned_fmoe.csv")]) == 0
    out, err = capsys.readouterr()
    assert "weights=fp8" in out and "weights=bf16" in out and "quantisation 'per_token'" in err
    assert len(set(out.splitlines())) == len(out.splitlines())


def test_a_row_of_aiters_with_no_routes_is_skipped_with_a_word(tmp_path, capsys):
    row = "{},256,128,8,{},torch.bfloat16,torch.bfloat16,QuantType.No\n"
    header = "token,model_dim,inter_dim,expert,topk,dtype,q_dtype_w,q_type\n"
    (tmp_path / "aiter.csv").write_text(header + row.format(1, -1) + row.format(2, "-1.0") + row.format(4, 2) + "End")
    assert cli.main(["tune", "--list", "--shapes", str(tmp_path / "aiter.csv")]) == 0
    out, err = capsys.readouterr()
    assert out == "flydsl::fused_moe tokens=4 dtype=bfloat16 experts=8 inner=128 topk=2 weights=bf16 width=256\n"
    assert err == "skipping 2 rows: fused_moe has no shape with topk=-1\nskipping 1 row: no sizes are given\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "--model", "llama"], "there is no model 'llama': there are"),
        (["tune", "--shape", "width=8"], "--shape needs an operator and --tokens"),
        (["tune", "moe_route_sort", "--shape", "", "--tokens", "1"], "needs an `example` and a `reference`"),
        (["tune", "--shapes", "absent.csv"], "absent.csv: cannot be read"),
        (["explain", "fused_moe", "--shape", "width=8"], "has the fields dtype, experts"),
        (
            ["explain", "fused_moe", "--shape", SHAPE.replace("fp8", "int8")],
            "weights must be one of mxfp4, nvfp4, int4, fp8, bf16, f16, got int8",
        ),
        (["explain", "fused_moe", "--shape", SHAPE.replace("fp8 width=3072", "int4 width=48")], "multiples of 32"),
        (["explain", "fused_moe", "--shape", SHAPE.replace("bfloat16", "f16").replace("fp8", "bf16")], "only bfloat16"),
        (["explain", "fused_moe", "--shape", SHAPE.replace("256", "256.5")], "experts must be a whole number"),
        (["explain", "mine", "--import", "absent"], "cannot import absent"),
    ],
)
def test_a_wrong_command_says_why(arguments, message, capsys):
    assert cli.main(arguments) == 1 and message in capsys.readouterr().err


def test_token_counts_may_be_ranges(capsys):
    assert cli.main(["tune", "--list", "--model", "kimi_k3", "--tokens", "5-7,3,6", "fused_moe"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == [f"tokens={n}" for n in (3, 5, 6, 7)]
