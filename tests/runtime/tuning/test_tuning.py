"""The tuner, dispatch and the command line. On the CPU, times come from a list instead of a clock."""

import concurrent.futures
import dataclasses
import inspect
import linecache
import os
import subprocess
import sys
import textwrap
import types
from unittest import mock

import pytest
import torch

import flydsl as fly
from flydsl import cli
from flydsl.cli import tune
from flydsl.runtime import settings
from flydsl.runtime.tuning import catalogue, dispatch, sheets, tables, trial

HEADER = "version,operator,device,target,shape,tokens,variants,us,fallback_us,error,tag\n"


@fly.kernel
def add_scaled(x, out, factor: fly.Constexpr, n: fly.Constexpr[int]):
    assert n != 13, "13 does not compile"
    columns = fly.block_id(1) * n + fly.arange(n)
    fly.atomic_add(out, (fly.block_id(0), columns), x[fly.block_id(0), columns] * factor)


def add_twice(x, out):
    out += 2 * x


def example(device, tokens, *, width):
    return [(torch.randn(tokens, width, device=device), torch.zeros(tokens, width, device=device))]


def define(calls, **options):
    sizes = [64, 13, 32, fly.Variant("128", 128, refuse=lambda call: "too wide" if call.width < 128 else None)]
    factors = [fly.Variant("right", 2.0), fly.Variant("wrong", 2.1), fly.Variant("also", 2, fast_path="integer")]

    @fly.autotune(
        "test::add",
        stages={"n": sizes, "factor": factors},
        key=lambda x, out: {"tokens": len(x), "width": x.shape[1]},
        **{
            "reference": add_twice,
            "outputs": ["out"],
            "example": example,
            "models": {"toy": [({"width": 96}, [1, 2, 4])]},
        }
        | options,
    )
    def add(x, out, *, n, factor):
        calls.append((n, factor))
        add_scaled[len(x), fly.cdiv(x.shape[1], n)](x, out, factor, n)

    return add


