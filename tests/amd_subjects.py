"""The kernels whose loops are counted on AMD's targets, for the tests and for `benchmarks/amd_loops.py`."""

import contextlib
import io
import runpy
from pathlib import Path

import torch

import flydsl as fly
from flydsl.cli.subjects import expand, record
from flydsl.lowering import pipeline
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.vendors import vendor_of
from flydsl.runtime.launch.recording import Recorder

TARGETS = ("gfx942", "gfx950")
EXAMPLES = Path(__file__).parents[1] / "examples"
TOKENS = (1, 16, 2048)

# The examples and the models that have a loop of matrix instructions.
SUBJECTS = (
    *(f"{name}.py" for name in ("gemm", "attention", "int4_matmul", "int8_matmul", "mla_decode")),
    *("kimi_k3", "minimax_m2.5", "deepseek_v4", "mla_decode heads=12"),
)
TILES = (
    ("gemm", {"M": 128, "N": 128, "K": 64}),
    ("gemm", {"M": 128, "N": 256, "K": 64}),
    ("attention", {"M": 128, "N": 64, "D": 64}),
    ("attention", {"M": 128, "N": 64, "D": 128}),
)


def with_tile(example, tile, target):
    """An example's kernel. The sizes that it does not take as arguments must be the tile's."""
    names = runpy.run_path(str(EXAMPLES / f"{example}.py"))
    assert all(names.get(name, size) == size for name, size in tile.items())
    if example == "gemm":
        matrices = (torch.empty(512, 512, dtype=torch.bfloat16, device="meta") for _ in range(3))
        return fly.compile(names["gemm"], *matrices, N=tile["N"], target=target)
    heads = (torch.empty(2, 8, 512, tile["D"], dtype=torch.bfloat16, device="meta") for _ in range(4))
    return fly.compile(names["flash"], *heads, N=tile["N"], D=tile["D"], target=target)


def with_looped_products(subject, target, tokens=TOKENS):
    """The kernels that a subject launches, as far as they may have a loop of matrix instructions."""
    recorder = Recorder()
    with contextlib.redirect_stdout(io.StringIO()):
        for each in expand([str(EXAMPLES / subject) if subject.endswith(".py") else subject]):
            record(recorder, each, target, tokens)
    kernels = (noted.specialisation.compiled for noted in recorder.noted.values())
    multiplying = (kernel for kernel in kernels if " dot(" in kernel.ir)  # so that the others are never lowered
    return [kernel for kernel in multiplying if "scf.while" in kernel.mlir and "amd.mfma" in kernel.mlir]


def conflicts(kernel):
    """The cycles of its slowest access to a stage, over the fewest that such an access can take."""
    program = kernel._program
    target = kernel._target
    schedule = pipeline.plan(program, target, vendor_of(target).backend(target).units, BuildTime(program, target))
    return max((storage.conflicts for storage in schedule.storage.values()), default=1)
