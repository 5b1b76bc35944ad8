"""The examples beside Triton and torch. Name some, as in `examples.py softmax attention`, to time only those."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from baselines import examples as triton_examples
from comparing import chosen_cases, time_in_turn
from timing import microseconds, relative_error
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from attention import attention
from histogram import histogram
from layer_norm import layer_norm_backward, layer_norm_forward
from softmax import softmax
from transpose import transpose

# A set is at least 32 MB, so it has left every cache by the time that it is read again.
SETS = 16
CALLS = 16
ROW_SHAPES = [(4096, 4096), (8192, 3584)]


class Case(NamedTuple):
    name: str
    functions: dict[str, Callable[..., Any]]
    inputs: list[tuple[Any, ...]]
    reference: Callable[..., Any]  # takes the floats as float64
    tolerance: float = 4e-3


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def softmax_cases() -> Iterator[Case]:
    functions = {"flydsl": softmax, "Triton": triton_examples.softmax, "torch": partial(torch.softmax, dim=-1)}
    for m, n in ROW_SHAPES:
        yield Case(f"softmax {m}x{n}", functions, [(normal(m, n),) for _ in range(SETS)], functions["torch"])


def torch_forward(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y, mean, rstd = torch.native_layer_norm(x, w.shape, w, b, 1e-5)
    return y, mean[:, 0], rstd[:, 0]


def torch_backward(dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor, *moments: torch.Tensor) -> Any:
    mean, rstd = (each[:, None] for each in moments)
    return torch.ops.aten.native_layer_norm_backward(dy, x, w.shape, mean, rstd, w, w, [True] * 3)


def layer_norm_cases() -> Iterator[Case]:
    forward = {"flydsl": layer_norm_forward, "Triton": triton_examples.layer_norm_forward, "torch": torch_forward}
    backward = {"flydsl": layer_norm_backward, "Triton": triton_examples.layer_norm_backward, "torch": torch_backward}
    for m, n in ROW_SHAPES:
        inputs = [(normal(m, n), normal(n), normal(n)) for _ in range(SETS)]
        yield Case(f"LayerNorm forward {m}x{n}", forward, inputs, torch_forward)
        inputs = [(normal(m, n), x, w, *torch_forward(x.float(), w.float(), b.float())[1:]) for x, w, b in inputs]
        yield Case(f"LayerNorm backward {m}x{n}", backward, inputs, torch_backward)


def transpose_cases() -> Iterator[Case]:
    functions = {"flydsl": transpose, "Triton": triton_examples.transpose, "torch": lambda x: x.T.contiguous()}
    yield Case("transpose 8192x8192", functions, [(normal(8192, 8192),) for _ in range(SETS)], torch.t, 0)


def torch_attention(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_by_heads(*qkv: torch.Tensor) -> torch.Tensor:
    """All the heads' scores at once would take 17 GB."""
    return torch.cat([torch_attention(SDPBackend.MATH, *head) for head in zip(*(x.split(1, 1) for x in qkv))], 1)


def attention_cases() -> Iterator[Case]:
    functions = {
        "flydsl": attention,
        "Triton": triton_examples.attention,
        "torch": partial(torch_attention, SDPBackend.FLASH_ATTENTION),
        "cuDNN": partial(torch_attention, SDPBackend.CUDNN_ATTENTION),
    }
    for shape in ([4, 32, 4096, 64], [4, 16, 4096, 128]):
        yield Case(f"attention {shape}", functions, [(*normal(3, *shape),) for _ in range(SETS)], attention_by_heads)


def histogram_cases() -> Iterator[Case]:
    # Unlike bincount, histc does not wait for the device, so it can be captured.
    functions = {"flydsl": histogram, "Triton": triton_examples.histogram, "torch": lambda x, n: x.histc(n, 0, n)}
    for bins in (256, 4096):
        inputs = [(torch.randint(bins, (1 << 26,), dtype=torch.int32, device="cuda"), bins) for _ in range(SETS)]
        yield Case(f"histogram {bins} bins", functions, inputs, lambda x, n: x.bincount(minlength=n).double(), 0)


def outputs(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if torch.is_tensor(result) else tuple(result)


def compare(case: Case) -> None:
    last = case.inputs[(CALLS - 1) % SETS]
    expected = outputs(
        case.reference(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in last))
    )

    def time_of(function: Callable[..., Any]) -> float:
        time, result = microseconds(lambda i: function(*case.inputs[i % SETS]), CALLS, 9)
        for actual, wanted in zip(outputs(result), expected, strict=True):
            error = relative_error(actual, wanted)
            assert error <= case.tolerance, f"{case.name}: {function} has a relative error of {error:.1e}"
        return time

    time_in_turn("Example", case.name, case.functions, time_of)


EXAMPLES = {
    "softmax": softmax_cases,
    "layer_norm": layer_norm_cases,
    "transpose": transpose_cases,
    "attention": attention_cases,
    "histogram": histogram_cases,
}

if __name__ == "__main__":
    for case in chosen_cases(EXAMPLES):
        compare(case)
