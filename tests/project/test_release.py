"""What a user of release 0.1.0 has written or kept must go on working. `release/README.md` lists the files."""

import hashlib
import importlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import public_api
import pytest
import torch
from harness import only_on, python, relative_error, with_helpers
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
from flydsl import cli, kernels
from flydsl.runtime.bundles import archive
from flydsl.runtime.tuning import checks
from flydsl.runtime.tuning.dispatch import OPERATORS

RELEASE = Path(__file__).with_name("release")
QUICK_EXAMPLES = {"histogram", "layer_norm", "rms_norm", "softmax", "transpose"}
TOLERANCE = 1e-2  # of a bf16 result from the release's own, which rounds in other places on other targets


def test_nobody_has_edited_the_files():
    listed = dict(line.split()[::-1] for line in (RELEASE / "SHA256SUMS").read_text().splitlines())
    paths = [path for path in RELEASE.rglob("*.*") if path.suffix not in (".md", ".pyc")]
    assert {str(path.relative_to(RELEASE)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths} == listed


def examples(with_kernels):
    every = sorted(RELEASE.glob("examples/*.py"))
    paths = [path for path in every if ("@fly.kernel" in path.read_text(encoding="utf-8")) == with_kernels]
    cases = [pytest.param(path, marks=() if path.stem in QUICK_EXAMPLES else pytest.mark.sweep) for path in paths]
    return pytest.mark.parametrize("path", cases, ids=[path.stem for path in paths])


@pytest.mark.sampled
@examples(with_kernels=True)
def test_its_examples_run(path, run, capsys):
    run(path, "__main__")
    assert capsys.readouterr().out


@only_on("gfx950", "gpu")
@examples(with_kernels=False)
def test_its_examples_of_the_operators_run(path, run, capsys):
    """The operators' own tests have the other targets."""
    run(path, "__main__")
    assert capsys.readouterr().out


def released(part):
    lines = map(json.loads, (RELEASE / "api.jsonl").read_text().splitlines())
    return {name: facts for own_part, name, facts in lines if own_part == part}


@pytest.fixture(scope="module")
def api():
    return public_api.describe()


def broken_calls(old, new):
    """How a function with the new parameters would refuse, or mistake, a call that the old ones took."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each for _, each, _ in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        else:
            new_position, new_kind, new_default = now[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind != "KEYWORD_ONLY" and new_position != position):
                yield f"{name} is passed in another way"
            if default not in (None, new_default):
                yield f"the default of {name} is {new_default}, not {default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and has no default"


def test_its_names_keep_their_arguments_and_defaults(api):
    faults = []
    for name, old in released("names").items():
        if name not in api["names"]:
            faults.append(f"{name} is gone")
        elif isinstance(old, list):
            faults += [f"{name}: {fault}" for fault in broken_calls(old, api["names"][name] or [])]
        elif old not in (None, api["names"][name]):
            faults.append(f"{name} is no longer {old!r}")
    assert not faults


@pytest.mark.parametrize(
    ("old", "new", "faults"),
    [
        (lambda a, *, b=1: 0, lambda a, b=1, c=2, *d: 0, 0),
        (lambda a, b: 0, lambda b, a: 0, 2),
        (lambda a, b=1: 0, lambda a, *, b=2: 0, 2),
        (lambda a, *b: 0, lambda c: 0, 3),
    ],
)
def test_the_comparison_of_parameters(old, new, faults):
    assert len(list(broken_calls(public_api.parameters(old), public_api.parameters(new)))) == faults


def test_its_commands_keep_their_options(api):
    old = released("commands")
    for option, facts in old.items():
        assert option in api["commands"]
        now = api["commands"][option]
        assert (now["nargs"], now["default"]) == (facts["nargs"], facts["default"]), option
        assert set(facts["choices"]) <= set(now["choices"]) or not now["choices"], option
    commands = {option.rpartition(" ")[0] for option in old}
    for option, now in api["commands"].items():
        if now["required"] and option.rpartition(" ")[0] in commands:
            assert option in old and old[option]["required"], option


@pytest.fixture
def mine(monkeypatch):
    """The user's module, as a new process would import it."""
    monkeypatch.syspath_prepend(RELEASE)
    with mock.patch.dict(OPERATORS):
        yield importlib.import_module("mine")
    del sys.modules["mine"]


def test_every_row_of_its_table_is_reached(mine, monkeypatch):
    monkeypatch.setenv("FLYDSL_TABLES", str(RELEASE / "tuned.csv"))
    rows, _ = checks.check_table(RELEASE / "tuned.csv")  # whose tags lack some of their models' token counts
    assert len(rows) == len((RELEASE / "tuned.csv").read_text().splitlines()) - 1
    for row in rows:
        decision = OPERATORS[row.operator].decide(row.device, row.key)
        assert (decision.source, decision.variants) == (f"the exact row: {row.place}", row.variants)
    x = torch.zeros(4, 300, dtype=torch.bfloat16)
    (decision,) = fly.explain(mine.doubled, x, x.clone())
    assert decision.variants == {"threads": "128", "columns": "256"} and rows[1].tag == "2025-01"


def test_its_bundle_serves_a_users_kernel_unchanged(mine, library, cache, monkeypatch):
    monkeypatch.setenv("FLYDSL_BUNDLES", str(RELEASE / "mine.zip"))
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    seen = stand_in_for_the_cpu(library, monkeypatch)
    for tokens, activation in enumerate(mine.ACTIVATIONS, 1):
        mine.run(torch.zeros(tokens, 256, dtype=torch.bfloat16), activation)
        assert seen.symbol == b"fly_gated" and seen.geometry[:4] == [tokens, 1, 1, 64]
    assert not cache.exists()


SERVER = """
    import os, pytest, torch, mock_gpu
    import flydsl as fly
    from flydsl import kernels

    seen = mock_gpu.stand_in_for_the_cpu({library!r}, pytest.MonkeyPatch())
    x, first, second = torch.zeros(3, 1, 64, dtype=torch.bfloat16)
    weight = torch.zeros(64, 64, dtype=torch.bfloat16)
    calls = [
        lambda: kernels.moe_route(torch.zeros(1, 8), topk=2),
        lambda: kernels.kimi3_latent_projection_add3(x, weight, first, second, norm_weight=weight[0].clone(), eps=1e-5),
    ]
    for bundle in ({old!r}, "rebuilt.zip"):
        os.environ["FLYDSL_BUNDLES"] = bundle
        for call in calls:
            try:
                call()
                print("served")
            except fly.ToolchainError as error:
                print(error)
"""


def test_its_bundle_of_shipped_operators_asks_to_be_rebuilt_and_then_serves(library, tmp_path):
    rebuilt = shutil.copyfile(RELEASE / "shipped.zip", tmp_path / "rebuilt.zip")
    assert cli.main(["build", "--rebuild", str(rebuilt)]) == 0
    assert archive.read(rebuilt).request == archive.read(RELEASE / "shipped.zip").request
    script = SERVER.format(library=library, old=str(RELEASE / "shipped.zip"))
    done = python(script, tmp_path, env=with_helpers(FLYDSL_RUN_ONLY="1"))
    router, projection, *afterwards = done.stdout.splitlines()
    for refusal in (router, projection):
        assert "shipped.zip cannot serve" in refusal and "`flydsl build --rebuild BUNDLE`" in refusal
    assert afterwards == ["served", "served"]


def test_its_layers_state_dict_loads(device):
    saved = torch.load(RELEASE / "layer.pt", map_location=device)
    layer = kernels.KimiK3MoE(kernels.KimiK3MoEConfig(**saved["config"]), device=device)
    layer.load_state_dict(saved["state_dict"])
    assert relative_error(layer(*saved["inputs"]), saved["output"].double()) < TOLERANCE


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["mxfp4", "fp8", "bf16"])
def test_its_prepared_experts_load_as_tensors_and_whole(device, form):
    saved = torch.load(RELEASE / "experts.pt", map_location=device, weights_only=False)[form]
    for experts in (kernels.PreparedExperts(**saved["tensors"], layout=saved["layout"]), saved["whole"]):
        output = kernels.fused_moe(saved["x"], experts, *saved["routes"], activation="silu")
        assert experts.format == form and relative_error(output, saved["output"].double()) < TOLERANCE
