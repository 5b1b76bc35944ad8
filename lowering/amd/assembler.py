"""LLVM IR to a linked code object."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys

from flydsl.errors import ToolchainError
from flydsl.lowering.target import Target
from flydsl.lowering.tools import Resources, identify, run_on_file


def find_linker() -> list[str]:
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin")
    if found := shutil.which("ld.lld", path=rocm) or shutil.which("ld.lld"):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "ld.lld"]
    raise ToolchainError("making an AMD code object needs ld.lld: install ROCm, or pip install ziglang")


def assemble(llvm_ir: str, assembly: str, target: Target) -> bytes:
    from flydsl.lowering.codegen import to_object  # a hit in the cache must not import LLVM

    return run_on_file([*find_linker(), "-shared"], to_object(llvm_ir, target))[0]


def resources(assembly: str, target: Target) -> Resources:
    fields = "vgpr_count", "private_segment_fixed_size"
    registers, spilled = (int(re.findall(rf"\.{field}: +(\d+)", assembly)[0]) for field in fields)
    return Resources(registers, spilled, ())


def identity() -> str:
    return identify(find_linker()[0])