@pytest.fixture
def table(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("FLYDSL_TABLES", str(tmp_path / "tuned.csv"))
    catalogue.forget()
    yield tmp_path / "tuned.csv"
    dispatch.OPERATORS.pop("test::add", None)


@pytest.fixture
def timed(monkeypatch, table):
    """The candidates that get timed. The wrong one would be the fastest."""

    def microseconds(self, names, replays):
        seen.append(names)
        return int(names["n"]) / 32 + {"right": 2, "wrong": 0, "also": 1}[names["factor"]]

    seen = []
    monkeypatch.setattr(trial.Trial, "microseconds", microseconds)
    monkeypatch.setattr("flydsl.runtime.tuning.copies._MAX_COPIES", 2)
    monkeypatch.setattr(dispatch, "can_time", lambda device: True)
    monkeypatch.setattr(dispatch, "is_capturing", lambda device: False)
    monkeypatch.setattr(tune, "gpu", lambda: torch.device("cpu"))
    return seen


def test_the_first_call_tunes_without_leaking_and_a_fast_wrong_kernel_never_wins(timed, table):
    calls = []
    x = torch.randn(3, 96)
    out = torch.ones(3, 96)
    add = define(calls)
    state = torch.get_rng_state()
    add(x, out)
    assert torch.equal(out, 1 + 2 * x) and calls[-1] == (32, 2) and torch.equal(torch.get_rng_state(), state)
    assert all(names["factor"] != "wrong" and names["n"] in ("32", "64") for names in timed)
    (row,) = tables.read_table(table)
    assert (row.variants, row.us, row.fallback_us) == ({"n": "32", "factor": "also"}, 2, 4)
    count = len(timed)
    define(calls)(x, out)  # as another process would
    assert len(timed) == count and calls[-1] == (32, 2)


def test_a_kernel_that_skips_one_row_of_many_is_wrong_even_if_the_output_was_right(timed):
    @fly.autotune(
        "test::add",
        stages={"n": [32, 64], "factor": [fly.Variant("right", 1)]},
        key=lambda x, out: {},
        reference=lambda x, out: out.copy_(x),
        outputs=["out"],
    )
    def copy(x, out, *, n, factor):
        out[n == 32 :] = x[n == 32 :]

    x = torch.randn(20000, 8)
    copy(x, x.clone())
    assert {names["n"] for names in timed} == {"64"}


def test_an_output_that_cannot_be_copied_is_refused_before_it_is_touched(timed):
    holder = types.SimpleNamespace(tensor=torch.zeros(3, 96))
    with pytest.raises(TypeError, match="the output out must be a tensor"):
        define([], reference=lambda x, out: out.tensor.add_(x))(torch.ones(3, 96), holder)
    assert not holder.tensor.any()


def test_nothing_is_tuned_during_capture_but_a_later_call_tunes(timed, monkeypatch, table):
    calls = []
    x = torch.randn(3, 96)
    add = define(calls)
    monkeypatch.setattr(dispatch, "is_capturing", lambda device: True)
    add(x, torch.zeros_like(x))
    assert calls == [(64, 2.0)] and not table.exists()
    monkeypatch.setattr(dispatch, "is_capturing", lambda device: False)
    add(x, torch.zeros_like(x))
    assert calls[-1] == (32, 2)


def test_no_right_candidate_is_an_error_and_an_unwritable_table_a_warning(timed, monkeypatch, tmp_path):
    x = torch.randn(3, 96)
    out = torch.zeros(3, 96)
    with pytest.raises(ValueError, match=r"no candidate ran and matched .* its error is"):
        define([], reference=lambda x, out: out.add_(x))(x, out)
    assert not out.any()
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLYDSL_TABLES", str(tmp_path / "file" / "tuned.csv"))
    monkeypatch.setattr(catalogue, "_unsaved", [])
    with pytest.warns(RuntimeWarning, match="set FLYDSL_TABLES to a writable file"):
        define(calls := [])(x, out)
    assert calls[-1] == (32, 2)


def run_interrupted(command, timed, after):
    """The command's exit status, when it is interrupted after so many timings."""

    def microseconds(self, names, replays):
        if len(timed) == after:
            raise KeyboardInterrupt
        return usual(self, names, replays)

    usual = trial.Trial.microseconds
    with mock.patch.object(trial.Trial, "microseconds", microseconds):
        return cli.main(command)


def test_the_command_reports_failures_and_resumes_with_nothing_lost(timed, table, capsys):
    define([])
    assert run_interrupted(["tune", "--model", "toy"], timed, after=10) == 130
    assert [row.key.tokens for row in tables.read_table(table)] == [1]
    assert cli.main(["tune", "--model", "toy"]) == 0
    assert len(timed) == 3 * (4 + 4)  # each right candidate once, and the finalists again
    out, err = capsys.readouterr()
    assert "[1/3] test::add tokens=1 width=96: already in the table" in out
    assert "[3/3] test::add tokens=4 width=96: n=32 factor=also, 2.00 µs, fallback 4.00 µs" in out
    assert "13 does not compile" in err and "passing over n=64 factor=wrong: its error is" in err
    assert cli.main(["tables", "check", str(table)]) == 0
    assert cli.main(["tune", "test::add", "--shape", "width=96", "--tokens", "2", "--again", "--tag", "=1+1"]) == 0
    assert [row.tag for row in tables.read_table(table)] == ["toy", "=1+1", "toy"] and ",'=1+1" in table.read_text()


def test_an_edit_discards_what_an_interrupted_search_found(timed, monkeypatch):
    define([])
    command = ["tune", "test::add", "--shape", "width=96", "--tokens", "2"]
    assert run_interrupted(command, timed, after=2) == 130
    edited = [*linecache.getlines(__file__), "# an edit\n"]
    monkeypatch.setitem(linecache.cache, __file__, (0, None, edited, __file__))
    assert cli.main(command) == 0
    assert len(timed) == 2 + (4 + 4)


def write(table, *rows):
    table.write_text(HEADER + "".join(f"1,test::add,{row}\n" for row in rows))
    catalogue.forget()


def decide(add, tokens, width):
    (decision,) = fly.explain(add, torch.zeros(tokens, width), torch.zeros(tokens, width))
    return decision


def test_lookup_takes_the_exact_row_then_tokens_then_shape_then_the_heuristic(table, monkeypatch):
    add = define([], heuristic=lambda stage, call: "32" if stage == "n" else None)
    write(
        table,
        "emulator,sm_90,width=256,3,n=128 factor=also",
        "emulator,sm_90,width=256,24,n=64 factor=also",
        "emulator,sm_90,width=4096,3,n=64 factor=right",
        "emulator,sm_80,width=96,3,n=32 factor=wrong",
    )
    assert "the exact row" in decide(add, 3, 256).source and decide(add, 24, 256).variants["n"] == "64"
    assert decide(add, 8, 256).variants["n"] == "128" and "nearest token count, 24" in decide(add, 9, 256).source
    near = decide(add, 3, 96)
    assert near.variants == {"n": "64", "factor": "also"} and "nearest shape, tokens=24 width=256" in near.source
    assert "tuned.csv:2, as n=128: too wide" in str(near) and "not n=128: too wide" in str(near)
    monkeypatch.setenv("FLYDSL_DISABLE", "integer")
    assert decide(add, 3, 256).variants == {"n": "128", "factor": "right"}
    assert decide(add, 3, 256).passed_over["factor"]["also"] == "FLYDSL_DISABLE names integer"
    monkeypatch.setenv("FLYDSL_DISABLE", "tuning_tables")
    assert (decide(add, 3, 256).source, decide(add, 3, 256).variants["n"]) == ("the heuristic", "32")


def test_a_users_row_overrides_a_shipped_one_and_a_caller_overrides_both(table, tmp_path):
    write(tmp_path / "shipped.csv", "GPU,sm_90,width=96,3,n=32 factor=right", "GPU,sm_90,width=96,9,n=32 factor=right")
    write(table, "gpu,sm_90,width=96,3,n=64 factor=also")
    add = define(calls := [], table=tmp_path / "shipped.csv")
    x = torch.zeros(9, 96)
    add(x[:3], x[:3])
    add(x, x)
    add(x[:3], x[:3], n="32")
    assert calls == [(64, 2), (32, 2.0), (32, 2)]
    with pytest.raises(ValueError, match=r"no variant of n serves this call .*128: too wide"):
        add(x, x, n="128")
    with pytest.raises(ValueError, match="n must be one of 64, 13, 32, 128"):
        add(x, x, n="7")


def test_explaining_launches_nothing(table):
    x = torch.ones(2, 96)
    out = torch.zeros(2, 96)
    assert len(fly.explain(define([]), x, out)) == 1 and not out.any()


def test_what_must_always_run_does_so_while_explaining(table):
    add = define([])
    x, kept, out = torch.ones(3, 2, 96)

    def both():
        with fly.always_run():
            add(x, kept)
        add(x, out)

    assert len(fly.explain(both)) == 1 and (kept == 3).all() and (out == 1).all()


def test_a_broken_or_absent_table_is_named(table, monkeypatch):
    add = define([])
    x = torch.zeros(2, 96)
    write(table, "gpu,sm_90,width=96,many,n=64 factor=also")
    with pytest.raises(ValueError, match=r"tuned.csv:2:6: tokens: expected a positive whole number"):
        add(x, x)
    monkeypatch.setenv("FLYDSL_TABLES", os.pathsep.join(["new.csv", "absent.csv"]))
    with pytest.raises(ValueError, match=r"absent\.csv: cannot be read"):
        add(x, x)


def test_mistakes_in_a_definition():
    with pytest.raises(TypeError, match="needs a `reference`, or else tune_on_first_call=False"):
        fly.autotune("test::bad", stages={"n": [1]}, key=dict)(lambda n: None)
    with pytest.raises(TypeError, match="has no parameter 'n'"):
        fly.autotune("test::bad", stages={"n": [1]}, key=dict)(add_twice)
    with pytest.raises(TypeError, match="takes a function that launches kernels"):
        fly.autotune("test::bad", stages={"n": [1]}, key=dict)(add_scaled)
    with pytest.raises(ValueError, match="each with a name of its own"):
        fly.autotune("test::bad", stages={"n": [1, 1]}, key=dict)


@pytest.mark.gpu
def test_on_a_gpu_the_first_call_equals_the_second_and_capture_does_not_tune(table):
    add = define([])
    x = torch.randn(64, 4096, device="cuda")
    graph = torch.cuda.CUDAGraph()
    first, second, third = torch.ones(3, 64, 4096, device="cuda")
    with torch.cuda.graph(graph):
        add(x, third)
    assert not table.exists()
    add(x, first)
    add(x, second)
    graph.replay()
    assert all(torch.equal(out, 1 + 2 * x) for out in (first, second, third))
    (row,) = tables.read_table(table)
    assert row.variants["factor"] != "wrong" and 0 < row.us <= row.fallback_us


@pytest.mark.gpu
def test_the_command_survives_a_candidate_that_faults(table, tmp_path):
    source = """
        import torch, flydsl as fly

        @fly.kernel
        def fill(out, offset: fly.Constexpr[int]):
            fly.store(out, fly.block_id(0) + offset + fly.arange(1), 1.0, check=False)

        @fly.autotune("mine::fill", stages={"offset": [fly.Variant("far", -(1 << 28)), 0]},
                      key=lambda out: {"tokens": len(out)}, reference=lambda out: out.fill_(1), outputs=["out"],
                      example=lambda device, tokens: [(torch.zeros(tokens, device=device),)])
        def run(out, *, offset):
            fill[len(out)](out, offset)
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "flydsl", "tune", "mine::fill", "--import", "mine.py"]
    command += ["--shape", "", "--tokens", "8"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "going on in a new process" in done.stderr, done.stderr
    assert tables.read_table(table)[0].variants == {"offset": "0"}


@pytest.mark.parametrize("x", [torch.zeros(3, 96), torch.full((3, 96), torch.nan), torch.zeros(0, 96)])
def test_data_that_would_hide_a_wrong_kernel_puts_tuning_off(timed, table, x):
    add = define([])
    add(x, torch.zeros_like(x))
    assert not timed and not table.exists()
    add(torch.randn(3, 96), torch.zeros(3, 96))
    assert [row.variants["factor"] for row in tables.read_table(table)] == ["also"]


def test_an_integer_output_that_already_holds_the_answer_puts_tuning_off(timed):
    options = {"key": lambda x, out: {}, "reference": lambda x, out: out.copy_(x), "outputs": ["out"]}

    @fly.autotune("test::add", stages={"n": [64, 32], "factor": [fly.Variant("right", 1)]}, **options)
    def copy(x, out, *, n, factor):
        out[:n] = x[:n]

    x = torch.arange(64)
    copy(x, x.clone())
    assert not timed
    copy(x, torch.zeros_like(x))
    assert {names["n"] for names in timed} == {"64"}


def test_a_plain_value_forces_its_variant(table):
    define(calls := [])(torch.randn(1, 96), torch.zeros(1, 96), n=32)
    assert calls == [(32, 2.0)]


def test_a_row_without_times_is_listed_and_rewriting_keeps_the_tables_mode(table, capsys):
    define([])
    table.write_text(HEADER + "1,test::add,emulator,sm_90,width=96,3,n=32 factor=right,,,,\n")
    table.chmod(0o664)
    assert cli.main(["tables", "check", str(table)]) == 0 and "1 valid row" in capsys.readouterr().out
    (row,) = tables.read_table(table)
    tables.write_row(table, row)
    with pytest.raises(ValueError, match="a table cannot hold tokens=0"):
        tables.write_row(table, dataclasses.replace(row, key=dataclasses.replace(row.key, tokens=0)))
    assert tables.read_table(table) == [row] and table.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize(("scratch", "winner"), [((), "64"), (["x"], "32")])
def test_a_candidate_that_overwrites_its_input_loses_and_spoils_no_other(timed, table, scratch, winner):
    references = []
    options = {"key": lambda x, out: {}, "outputs": ["out"], "scratch": scratch}
    options["reference"] = lambda x, out: references.append(out.copy_(x))

    @fly.autotune("test::add", stages={"n": [32, 64], "factor": [fly.Variant("right", 1)]}, **options)
    def copy(x, out, *, n, factor):
        out.copy_(x)
        x *= n / 64

    copy(torch.randn(4, 8), torch.zeros(4, 8))
    assert "64" in {names["n"] for names in timed} and tables.read_table(table)[0].variants["n"] == winner
    assert len(references) == 1


def test_threads_that_meet_a_new_key_together_tune_once(timed):
    add = define([])
    x = torch.randn(3, 96)
    outs = torch.zeros(3, 3, 96)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda out: add(x, out), outs))
    assert len(timed) == 4 + 4 and (outs == 2 * x).all()


def test_a_table_that_cannot_be_written_costs_the_command_no_measurement(timed, table, monkeypatch, capsys):
    def full(path, data):
        raise OSError(28, "No space left on device", str(path))

    define([])
    command = ["tune", "test::add", "--shape", "width=96", "--tokens", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(sheets, "replace_file", full)
        assert cli.main(command) == 1 and "No space left" in capsys.readouterr().err
    assert cli.main(command) == 0 and len(timed) == 4 + 4 + 4  # only the finalists again


def test_a_field_that_only_some_calls_have(timed, table, capsys):
    define([], example=lambda device, tokens, *, width, block=None: example(device, tokens, width=width))
    for shape, status in (("width=96", 0), ("width=96 block=8", 0), ("block=8", 1)):
        assert cli.main(["tune", "test::add", "--shape", shape, "--tokens", "2"]) == status
    assert "has the fields width, optionally block" in capsys.readouterr().err
    assert len(tables.read_table(table)) == 2 and cli.main(["tables", "check", str(table)]) == 0


def test_a_name_that_rolls_nothing_back_costs_a_warning(table, monkeypatch):
    add = define([])
    x = torch.zeros(2, 96)
    monkeypatch.setenv("FLYDSL_DISABLE", "integer,WGMMA,direct_expert")
    with pytest.warns(RuntimeWarning, match="names direct_expert, which rolls nothing back: .* direct_experts"):
        add(x, x)
    shipped = [operator for name, operator in dispatch.OPERATORS.items() if name.startswith("flydsl::")]
    names = {v.fast_path for operator in shipped for stage in operator.stages.values() for v in stage.values()}
    assert all(f'"{name}"' in inspect.getsource(settings) for name in names - {None})


def test_the_first_call_of_an_op_tunes(timed, table):
    add = define([])
    op = fly.op("test::tuned", "(x: f32[M, N], mut out: f32[M, N]) -> ()")(lambda x, out: add(x, out))
    x = torch.randn(3, 96)
    out = torch.zeros(3, 96)
    op(x, out)
    assert torch.equal(out, 2 * x) and [row.variants["n"] for row in tables.read_table(table)] == ["32"]


def test_names_are_any_identifiers(timed, table, monkeypatch, capsys):
    def example(device, tokens, *, N: int, Größe: bool):
        assert Größe is False
        return [(torch.randn(tokens, N), torch.zeros(tokens, N))]

    fast = fly.Variant("Fast", 2, refuse=lambda call: None if call.N > 8 else "narrow", fast_path="MyPath")

    @fly.autotune(
        "Test::Add",
        stages={"BLOCK_M": [64, 32], "_Factor": [fly.Variant("Plain", 2.0), fast]},
        key=lambda x, out: {"tokens": len(x), "N": x.shape[1], "Größe": False},
        reference=add_twice,
        outputs=["out"],
        example=example,
    )
    def add(x, out, *, BLOCK_M, _Factor):
        out += _Factor * x

    def microseconds(self, names, replays):
        return int(names["BLOCK_M"]) + (names["_Factor"] == "Plain")

    monkeypatch.setattr(trial.Trial, "microseconds", microseconds)
    monkeypatch.setitem(dispatch.OPERATORS, "Test::Add", dispatch.OPERATORS.pop("Test::Add"))
    add(torch.randn(3, 96), torch.zeros(3, 96))
    assert "Test::Add,emulator,sm_90,Größe=false N=96,3,BLOCK_M=32 _Factor=Fast," in table.read_text()
    assert decide(add, 3, 96).variants == {"BLOCK_M": "32", "_Factor": "Fast"}
    assert cli.main(["tune", "add", "--shape", "n=96 größe=FALSE", "--tokens", "3,5"]) == 0
    assert cli.main(["tables", "check", str(table)]) == 0
    monkeypatch.setenv("FLYDSL_DISABLE", "MyPath")
    assert cli.main(["explain", "test::add", "--shape", "N=96 Größe=False", "--tokens", "3"]) == 0
    out = capsys.readouterr().out
    assert "tokens=3 Größe=false N=96: already in the table" in out and "2 valid rows" in out
    assert "gets BLOCK_M=32 _Factor=Plain" in out and "FLYDSL_DISABLE names MyPath" in out
    with pytest.raises(ValueError, match="the stages n and N differ only in case"):
        fly.autotune("test::bad", stages={"n": [1], "N": [1]}, key=dict)
