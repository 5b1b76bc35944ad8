"""The wheel that imports as `flydsl_tiles`, in one environment with AMD's FlyDSL."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from flydsl import cli
from flydsl.cli import doctor
from flydsl.runtime.bundles.archive import read

ROOT = Path(__file__).parents[2]
SOURCE = "flydsl", "lowering", "runtime", "kernels_src"
REAL = os.environ.get("FLYDSL_TEST_AMD_PACKAGE")
USERS_TEST = """
import importlib, os, sys, torch, pytest
import flydsl
import flydsl_tiles as fly
from flydsl_tiles import kernels

def test_both_work(fly_device):
    if os.environ["HAS_COMPILER"]:
        theirs = importlib.import_module("flydsl._mlir.ir")
        importlib.import_module("flydsl.compiler")
        with theirs.Context():
            assert "module" in str(theirs.Module.parse("module {}"))
    logits = torch.arange(8.0, device=fly_device)[None]
    assert kernels.moe_route(logits, topk=2)[1].tolist() == [[7, 6]]
    assert not hasattr(flydsl, "Tile") and "flydsl.errors" not in sys.modules

def test_an_error_names_the_authors_line():
    with pytest.raises(fly.CompileError, match="test_mine.py"):
        fly.compile(fly.kernel(lambda x: fly.dot(fly.zeros(2), fly.zeros(3))), torch.empty(1))
"""
KERNEL = """
import torch, {name} as fly

@fly.kernel
def fill(x):
    x[fly.arange(4)] = 1.0

if __name__ == "__main__":
    fill[1](torch.zeros(4))
"""


@pytest.fixture
def theirs(tmp_path):
    """A folder with a stand-in for AMD's package."""
    folder = tmp_path / "theirs"
    for name, text in {
        "flydsl/__init__.py": "",
        "flydsl-0.5.0.dist-info/METADATA": "Name: flydsl\nVersion: 0.5.0",
    }.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    return folder


def run(arguments, folder, *path, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), **variables}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.sweep
def test_it_installs_and_runs_beside_theirs(theirs, tmp_path, monkeypatch):
    theirs = REAL or theirs
    ours = tmp_path / "ours"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", ours, ROOT / "beside_aiter"], check=True
    )
    installed = {path.name for path in ours.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "flydsl_command.py", "flydsl_plugins.py", "flydsl_tiles", "pytest_flydsl.py"}
    assert (ours / "flydsl_tiles/py.typed").exists() and (ours / "flydsl_tiles/kernels/tables/fused_moe.csv").exists()

    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    done = run(
        ["-m", "pytest", "-q", "--assert=plain", "--fly-targets=gfx950", "test_mine.py"],
        tmp_path,
        theirs,
        ours,
        HAS_COMPILER=REAL or "",
    )
    assert done.returncode == 0, done.stdout + done.stderr

    # A bundle that was built under the one name serves the other, and the command works.
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "filling.py").write_text(KERNEL.format(name="flydsl"))
    assert cli.main(["build", str(script), "--target", "sm_90", "--tokens", "1", "-o", "b.zip"]) == 0
    script.write_text(KERNEL.format(name="flydsl_tiles"))
    done = run([ours / "bin/flydsl", "build", script, "--target", "sm_90", "-o", "c.zip"], tmp_path, theirs, ours)
    assert done.returncode == 0, done.stderr
    assert [entry.source for entry in read(tmp_path / "b.zip").entries] == [read(tmp_path / "c.zip").entries[0].source]


def test_the_source_names_itself_only_in_ways_that_are_renamed():
    files = [*ROOT.glob("*.py"), *(path for name in SOURCE for path in (ROOT / name).rglob("*.py"))]
    lines = [line.strip() for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    assert {line for line in lines if line.startswith("import flydsl")} == {"import flydsl as fly"}
    assert not [line for line in lines if re.search(r'"flydsl\.[a-z]', line)], "use frames.PACKAGE"


def test_the_doctor_says_if_this_package_hides_theirs(theirs, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path, str(theirs)])
    monkeypatch.setattr(doctor, "_checks", lambda every=doctor._checks: itertools.islice(every(), 2))
    assert cli.main(["doctor"]) == 1
    assert re.search(r"PROBLEM +import name +AMD's FlyDSL .* is installed too.*beside_aiter", capsys.readouterr().out)


def test_the_command_says_if_theirs_hides_this_package(theirs, tmp_path):
    done = run(["-c", "import flydsl_command; flydsl_command.main()", "doctor"], tmp_path, theirs, ROOT)
    assert done.returncode == 1 and re.search("finds AMD's FlyDSL.*beside_aiter", done.stderr)
