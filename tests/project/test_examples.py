"""Each example checks its own result, and fails if that is wrong."""

import logging
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from flydsl import kernels  # noqa: F401  (so that the shipped ops outlast the patch below)
from flydsl.runtime.torch_ops.ops import DEFINITIONS

FOLDER = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(device, monkeypatch):
    """Runs an example in this process, on `device`, and undoes what it sets up."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    level = logging.getLogger("flydsl").level
    with mock.patch.dict(DEFINITIONS):
        yield lambda name, run_name=None: runpy.run_path(str(FOLDER / f"{name}.py"), run_name=run_name)
    logging.getLogger("flydsl").setLevel(level)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_example_runs(name, run, capsys):
    run(name, "__main__")
    assert capsys.readouterr().out


def layer_norm_inputs(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 333), 333, 333)]


def test_layer_norm_and_its_gradients_under_torch_compile(run, device):
    def results(function):
        out = function(*inputs)
        return out, torch.autograd.grad(out, inputs, gradient)

    inputs = layer_norm_inputs(device)
    gradient = torch.randn(7, 333, device=device)
    compiled = torch.compile(run("layer_norm")["layer_norm"], backend="aot_eager", fullgraph=True)
    expected = results(lambda x, weight, bias: torch.nn.functional.layer_norm(x, [333], weight, bias))
    torch.testing.assert_close(results(compiled), expected, rtol=1e-4, atol=1e-4)


def test_layer_norm_passes_opcheck(run, device):
    run("layer_norm")
    assert set(torch.library.opcheck(torch.ops.example.layer_norm.default, layer_norm_inputs(device)).values()) == {
        "SUCCESS"
    }
