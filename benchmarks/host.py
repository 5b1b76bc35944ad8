"""What the host pays: a warm launch, an eager handoff, the first compilation, and the start of a second process."""

import dataclasses
import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import first_call
import torch
from figures import optional, record
from first_call import LAYOUT, handoff_tensors

import flydsl as fly
from flydsl import kernels

EAGER = "Host time, µs"
LAUNCH = "A warm launch with three tensors"


@fly.kernel
def add(a: fly.Tensor, b: fly.Tensor, out: fly.Tensor) -> None:
    i = fly.block_id(0) * 1024 + fly.arange(1024)
    out[i] = a[i] + b[i]


def host_microseconds(*calls: Callable[[], object]) -> list[float]:
    """The calls take turns, so that a busy host slows them alike. No batch is long enough to fill the GPU's queue."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(201):
        for call, taken in zip(calls, times):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            taken.append((time.perf_counter() - start) / 200 * 1e6)
    return [statistics.median(taken) for taken in times]


def in_triton(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
    import triton
    import triton.language as tl

    @triton.jit
    def triton_add(a, b, out):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + i, tl.load(a + i) + tl.load(b + i))

    triton_add[(1,)](a, b, out)
    return lambda: triton_add[(1,)](a, b, out)


def launches() -> None:
    a, b, out = (torch.randn(1024, device="cuda") for _ in range(3))
    calls = {"flydsl": lambda: add[1](a, b, out), "`torch.add`": lambda: torch.add(a, b, out=out)}
    with optional("Triton"):
        calls["Triton"] = in_triton(a, b, out)
    for (name, call), taken in zip(calls.items(), host_microseconds(*calls.values())):
        out.zero_()
        call()
        assert torch.equal(out, a + b), name
        record(EAGER, LAUNCH, name, taken)


def handoff() -> None:
    requests = [kernels.KimiK3MXFP4ExpertRequest(*handoff_tensors("cuda"), w13_layout=LAYOUT) for _ in range(4)]
    unreplayed = kernels.kimi_k3_mxfp4_expert_handoff(requests[0])
    layers = itertools.cycle(requests)
    (eager,) = host_microseconds(lambda: kernels.kimi_k3_mxfp4_expert_handoff(next(layers)))
    record(EAGER, "An eager handoff, with four layers in turn", "flydsl", eager)
    read = operator.attrgetter(*(field.name for field in dataclasses.fields(unreplayed)))
    (whole,) = host_microseconds(lambda: read(kernels.kimi_k3_mxfp4_expert_handoff(next(layers))))
    record(EAGER, "The same, reading all six tensors of its routing", "flydsl", whole)
    assert torch.equal(kernels.kimi_k3_mxfp4_expert_handoff(requests[0]).expert_output, unreplayed.expert_output)


def first_calls(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Python's own bytecode cache is on, as it is in an installed package. One run fills it.
        base = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
        base |= {"CUDA_CACHE_DISABLE": "1"}
        runs = (None, "spare", "0"), ("With an empty cache", "kept", "0"), ("In a second process", "kept", "1")
        for name, cache, run_only in runs:
            settings = base | {"FLYDSL_CACHE_DIR": f"{folder}/{cache}", "FLYDSL_RUN_ONLY": run_only}
            printed = subprocess.check_output([sys.executable, first_call.__file__, device], env=settings, cwd=folder)
            seconds, memory = map(float, printed.split())
            if name:
                for column, value in (("Seconds", seconds), ("GB of host memory", memory)):
                    record("From `import torch` to the first handoff's result", name, column, value)


if __name__ == "__main__":
    first_calls("cuda" if torch.cuda.is_available() else "cpu")  # first, as a child inherits this process's peak memory
    if torch.cuda.is_available():
        launches()
        handoff()
