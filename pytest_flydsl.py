"""The pytest plugin, which has the `fly_device` fixture.

pytest imports this in every run of an environment, whatever the project. So it stands outside the package, and imports
flydsl and torch only for a run that uses them.

PYTEST_DONT_REWRITE: it has no assertions, and a conftest may import it before pytest does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

GPU = "gpu"
USUAL_TARGETS = ("sm_90", "gfx950", GPU)
_HELP = (
    "where tests of `fly_device` run, separated by commas: targets to emulate, `gpu`, or `gpu:` and an older target to "
    f"compile for there. By default {','.join(USUAL_TARGETS)}"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("flydsl").addoption("--fly-targets", metavar="TARGETS", help=_HELP)
    parser.addini("fly_targets", _HELP)


def pytest_configure(config: pytest.Config) -> None:
    chosen_targets(config)  # so that a mistake ends the run at once


def chosen_targets(config: pytest.Config) -> list[str] | None:
    """Those that the command line or the configuration names, if either does."""
    text = config.getoption("fly_targets")
    if text is None:
        text = config.getini("fly_targets") or None
    if text is None:
        return None
    from flydsl.lowering.vendors import targets

    names = list(dict.fromkeys(re.split(r"[,\s]+", text.strip())))
    for name in names:
        if name != GPU and name.removeprefix(f"{GPU}:") not in targets():
            choices = ", ".join([*targets(), GPU])
            raise pytest.UsageError(f"--fly-targets has no target {name!r}: choose from {choices} and {GPU}:TARGET")
    return names


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "fly_device" in metafunc.fixturenames:
        parametrize(metafunc, "fly_device", chosen_targets(metafunc.config) or USUAL_TARGETS)


def parametrize(metafunc: pytest.Metafunc, fixture: str, targets: Sequence[Any]) -> None:
    """Repeats a test for each target, unless it lists its own."""
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        if fixture in (re.split(r"[,\s]+", names) if isinstance(names, str) else names):
            return
    metafunc.parametrize(fixture, targets, indirect=True)


@pytest.fixture
def fly_device(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> torch.device:
    """The device for a test's tensors. The test runs on each emulated vendor, and on the GPU if there is one."""
    return open_target(request.param, monkeypatch)


def open_target(name: str, patch: pytest.MonkeyPatch) -> torch.device:
    """Kernels on the device that this returns run as that target, until the patch is undone."""
    import torch

    place, _, target = name.rpartition(":")
    if GPU not in (place, target):
        patch.setenv("FLYDSL_TARGET", target)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    tie_plans_to_the_environment(patch)
    device = torch.device("cuda")
    if target != GPU:
        patch.setenv("FLYDSL_TARGET", target)
        _skip_unless_it_runs(device)
    return device


def _skip_unless_it_runs(device: torch.device) -> None:
    import flydsl as fly

    try:
        fly.target_of(device)
    except ValueError as error:
        pytest.skip(str(error))


def tie_plans_to_the_environment(patch: pytest.MonkeyPatch) -> None:
    """A warm launch on a GPU does not read FLYDSL_TARGET, and so would run the code of an earlier test's target."""
    from flydsl.runtime.launch.devices import Cpu, Gpu

    patch.setattr(Gpu, "while_valid", Cpu.while_valid)
