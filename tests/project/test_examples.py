"""Each example checks its own result, and fails if that is wrong."""

from pathlib import Path

import pytest
import torch
from harness import only_on

FOLDER = Path(__file__).parents[2] / "examples"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))
WITH_KERNELS = [name for name in NAMES if "@fly.kernel" in (FOLDER / f"{name}.py").read_text(encoding="utf-8")]


@pytest.mark.sampled
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_example_runs(name, run, capsys):
    run(FOLDER / f"{name}.py", "__main__")
    assert capsys.readouterr().out


@only_on("sm_90", "gpu")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITH_KERNELS])
def test_example_of_the_operators_runs(name, run, capsys):
    """The operators' own tests have the other targets."""
    run(FOLDER / f"{name}.py", "__main__")
    assert capsys.readouterr().out


def layer_norm_inputs(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 333), 333, 333)]


def test_layer_norm_and_its_gradients_under_torch_compile(run, device):
    def results(function):
        out = function(*inputs)
        return out, torch.autograd.grad(out, inputs, gradient)

    inputs = layer_norm_inputs(device)
    gradient = torch.randn(7, 333, device=device)
    compiled = torch.compile(run(FOLDER / "layer_norm.py")["layer_norm"], backend="aot_eager", fullgraph=True)
    expected = results(lambda x, weight, bias: torch.nn.functional.layer_norm(x, [333], weight, bias))
    torch.testing.assert_close(results(compiled), expected, rtol=1e-4, atol=1e-4)


def test_layer_norm_passes_opcheck(run, device):
    run(FOLDER / "layer_norm.py")
    assert set(torch.library.opcheck(torch.ops.example.layer_norm.default, layer_norm_inputs(device)).values()) == {
        "SUCCESS"
    }
