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

import torch
from figures import optional, record

import flydsl as fly
from flydsl import kernels

EAGER, LAUNCH = "Host time, µs", "A warm launch with three tensors"

# Prints the seconds from after `import torch` to the first handoff's result, and the process's peak memory in GB.
FIRST_CALL = """
import resource, sys, time, torch
device = sys.argv[1]
def untouched(dtype, *shape):
    return torch.empty(shape, dtype=torch.uint8, device=device).view(dtype)
x, logits, bias = torch.randn(1, 3584).bfloat16(), torch.randn(1, 896), torch.zeros(896).bfloat16()
inputs = [tensor.to(device) for tensor in (x, logits, bias)]
inputs += [untouched(torch.float4_e2m1fn_x2, 896, *shape) for shape in ((768, 1792), (3584, 192))]
inputs += [untouched(torch.float8_e8m0fnu, *shape) for shape in ((688128, 112), (3211264, 16))]
start = time.perf_counter()
from flydsl import kernels
request = kernels.KimiK3MXFP4ExpertRequest(*inputs, w13_layout="gate_up_separated_preshuffled")
kernels.kimi_k3_mxfp4_expert_handoff(request).expert_output.cpu()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


@fly.kernel
def add(a: fly.Tensor, b: fly.Tensor, out: fly.Tensor) -> None:
    i = fly.block_id(0) * 1024 + fly.arange(1024)
    out[i] = a[i] + b[i]


def host_microseconds(call: Callable[[], object]) -> float:
    """Batches are short enough never to fill the GPU's queue."""
    times = []
    for _ in range(101):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(times)


def time_triton(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
    import triton
    import triton.language as tl

    @triton.jit
    def triton_add(a, b, out):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + i, tl.load(a + i) + tl.load(b + i))

    return host_microseconds(lambda: triton_add[(1,)](a, b, out))


def launches() -> None:
    a, b, out = (torch.randn(1024, device="cuda") for _ in range(3))
    record(EAGER, LAUNCH, "flydsl", host_microseconds(lambda: add[1](a, b, out)))
    assert torch.equal(out, a + b)
    with optional("Triton"):
        record(EAGER, LAUNCH, "Triton", time_triton(a, b, out))
    record(EAGER, LAUNCH, "`torch.add`", host_microseconds(lambda: torch.add(a, b, out=out)))


def handoff() -> None:
    def untouched(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device="cuda").view(dtype)

    def request() -> kernels.KimiK3MXFP4ExpertRequest:
        weights = [untouched(torch.float4_e2m1fn_x2, 896, *shape) for shape in ((768, 1792), (3584, 192))]
        weights += [untouched(torch.float8_e8m0fnu, *shape) for shape in ((688128, 112), (3211264, 16))]
        return kernels.KimiK3MXFP4ExpertRequest(*inputs, *weights, w13_layout="gate_up_separated_preshuffled")

    inputs = [x.cuda() for x in (torch.randn(1, 3584).bfloat16(), torch.randn(1, 896), torch.zeros(896).bfloat16())]
    layers = itertools.cycle([request() for _ in range(4)])
    eager = host_microseconds(lambda: kernels.kimi_k3_mxfp4_expert_handoff(next(layers)))
    record(EAGER, "An eager handoff, with four layers in turn", "flydsl", eager)
    read = operator.attrgetter(*(field.name for field in dataclasses.fields(kernels.KimiK3MXFP4ExpertResult)))
    whole = host_microseconds(lambda: read(kernels.kimi_k3_mxfp4_expert_handoff(next(layers))))
    record(EAGER, "The same, reading all six tensors of its routing", "flydsl", whole)


def first_calls(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Python's own bytecode cache is on, as it is in an installed package. One run fills it.
        base = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
        base |= {"CUDA_CACHE_DISABLE": "1"}
        runs = (None, "spare", "0"), ("With an empty cache", "kept", "0"), ("In a second process", "kept", "1")
        for name, cache, run_only in runs:
            settings = base | {"FLYDSL_CACHE_DIR": f"{folder}/{cache}", "FLYDSL_RUN_ONLY": run_only}
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL, device], env=settings, cwd=folder)
            seconds, memory = map(float, printed.split())
            if name:
                for column, value in (("Seconds", seconds), ("GB of host memory", memory)):
                    record("From `import torch` to the first handoff's result", name, column, value)


if __name__ == "__main__":
    if torch.cuda.is_available():
        launches()
        handoff()
    first_calls("cuda" if torch.cuda.is_available() else "cpu")
