"""`flydsl build`, and launches from its bundles on the mock driver."""

import ctypes
import dataclasses
import importlib
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from harness import python, with_helpers
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
from flydsl import cli
from flydsl.cli import recipes
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import target_named
from flydsl.runtime.bundles import archive, lookup
from flydsl.runtime.calls.arguments import _tensor_kind
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.launch import recording
from flydsl.runtime.tuning.dispatch import OPERATORS

MINE = """
    import torch, flydsl as fly
    FACTOR = 2

    def helper(value):
        return value * FACTOR

    @fly.kernel(dependent_launch=True)
    def scale(x, out, tokens: int, N: fly.Constexpr[int]):
        out[fly.block_id(0), fly.arange(N)] = helper(x[fly.block_id(0), fly.arange(N)]) + tokens

    @fly.kernel
    def checked(x):
        x.reshape(4)[:] = 1.0
        assert x[0] > 0, "not positive"

    @fly.op("mine::scaled", "(x: f32|f16[M, D]) -> (out: x.dtype[M, D])")
    def scaled(x, out):
        scale[len(x)](x, out, len(x), x.shape[1])

    @fly.op("mine::listed", "(xs: list[f32[_, D]]) -> ()")
    def listed(xs): ...

    @fly.autotune("mine::tuned", stages={"threads": [64]}, key=lambda x: {"tokens": len(x)}, tune_on_first_call=False,
                  example=lambda device, tokens, *, width: [(torch.randn(tokens, width, device=device),)])
    def tuned(x, *, threads):
        scale.options(threads=threads)[len(x)](x, x, 1, x.shape[1])

    def warm_up(device, tokens, width=64):
        scaled(torch.empty(tokens, width, device=device))
        checked[1](torch.empty(4, device=device))

    if __name__ == "__main__":
        assert scaled(torch.ones(1, 64)).tolist() == [[3] * 64]
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Imports the user's module afresh, as a new process would."""

    def load(old="", new=""):
        (tmp_path / "mine.py").write_text(textwrap.dedent(MINE).replace(old, new))
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0})
    load()
    yield load
    sys.modules.pop("mine")
    OPERATORS.pop("mine::tuned")


@pytest.fixture
def serve(library, monkeypatch, tmp_path):
    def start(index=1):
        monkeypatch.setenv("FLYDSL_BUNDLES", str(tmp_path / "b.zip"))
        monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
        lookup.opened.cache_clear()
        return stand_in_for_the_cpu(library, monkeypatch, index)

    return start


def build(*subjects, target="sm_90", tokens="1,16"):
    return cli.main(["build", *subjects, "--target", target, "--tokens", tokens, "-o", "b.zip"])


def test_a_bundled_launch_is_the_compiled_one_and_keeps_its_checks(mine, serve, library, monkeypatch, capsys):
    assert build("mine.py:warm_up", target="sm_90,gfx950") == 0
    out, err = capsys.readouterr()
    assert "3 kernels for sm_90, 3 kernels for gfx950" in out and "compiling: 100%" in err
    x = torch.zeros(5, 64)
    out = torch.zeros(5, 64)
    seen = stand_in_for_the_cpu(library, monkeypatch)
    mine().scale[5](x, out, 5, 64)
    compiled = bytes(seen)[:-8]
    ctypes.memset(ctypes.addressof(seen), 0, 64)
    serve()
    monkeypatch.setattr("flydsl.runtime.launch.specialisations.trace", None)
    module = mine("    return value", "    'A new docstring.'\n\n    return   value")
    module.scale[5](x, out, 5, 64)
    assert bytes(seen)[:-8] == compiled and seen.dependent
    with pytest.raises(ValueError, match="x must be contiguous and hold at least 16 bytes"):
        module.checked[1](torch.zeros(0))
    with pytest.raises(ValueError, match="out is written to"):
        module.scale[5](x, out[:1].expand(5, 64), 5, 64)
    module.FACTOR = 3
    with pytest.raises(fly.ToolchainError, match=r"cannot serve mine\.scale on sm_90: its source"):
        module.scale[5](x, out, 5, 64)


