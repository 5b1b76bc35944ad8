"""`examples/gemm.py` beside cuBLAS, in bf16 at shapes that are square, shallow, flat and ragged."""

import statistics
import sys
from pathlib import Path

import torch
from figures import record
from timing import microseconds, relative_error

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gemm import matmul

SHAPES = (4096, 4096, 4096), (8192, 8192, 512), (16384, 3584, 384), (256, 7168, 7168), (4000, 5000, 3000)  # M, N, K
SETS = 4


def compare(row: str, a: torch.Tensor, b: torch.Tensor) -> None:
    expected = a[-1].double() @ b[-1].double()
    times = {matmul: [], torch.matmul: []}
    for function in [*times] * 3:  # in turn, as the clock drops when the card warms up
        time, out = microseconds(lambda i: function(a[i % SETS], b[i % SETS]), 16, 5)  # noqa: B023
        assert relative_error(out, expected) < 3e-3
        times[function].append(time)
    for column, each in zip(("flydsl", "torch"), times.values()):
        record("bf16: M × N × K", row, column, statistics.median(each))


if __name__ == "__main__":
    for m, n, k in SHAPES:
        a = torch.randn(SETS, m, k, device="cuda").bfloat16()
        b = torch.randn(SETS, k, n, device="cuda").bfloat16()
        compare(f"{m} × {n} × {k}", a, b)
        if m == n == k:
            compare("The same, with `b` transposed", a, b.mT)
