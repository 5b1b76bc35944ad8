"""`examples/gemm.py` beside cuBLAS, in bf16 at shapes that are square, shallow, flat and ragged."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from comparing import time_in_turn
from timing import microseconds, relative_error

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gemm import matmul

SHAPES = (4096, 4096, 4096), (8192, 8192, 512), (16384, 3584, 384), (256, 7168, 7168), (4000, 5000, 3000)  # M, N, K
SETS = 4


def compare(row: str, a: torch.Tensor, b: torch.Tensor) -> None:
    expected = a[-1].double() @ b[-1].double()

    def time_of(function: Callable[..., torch.Tensor]) -> float:
        time, out = microseconds(lambda i: function(a[i % SETS], b[i % SETS]), 16, 5)
        assert relative_error(out, expected) < 3e-3
        return time

    time_in_turn("bf16: M × N × K", row, {"flydsl": matmul, "torch": torch.matmul}, time_of)


if __name__ == "__main__":
    for m, n, k in SHAPES:
        a = torch.randn(SETS, m, k, device="cuda").bfloat16()
        b = torch.randn(SETS, k, n, device="cuda").bfloat16()
        compare(f"{m} × {n} × {k}", a, b)
        if m == n == k:
            compare("The same, with `b` transposed", a, b.mT)