@pytest.mark.parametrize(
    ("edit", "x", "message"),
    [
        (
            ("FACTOR = 2", "FACTOR = 3"),
            torch.zeros(2, 64),
            "its source, or a helper or value that it reads, has changed",
        ),
        (("value * FACTOR", "value + FACTOR"), torch.zeros(2, 64), "has changed"),
        (("+ tokens", "- tokens"), torch.zeros(2, 64), "has changed"),
        (("(dependent_launch=True)", ""), torch.zeros(2, 64), "the options are"),
        ((), torch.zeros(2, 32), "not built for this call, in which N is 32, not 64"),
        ((), torch.zeros(2, 64).half(), "x is a 2-D tensor of f16, not a 2-D tensor of f32"),
        ((), torch.zeros(129)[1:].view(2, 64), "x is unaligned, not aligned to 16 bytes"),
        ((), torch.zeros(64, 4).T, r"x is of strides \[1, 4n\], not of strides \[4n, 1\]"),
    ],
)
def test_a_call_that_the_bundle_was_not_built_for_is_refused_by_name(mine, serve, edit, x, message):
    assert build("mine::scaled M=tokens D=64 x=f32", tokens="1") == 0
    seen = serve()
    before = seen.launches
    with pytest.raises(fly.ToolchainError, match=rf"b\.zip cannot serve mine\.scale on sm_90: .*{message}"):
        mine(*edit).scaled(x)
    assert seen.launches == before


def test_a_refusal_does_not_name_strides_of_which_the_entry_only_assumes_less():
    assumed = _tensor_kind("x", torch.zeros(2, 65)[:, :64], {})
    actual = _tensor_kind("x", torch.zeros(2, 64)[:, :63], {})
    assert lookup._describe("x", actual, assumed) == "of sizes [1n, 1n], not of sizes [1n, 4n]"


def test_a_bundled_kernel_is_still_cooperative(mine, serve):
    edit = "dependent_launch=True", "cooperative=True"
    mine(*edit)
    assert build("mine.py:warm_up") == 0
    seen = serve()
    module = mine(*edit)
    x, out = torch.zeros(2, 5, 64)
    module.scale[5](x, out, 5, 64)
    assert seen.cooperative and not seen.dependent
    with pytest.raises(ValueError, match=r"scale is cooperative.* only 70 fit"):
        module.scale[71](x, out, 5, 64)


def test_code_that_assumes_less_serves_but_not_code_that_assumes_more(mine, serve):
    assert build("mine.py:warm_up", tokens="1") == 0
    seen = serve()
    mine().scaled(torch.zeros(16, 64))
    assert seen.geometry[0] == 16
    assert build("mine.py:warm_up", tokens="16") == 0
    serve()
    with pytest.raises(fly.ToolchainError, match="tokens is a multiple of 1, not a multiple of 16"):
        mine().scaled(torch.zeros(3, 64))


def test_code_for_a_huge_tensor_serves_a_small_one_only_if_its_axes_are_short(tmp_path, monkeypatch):
    @fly.kernel
    def is_short(x):
        x[0, 0] = (x.shape[1] < 1 << 27).to(x.dtype)

    def find(x):
        return lookup.find(is_short.__wrapped__, is_short._options, {"x": _tensor_kind("x", x, {})}, target)

    target = target_named("sm_90")
    recorder = recording.Recorder()
    with recorder.recording(target.name):
        is_short[1](recipes.empty("uint8", 1 << 16, 1 << 16))
    entries = recording.compile_entries(list(recorder.noted.values()))
    archive.write(tmp_path / "b.zip", archive.Bundle("", {}, entries))
    monkeypatch.setenv("FLYDSL_BUNDLES", str(tmp_path / "b.zip"))
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    assert find(recipes.empty("uint8", 16, 16))
    with pytest.raises(fly.ToolchainError, match="x is very long in an axis"):
        find(recipes.empty("uint8", 2, 1 << 28))
    with pytest.raises(fly.ToolchainError, match="x is of strides"):
        find(recipes.empty("uint8", 16, 16).T)


def test_other_gpus_and_rollbacks(mine, serve, monkeypatch):
    x = torch.zeros(1, 64)
    assert build("mine.py:warm_up", tokens="1") == 0
    for index, message in ((2, "on sm_89: it was built for sm_90"), (3, "build it with FLYDSL_DISABLE=wgmma")):
        serve(index)
        with pytest.raises(fly.ToolchainError, match=message):
            mine().scaled(x)
    monkeypatch.setenv("FLYDSL_DISABLE", "wgmma")
    assert cli.main(["build", "--rebuild", "b.zip"]) == 0
    monkeypatch.delenv("FLYDSL_DISABLE")
    seen = serve(3)
    assembled = []
    monkeypatch.setattr(
        "flydsl.runtime.drivers.cuda.CudaDriver.assemble", lambda *a: assembled.append(a[1]) or b"\x7fELF"
    )
    mine().scaled(x)
    assert seen.context == 0x3300000003 and ".target sm_90\n" in assembled[0]
    monkeypatch.setenv("FLYDSL_DISABLE", "dependent_launch")
    with pytest.raises(fly.ToolchainError, match="it was built with dependent_launch"):
        mine().scaled(x)


