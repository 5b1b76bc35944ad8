"""PTX to a cubin, with no GPU. A launch has the driver do this instead."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

from flydsl.errors import ToolchainError
from flydsl.lowering.nvidia import processor
from flydsl.lowering.target import Target
from flydsl.lowering.tools import Resources, identify, run_on_file


def find_ptxas() -> str:
    packaged = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    if found := next((str(path) for path in packaged if path.is_file()), None) or shutil.which("ptxas"):
        return found
    raise ToolchainError("making a cubin with no GPU needs ptxas: pip install nvidia-cuda-nvcc-cu12")


def _run(assembly: str, target: Target, option: str) -> tuple[bytes, str]:
    try:
        return run_on_file([find_ptxas(), f"--gpu-name={processor(target)}", option], assembly.encode())
    except ToolchainError as error:
        if "option 'gpu-name'" not in str(error):
            raise
    raise ToolchainError(f"{find_ptxas()} does not support {target.name}: pip install nvidia-cuda-nvcc-cu12")


def assemble(llvm_ir: str, assembly: str, target: Target) -> bytes:
    return _run(assembly, target, "-lineinfo")[0]


def resources(assembly: str, target: Target) -> Resources:
    _, said = _run(assembly, target, "--verbose")
    registers, spilled = (int(re.findall(each, said)[0]) for each in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Resources(
        registers, spilled, tuple(re.findall(r"Potential Performance Loss: (.*?)(?: in the func.*)?$", said, re.M))
    )


def identity() -> str:
    return identify(find_ptxas())
