"""`examples/gemm.py` beside cuBLAS, in bf16 at 4096³."""

import sys
from pathlib import Path

import torch
from figures import record
from timing import microseconds, relative_error

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gemm import matmul

SIZE = 4096
SETS = 4

if __name__ == "__main__":
    a, b = torch.randn(2, SETS, SIZE, SIZE, device="cuda").bfloat16()
    for name, right in (("a @ b", b), ("a @ b.T", b.mT)):
        expected = a[-1].double() @ right[-1].double()
        times = {matmul: [], torch.matmul: []}
        for function in [*times] * 3:  # in turn, as the clock drops when the card warms up
            time, out = microseconds(lambda i: function(a[i % SETS], right[i % SETS]), 16, 9)  # noqa: B023
            assert relative_error(out, expected) < 3e-3
            times[function].append(time)
        for column, each in zip(("flydsl", "torch"), times.values()):
            record(f"bf16 at {SIZE}³", f"`{name}`", column, sorted(each)[1])