@pytest.mark.parametrize(("built", "runs_as"), [("sm_80", "sm_80"), ("sm_80,sm_89", "sm_89")])
def test_a_card_runs_as_its_former_target_if_the_bundle_has_only_that(mine, serve, built, runs_as):
    assert build("mine.py:warm_up", target=built, tokens="1") == 0
    seen = serve(2)
    mine().scaled(torch.zeros(1, 64))
    assert (fly.target_of("cpu"), seen.context) == (runs_as, 0x3300000002)


def test_a_stale_entry_is_compiled_with_a_warning_where_that_is_allowed_and_one_command_rebuilds(
    mine, serve, monkeypatch
):
    assert build("mine.py", "mine::tuned width=64", "--import", "mine.py") == 0
    first = Path("b.zip").read_bytes()
    assert cli.main(["build", "--rebuild", "b.zip"]) == 0 and Path("b.zip").read_bytes() == first
    mine("+ tokens", "+ tokens + 0")
    with monkeypatch.context() as patch:
        assert cli.main(["build", "--rebuild", "b.zip", "-o", "new.zip"]) == 0
        seen = serve()
        patch.delenv("FLYDSL_RUN_ONLY")
        with pytest.warns(RuntimeWarning, match="has changed since the build.*It is compiled instead"):
            mine("+ tokens", "+ tokens + 0").scaled(torch.zeros(7, 64))
    assert seen.geometry[0] == 7
    monkeypatch.setenv("FLYDSL_BUNDLES", os.pathsep.join(["b.zip", "new.zip"]))
    mine("+ tokens", "+ tokens + 0").tuned(torch.zeros(9, 64))
    assert seen.geometry[:4] == [9, 1, 1, 64]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "there is nothing called 'nothing' to build: there are kimi_k3, "),
        ([], "there is nothing to build"),
        (["fused_moe experts=8"], "fused_moe has the fields experts, topk"),
        (["sparse_mla_decode heads=16 window=8 dtype=half"], "dtype must be one of bfloat16, float16, got half"),
        (["kimi_k3_layer ranks=0"], "ranks must be a positive whole number"),
        (["moe_route experts=8 topk=9"], "for sm_90 and tokens=1 failed: ValueError: topk is 9"),
        (["mine::scaled M=tokens x=f32"], "needs a value for D"),
        (["mine::scaled M=1 D=8 x=f32 Z=1"], "has no size or input Z"),
        (["mine::listed D=8"], "fields cannot describe the list xs"),
        (["mine.py:absent"], "mine.py has no function 'absent'"),
        (["absent.py"], "there is no file absent.py"),
        (["builtins:print"], "launched no kernel"),
        (["mine.py", "--tokens", "9-3"], "--tokens: a range must hold"),
        (["mine.py", "--target", "sm_1"], "--target must be one of"),
        (["mine.py", "-o", "."], "cannot write to"),
        (["mine.py", "-o", "mine.py"], "mine.py exists and is not a bundle"),
        (["--list", "other.zip"], "--list builds nothing"),
    ],
)
def test_a_bad_request_is_named_and_writes_nothing(mine, capsys, arguments, message):
    assert cli.main(["build", "--target", "sm_90", "--tokens", "1", "-o", "b.zip", *arguments]) == 1
    assert message in capsys.readouterr().err and not Path("b.zip").exists()


def test_a_file_is_never_taken_for_another_of_its_name(mine, tmp_path, capsys):
    (tmp_path / "other").mkdir()
    for name in ("mine.py", "time.py"):
        (tmp_path / "other" / name).write_text("def warm_up(device, tokens): pass")
        assert build(f"other/{name}:warm_up") == 1 and "has a module of that name" in capsys.readouterr().err
    assert build("nowhere/mine.py:warm_up") == 1 and "there is no file nowhere/mine.py" in capsys.readouterr().err


def test_a_type_has_either_name_and_a_damaged_bundle_is_replaced(mine):
    assert build("mine::scaled M=1 D=8 x=float32", "moe_route experts=8 topk=2 dtype=bf16", tokens="1") == 0
    (path,) = Path().glob("*.zip")
    path.write_bytes(path.read_bytes()[:99])
    assert build("mine::scaled M=1 D=8 x=f32", tokens="1") == 0 and path.stat().st_size > 99


def test_targets_add_up(mine, capsys):
    assert build("mine.py:warm_up", "--target", "sm_80", tokens="1") == 0
    assert "2 kernels for sm_80, 2 kernels for sm_90" in capsys.readouterr().out


