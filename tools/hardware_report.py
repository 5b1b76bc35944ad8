"""Tests, tunes and benchmarks on the GPU at hand, and writes one file that says how it went.

    python tools/hardware_report.py

Each step is a process of its own with a share of the time, so a crash or a hang costs only that step. The file is
written again after each. It holds the steps' output, which names this machine's paths, and nothing is sent anywhere.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
VERSION = 1  # of the file's layout
_TESTS = ("runtime", "language", "lowering", "kernels")
_ASK_FOR_A_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


class Step(NamedTuple):
    name: str
    arguments: list[str]  # of Python
    weight: float  # its claim on the time that is left


def steps(folder: Path) -> list[Step]:
    pytest = ["-m", "pytest", "-v", "--tb=short", "-m", "gpu and not sweep", "--continue-on-collection-errors"]
    tune = ["-m", "flydsl", "tune", "--output", str(folder / "tuned.csv"), "--shapes"]
    tables = sorted((ROOT / "kernels_src" / "tables").glob("*.csv"), key=lambda table: table.stat().st_size)
    return [
        Step("doctor", ["-m", "flydsl", "doctor"], 1),
        *(Step(f"test_{part}", [*pytest, f"tests/{part}"], 5) for part in _TESTS),
        *(Step(f"tune_{table.stem}", [*tune, str(table)], 20 / len(tables)) for table in tables),
        Step("benchmarks", ["benchmarks/run.py", "--output", str(folder / "benchmarks")], 20),
    ]


def run(step: Step, folder: Path, seconds: float) -> str:
    """Returns how it ended."""
    environment = os.environ | {"FLYDSL_TABLES": str(folder / "tuned.csv"), "PYTHONUNBUFFERED": "1"}
    with open(folder / f"{step.name}.log", "w") as log:
        command = [sys.executable, *step.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.wait()
    return f"failed with status {status}" if status else "passed"


def pack(folder: Path, outcomes: dict[str, str]) -> Path:
    path = folder.with_name(f"{folder.name}.zip")
    commit = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True
    ).stdout
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "summary.json", json.dumps({"version": VERSION, "commit": commit.strip(), "steps": outcomes}, indent=1)
        )
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder))
    return path


def report(plan: list[Step], folder: Path, seconds: float) -> bool:
    """Returns whether every step passed. What one leaves of its time goes to those that follow."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    outcomes = dict.fromkeys((step.name for step in plan), "not run")
    for index, step in enumerate(plan):
        share = step.weight / sum(each.weight for each in plan[index:])
        print(f"{step.name}: ", end="", flush=True)
        outcomes[step.name] = run(step, folder, share * (deadline - time.monotonic()))
        print(outcomes[step.name])
        path = pack(folder, outcomes)
    print(f"the report is {path}")
    return set(outcomes.values()) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=60, help="for all the steps together")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error(f"--minutes must be positive, got {options.minutes:g}")
    if subprocess.run([sys.executable, "-c", _ASK_FOR_A_GPU]).returncode:
        parser.error("torch finds no GPU: install the build of torch for ROCm, or for CUDA, that suits this machine")
    folder = ROOT / "build" / "hardware_report"
    return int(not report(steps(folder), folder, 60 * options.minutes))


if __name__ == "__main__":
    sys.exit(main())
