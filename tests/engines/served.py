"""What is asked of every engine."""

import kernel_log
import psutil
import pytest
import small_models

from flydsl.cli.subjects import record
from flydsl.runtime.launch.recording import Recorder

PROMPTS = [[5, 17, 33, 90, 4, 61, 7], [9, 8, 100]]
NEW_TOKENS = 2
TOP = 5
MOST_TOKENS = 16  # in a step

# The servers read DeepSeek-V4's format only for that model, whose attention needs a GPU.
SERVED = [name for name, form in small_models.FORMATS.items() if form.kernels and name != "deepseek_fp4"]


def mostly_sweeps(forms, quick):
    return [pytest.param(form, marks=() if form in quick else pytest.mark.sweep) for form in forms]


def check_generation(generate, checkpoint, ranks=1):
    """`generate()` gives each prompt's new tokens and their steps' top log-probabilities. Returns the launches."""
    kernel_log.take()
    results = generate()
    events = kernel_log.take()
    errors = [checkpoint.error(prompt, *result) for prompt, result in zip(PROMPTS, results, strict=True)]
    assert max(errors) < checkpoint.tolerance, errors
    assert [event for event in events if event.action == "trace"] == [], "a request waited for the compiler"
    assert len({event.process for event in events if "down" in event.kernel}) == ranks
    assert any("route" in event.kernel for event in events)
    return events


def check_bundle(checkpoint, fields, launches):
    """What is built from config.json has every kernel that the engine launched."""
    recorder = Recorder()
    record(recorder, f"{checkpoint.folder / 'config.json'} {fields}", "sm_90", range(1, MOST_TOKENS + 1))
    built = {kernel_log.digest(each.specialisation.compiled) for each in recorder.noted.values()}
    missing = {event.kernel for event in launches if event.program not in built}
    assert not missing, missing


def check_loopback():
    this = psutil.Process()
    sockets = [each for process in (this, *this.children(recursive=True)) for each in process.net_connections()]
    assert [each.laddr for each in sockets if not each.laddr.ip.endswith(("127.0.0.1", "::1"))] == []