def test_tensor_maps_and_messages_come_back_as_they_were(tmp_path):
    @fly.kernel
    def product(a, b, out):
        rows = fly.arange(64)[:, None]
        total = fly.zeros((64, 64))
        for start in fly.range(0, a.shape[1], 64, stages=2):
            total = fly.dot(a[rows, start + fly.arange(64)], b[rows, start + fly.arange(64)].T, total)
        out[:64, :64] = total
        fly.print("sums", fly.sum(total, axis=1))

    recorder = recording.Recorder()
    with recorder.recording("sm_90"):
        product[1](*(recipes.empty(dtype, 64, 256) for dtype in ("float16", "float16", "float32")))
    (entry,) = recording.compile_entries(list(recorder.noted.values()))
    archive.write(tmp_path / "b.zip", archive.Bundle("", {}, [entry]))
    (read,) = archive.read(tmp_path / "b.zip").entries
    assert read.contract.messages and dataclasses.replace(read, program=entry.program) == entry
    parameters = list(range(100, 120))
    assert len(read.program.tensor_maps) == 2
    for ours, theirs in zip(read.program.tensor_maps, entry.program.tensor_maps):
        assert (ours.geometry(parameters), list(ours.box)) == (theirs.geometry(parameters), list(theirs.box))


@pytest.fixture
def without_lowering(mine, monkeypatch):
    """The mock runs no code, and lowering every shipped kernel takes minutes."""
    monkeypatch.setattr(CompiledKernel, "binary", b"\x7fELF")
    monkeypatch.setattr(CompiledKernel, "asm", "")
    program = property(lambda self: ThreadProgram("", f"fly_{self.name}", 128, 0, None, False))
    monkeypatch.setattr(CompiledKernel, "_thread_program", program)


HANDOFF = """
    import sys
    sys.modules.update(mlir=None, llvm=None)
    import os, pytest, torch, mock_gpu
    from flydsl import kernels

    seen = mock_gpu.stand_in_for_the_cpu({library!r}, pytest.MonkeyPatch())
    for a8w4 in (False, True):
        os.environ["AITER_SITUV2_A8W4"] = str(int(a8w4))
        weights, scales = [], []
        for rows, depth, gate_up in ((768, 3584, a8w4), (3584, 384, False)):
            codes, exponents = (torch.empty(896, rows, depth // n, dtype=torch.uint8) for n in (2, 32))
            weights.append(kernels.shuffle_weight_a16w4(codes.view(torch.float4_e2m1fn_x2), 16, gate_up))
            scales.append(kernels.shuffle_scale_a16w4(exponents.flatten(0, 1).view(torch.float8_e8m0fnu), 896, gate_up))
        inputs = torch.zeros(1, 3584).bfloat16(), torch.zeros(1, 896), torch.zeros(896).bfloat16()
        for _ in range(3):
            kernels.kimi_k3_mxfp4_expert_handoff(kernels.KimiK3MXFP4ExpertRequest(*inputs, *weights, *scales))
    print(seen.launches, seen.symbol.decode())

    sizes = (64, 32), (64, 16), (64, 2), (64, 1)
    experts = kernels.prepare_experts(*(torch.zeros(32, *size, dtype=torch.uint8) for size in sizes))
    for tokens in range(1, 41):
        routes = kernels.moe_route(torch.zeros(tokens, 32), topk=2)
        kernels.fused_moe(torch.zeros(tokens, 64).bfloat16(), experts, *routes, activation="silu")
"""


def test_a_host_with_no_compiler_prepares_weights_and_serves_every_token_count(without_lowering, library, tmp_path):
    layer = "fused_moe experts=32 topk=2 width=64 inner=32 weights=mxfp4", "moe_route experts=32 topk=2"
    assert build("kimi_k3_handoff", *layer, tokens="1-40") == 0
    environment = with_helpers(FLYDSL_BUNDLES="b.zip", FLYDSL_RUN_ONLY="1", FLYDSL_CACHE_DIR="cache")
    done = python(HANDOFF.format(library=library), tmp_path, env=environment)
    assert done.stdout == f"{2 * (4 + 3 * 2)} fly_down\n" and not (tmp_path / "cache").exists()


def test_every_model_and_recipe_builds(without_lowering):
    others = "kimi_k3_layer ranks=8", "moe_sorting experts=8 topk=2 width=64"
    assert build(*recipes.MODELS, *others, tokens="1,16") == 0
    modules = {entry.name.partition(".")[0] for entry in archive.read(Path("b.zip")).entries}
    assert modules >= {"direct", "grouped", "attention", "insert", "linear", "sorting"}
