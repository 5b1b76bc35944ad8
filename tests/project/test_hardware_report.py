"""`tools/hardware_report.py`, with steps that need no GPU."""

import json
import runpy
import zipfile
from pathlib import Path

import pytest

from flydsl import cli

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "hardware_report.py"))


def test_a_failure_or_a_hang_costs_only_its_own_step(tmp_path):
    scripts = {
        "fails": ("raise SystemExit(3)", 1e9),
        "hangs": ("import time; time.sleep(600)", 1e-3),
        "ends": ("print(7)", 1),
    }
    plan = [TOOL["Step"](name, ["-c", script], weight) for name, (script, weight) in scripts.items()]
    assert not TOOL["report"](plan, tmp_path / "report", seconds=300)
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        summary = json.loads(archive.read("summary.json"))
        assert archive.read("ends.log") == b"7\n"
    assert summary["version"] == 1
    assert summary["steps"] == {"fails": "failed with status 3", "hangs": "ran out of time", "ends": "passed"}


@pytest.mark.parametrize("table", ["fused_moe", "latent_projection"])
def test_it_tunes_the_shipped_tables(table, tmp_path, capsys):
    (step,) = (step for step in TOOL["steps"](tmp_path) if step.name == f"tune_{table}")
    assert cli.main([*step.arguments[2:], "--list"]) == 0
    assert f"flydsl::{table} tokens=" in capsys.readouterr().out
