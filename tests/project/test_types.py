"""What `mypy --strict` says of an author's kernels and launches. It runs once, on all the samples together."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flydsl as fly

ROOT = Path(__file__).parents[2]
KERNELS = """
import torch
import flydsl as fly


@fly.kernel
def scale(x: fly.Tensor, out: fly.Tensor, factor: float, N: fly.Constexpr[int], bias: fly.Tensor | None = None) -> None:
    i = fly.block_id(0) * N + fly.arange(N)
    value = fly.load(x.reshape(4, 8), (0, i), other=0.0).to(fly.f32) * factor + x.view(fly.i32)[i]
    if bias is not None and isinstance(bias, fly.Tensor):
        value += bias[i]
    out[i] = value.to(out.dtype)
    fly.atomic_add(helper(fly.shared(8)), x.shape[0] * x.stride(0), 1.0)


def helper(tensor: fly.Tensor) -> fly.Tensor:
    return tensor.as_strided((2,), (4,))


@fly.kernel(threads=64)
def gather(xs: tuple[fly.Tensor, ...], count: int, *, function: fly.Constexpr, exact: bool = False) -> None:
    xs[fly.block_id(0)][count] = function(xs[0][0])


def launch(x: torch.Tensor, weight: torch.nn.Parameter, anything: fly.Kernel, xs: list[torch.Tensor]) -> None:
"""
RIGHT = [
    "scale[1](x, x, 2.0, 8)",
    "scale[1, 2](x, weight, 2, N=8, bias=None)",
    "scale[x.shape](out=x, x=x, factor=0.5, N=x.shape[0], bias=weight)",
    "scale.options(threads=256)[fly.cdiv(len(x), 8)](x, x, 2.0, 8)",
    "gather[[1, 2, 3]]((x, weight), 3, function=fly.exp, exact=True)",
    "gather[1](tuple(xs), count=3, function=None)",
    "anything[1](x, 'whatever')",
    "anything = scale",
    "fly.compile(scale, x, x, 2.0, 8, target='sm_90')",
]
WRONG = {
    "scale[1](x, x, 2.0)": "call-arg",
    "scale[1](x, x, 2.0, 8, x, x)": "call-arg",
    "scale[1](x, x, 2.0, 8, num_warps=4)": "call-arg",
    "scale[1](x, 2.0, 2.0, 8)": "arg-type",
    "scale[1](x, None, 2.0, 8)": "arg-type",
    "scale[1](x, x.numpy(), 2.0, 8)": "arg-type",
    "scale[1](x, xs, 2.0, 8)": "arg-type",
    "scale[1](x, x, x, 8)": "arg-type",
    "scale[1](x, x, 2.0, N=8.0)": "arg-type",
    "scale.options(threads=64)[1](x, x, 'two', 8)": "arg-type",
    "scale[1.5](x, x, 2.0, 8)": "index",
    "scale[lambda meta: 1](x, x, 2.0, 8)": "index",
    "gather[1](x, 3, function=None)": "arg-type",
    "gather[1]((x, 1), 3, function=None)": "arg-type",
    "helper(x).data_ptr()": "attr-defined",
    "helper(x)[0].item()": "union-attr",
    "helper(x).dtype.itemsize": "union-attr",
    "fly.load(fly.arange(4), 0)": "arg-type",
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """The codes of mypy's errors, by the text of their lines."""
    lines = [*KERNELS.splitlines(), *(f"    {line}" for line in (*RIGHT, *WRONG))]
    sample = tmp_path_factory.mktemp("types") / "sample.py"
    sample.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--no-color-output", sample]
    # Run from the root, it finds the source there, and shares its cache with `make lint`.
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    found = {}
    for number, code in re.findall(r"sample\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE):
        found.setdefault(lines[int(number) - 1].strip(), set()).add(code)
    return found


@pytest.mark.sweep  # with no cache, mypy takes 20 seconds to read torch
def test_each_mistake_is_flagged_and_nothing_else(faults):
    assert {line: codes for line, codes in faults.items() if line not in WRONG} == {}
    assert [line for line, code in WRONG.items() if code not in faults.get(line, ())] == []


def test_no_builtin_asks_for_more_than_an_authors_annotation_gives():
    """Inside the package `Tensor` is the class, and to an author's type checker it is `TensorLike`."""
    functions = [each for each in map(vars(fly).get, fly.__all__) if inspect.isfunction(each)]
    parameters = [(each.__name__, one) for each in functions for one in inspect.signature(each).parameters.values()]
    assert [name for name, one in parameters if re.search(r"(?<!\.)\bTensor\b", str(one.annotation))] == []
