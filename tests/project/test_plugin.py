"""The `fly_device` fixture, in the test runs of other projects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
import pytest_flydsl

ROOT = Path(__file__).parents[2]
USERS_TESTS = """
import pytest

def test_usual(fly_device):
    pass

@pytest.mark.parametrize("size, fly_device", [(1, "sm_70")], indirect=["fly_device"])
def test_own(size, fly_device):
    pass
"""


def run_pytest(folder, source, *options):
    (folder / "test_users.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_flydsl", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def collected(folder, *options):
    lines = run_pytest(folder, USERS_TESTS, "--collect-only", *options).stdout.splitlines()
    return [line.partition("::test_")[2] for line in lines if "::" in line]


def test_a_kernel_runs_as_the_target_that_the_test_is_named_for(fly_device, request):
    fly.kernel(lambda x: fly.store(x, 0, 3.0))[1](x := torch.zeros(1, device=fly_device))
    name = request.node.callspec.id
    assert x.item() == 3 and x.is_cuda == name.startswith("gpu")
    assert name == "gpu" or fly.target_of(fly_device) == name.removeprefix("gpu:")


def test_another_projects_run_imports_nothing_more(tmp_path):
    source = "import sys\ndef test_light():\n    assert not {'torch', 'flydsl', 'numpy'} & set(sys.modules)"
    done = run_pytest(tmp_path, source, "--strict-config", "--strict-markers", "-Werror")
    assert done.returncode == 0, done.stdout


def test_each_vendor_and_the_gpu_unless_the_test_lists_its_own(tmp_path):
    assert collected(tmp_path) == ["usual[sm_90]", "usual[gfx950]", "usual[gpu]", "own[1-sm_70]"]


@pytest.mark.sweep
def test_the_command_line_comes_before_the_configuration(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfly_targets = gfx942 sm_80")
    assert collected(tmp_path) == ["usual[gfx942]", "usual[sm_80]", "own[1-sm_70]"]
    assert collected(tmp_path, "--fly-targets=gpu:sm_80,sm_70") == ["usual[gpu:sm_80]", "usual[sm_70]", "own[1-sm_70]"]


@pytest.mark.parametrize("text", ["sm_91", "", "gpu:", "sm_90,cuda"])
def test_an_unknown_target_is_refused(pytestconfig, monkeypatch, text):
    monkeypatch.setattr(pytestconfig.option, "fly_targets", text)
    with pytest.raises(pytest.UsageError, match=r"--fly-targets has no target .* choose from sm_70"):
        pytest_flydsl.chosen_targets(pytestconfig)


def test_a_gpu_that_is_absent_or_cannot_run_the_target_skips(library, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pytest.skip.Exception, match="needs a GPU"):
        pytest_flydsl.open_target("gpu", monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    stand_in_for_the_cpu(library, monkeypatch)
    assert fly.target_of(pytest_flydsl.open_target("gpu:sm_80", monkeypatch)) == "sm_80"
    with pytest.raises(pytest.skip.Exception, match="gfx950, which this sm_90 GPU cannot run"):
        pytest_flydsl.open_target("gpu:gfx950", monkeypatch)
