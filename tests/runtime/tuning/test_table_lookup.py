"""Which rows of a user's tables reach a call, however they are spelled, and what is said of the others."""

import pytest
import torch

import flydsl as fly
from flydsl import cli
from flydsl.kernels.experts.dispatch import run_experts
from flydsl.runtime.tuning import dispatch, tables
from flydsl.runtime.tuning.spelling import shape_of
from flydsl.runtime.tuning.variants import Key

HEADER = "version,operator,device,target,shape,tokens,variants,us,tag\n"
FIELDS = {"dtype": "bfloat16", "experts": 256, "inner": 768, "topk": 8, "weights": "bf16", "width": 3072}
SHAPE = " ".join(f"{name}={value}" for name, value in FIELDS.items())
ROW = f"1,flydsl::fused_moe,GPU,sm_90,{SHAPE},3,sort=8 gate_up=n64k64s4w4 down=n128k64s4w4 reduction=ordered,9.5,x\n"
OTHER_ROW = ROW.replace(",3,", ",64,")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_TABLES", str(tmp_path))
    return tmp_path


def source(tokens=3):
    return run_experts.decide("GPU", Key("sm_90", shape_of(FIELDS), tokens)).source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("flydsl::", ""),
        ("flydsl::fused_moe", "Fused_MoE"),
        ("dtype=bfloat16", "DTYPE = BF16"),
        ("dtype=bfloat16", "dtype=torch.bf16"),
        ("weights=bf16", "weights=torch.bfloat16"),
        ("experts=256", "experts=256.0"),
        ("sm_90", "SM_90"),
        (",3,", ",1-4,"),
        (",3,", ',"1,3, 128-1000000",'),
        ("sort=8", "SORT=8.0"),
    ],
)
def test_a_row_may_be_spelled_as_on_the_command_line(folder, capsys, old, new):
    (folder / "MINE.CSV").write_text(HEADER + ROW.replace(old, new))
    assert source() == f"the exact row: {folder}/MINE.CSV:2"
    assert cli.main(["tables", "check", str(folder / "MINE.CSV")]) == 0
    command = ["explain", "flydsl::fused_moe", "--target", "sm_90", "--tokens", "3", "--shape", SHAPE]
    assert cli.main([word.replace(old, new) for word in command]) == 0
    assert "MINE.CSV:2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fused_moe", "moe", "operator: there is no 'flydsl::moe'"),
        ("flydsl::", "fldsl::", "operator: there is no 'fldsl::fused_moe'"),
        (ROW, "Total,,,,,,,9.5,\n", "version: this line has neither a version nor variants"),
        ("sm_90", "sm_121", "target: it must be one of"),
        (" topk=8", "", "shape: a shape of flydsl::fused_moe has the fields"),
        ("topk=8", "topk=8 heads=2", "shape: a shape of flydsl::fused_moe has the fields"),
        ("experts=256", "experts=2.560", "shape: experts must be a whole number"),
        ("weights=bf16", "weights=int8", "shape: weights must be one of"),
        ("sort=8", "sort=9", "variants: sort=9: there is no such variant"),
        ("sort=8 ", "", "variants: the stages are"),
    ],
)
def test_a_row_that_cannot_apply_costs_one_warning_and_no_other_row(folder, old, new, message):
    (folder / "mine.csv").write_text(HEADER + ROW.replace(old, new) + OTHER_ROW)
    with pytest.warns(RuntimeWarning, match=f"mine.csv:2:.*{message}"):
        assert source(64) == f"the exact row: {folder}/mine.csv:3"
    assert "nearest token count, 64" in source(3)


@pytest.mark.parametrize(("stored", "target"), [("sm_80", "sm_86"), ("sm_80", "sm_89"), ("sm_90", "sm_120")])
def test_a_users_row_serves_the_cards_that_ran_its_target(tmp_path, monkeypatch, stored, target):
    key = Key(target, shape_of(FIELDS), 3)
    assert run_experts.decide("GPU", key).source == "the heuristic"
    (tmp_path / "mine.csv").write_text(HEADER + ROW.replace("sm_90", stored))
    monkeypatch.setenv("FLYDSL_TABLES", str(tmp_path / "mine.csv"))
    assert run_experts.decide("GPU", key).source.startswith("the exact row") and run_experts.has_row("GPU", key)


def test_a_second_spelling_of_a_key_is_passed_over(folder):
    (folder / "mine.csv").write_text(HEADER + ROW + ROW.replace("bfloat16", "bf16"))
    with pytest.warns(RuntimeWarning, match="mine.csv:3: tokens: line 2 has the same"):
        assert source().endswith("mine.csv:2")


def test_another_programs_rows_are_named_only_by_explain(folder, capsys):
    (folder / "mine.csv").write_text(HEADER + "1,theirs::norm,GPU,sm_90,,1,n=1\n" + ROW)
    assert cli.main(["explain", "fused_moe", "--shape", SHAPE]) == 0
    assert "rows for theirs::norm" in capsys.readouterr().err


def test_without_an_example_a_call_tells_the_fields(folder, monkeypatch):
    monkeypatch.setitem(dispatch.OPERATORS, "test::plain", None)

    def key(x):
        return {"dtype": x.dtype, "Rows": len(x), "causal": True, "scale": 2.0}

    plain = fly.autotune("test::plain", stages={"n": [1, 2]}, key=key, tune_on_first_call=False)(lambda x, n: None)
    shapes = "dtype=f32 rows=4.0 causal=TRUE scale=2.0", "dtype=f32 row=4 causal=true scale=2.0"
    (folder / "mine.csv").write_text(HEADER + "".join(f"1,plain,emulator,sm_90,{shape},1,n=2\n" for shape in shapes))
    with pytest.warns(RuntimeWarning, match="mine.csv:3: shape: a call of test::plain has the fields"):
        (decision,) = fly.explain(plain, torch.zeros(4))
    assert decision.source == f"the exact row: {folder}/mine.csv:2"


@pytest.mark.parametrize("text", ["n/a,x", "9 µs,x", "#DIV/0!,x", "9.5,two, words"])
def test_text_in_an_optional_column_costs_no_row(folder, text):
    (folder / "mine.csv").write_text(HEADER + ROW.replace("9.5,x", text))
    assert source().endswith("mine.csv:2")


def test_other_files_in_a_folder_cost_no_row(folder):
    (folder / "mine.csv").write_text(HEADER + ROW)
    for name, data in {"._mine.csv": b"\0\5\x16\7\xff", "empty.csv": b"", "blank.csv": b"\xef\xbb\xbf\r\n"}.items():
        (folder / name).write_bytes(data)
    (folder / "notes.csv").write_text("name,age\n")
    with pytest.warns(RuntimeWarning, match="notes.csv:1:1: the header lacks") as caught:
        assert source().endswith("mine.csv:2")
    assert len(caught) == 1


def test_a_new_row_replaces_another_spelling_of_its_key_and_overrides_a_range(folder):
    short = ROW.replace("flydsl::", "").replace("bfloat16", "bf16")
    (folder / "mine.csv").write_text(HEADER + short.replace(",3,", ",1-8,") + short)
    variants = tables.read_table(folder / "mine.csv")[0].variants
    for tokens in (3, 5):
        key = Key("sm_90", shape_of(FIELDS), tokens)
        tables.write_row(folder / "mine.csv", tables.Row("flydsl::fused_moe", "GPU", key, variants))
    assert [source(tokens)[-1] for tokens in (1, 3, 5, 8)] == ["2", "3", "4", "2"]
    assert "nearest token count, 8" in source(9)
