"""The package works from outside the checkout. Its dependencies come from the running environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import python

ROOT = Path(__file__).parents[2]
SCRIPT = """
    import torch, flydsl, flydsl.kernels, flydsl.lowering.pipeline, flydsl.runtime.drivers.hip, sys
    logits, bias = torch.arange(896.0)[None] / 999, torch.zeros(896).bfloat16()
    ids = flydsl.kernels.kimi_k3_b1_route_sort(logits, bias, model_dim=2)[1]
    modules = [module for name, module in sys.modules.items() if name.startswith("flydsl")]
    print(ids[0, 0].item(), all("installed" in module.__file__ for module in modules))
"""


def files_in(package):
    paths = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    return {path.relative_to(package) for path in paths if path.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_installs_and_runs(source, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("flydsl_tiles-*-py3-none-any.whl")
    else:
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            subprocess.run(
                ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command], cwd=copy, check=True
            )
        requirement = f"git+{copy.as_uri()}"
    install = [*pip, "install", *offline, "--no-compile"]
    subprocess.run([*install, "--target", tmp_path / "installed", requirement], check=True)
    installed = {path.name for path in (tmp_path / "installed").iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "flydsl", "flydsl_command.py", "flydsl_plugins.py", "pytest_flydsl.py"}
    assert os.listdir(tmp_path / "installed" / "bin") == ["flydsl"]
    assert files_in(tmp_path / "installed" / "flydsl") == files_in(copy / "flydsl"), "pyproject.toml lists each package"

    (tmp_path / "runtime.py").write_text("raise ImportError('a module of the user')")
    path = os.pathsep.join([str(tmp_path / "installed"), os.environ.get("PYTHONPATH", "")])
    assert python(SCRIPT, tmp_path, env=os.environ | {"PYTHONPATH": path}).stdout == "895 True\n"

    (tmp_path / "test_mine.py").write_text("def test_mine(fly_device): pass")
    listing = [sys.executable, "-m", "pytest", "-q", "--collect-only", "test_mine.py"]
    for named_too in ([], ["-p", "pytest_flydsl"]):
        done = subprocess.run(
            [*listing, *named_too], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert "test_mine[gfx950]" in done.stdout, done.stdout + done.stderr
