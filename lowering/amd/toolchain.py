"""Finds a clang and an ld.lld for AMD's GPUs, as the LLVM that MLIR's bindings come with has no such back end.

They are those of the `amd` extra if it is installed, and otherwise ROCm's. The path is never searched.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

from flydsl.errors import ToolchainError
from flydsl.lowering.binary.tools import Tool, identify, identify_package, packaged, pip_install
from flydsl.lowering.target import Target

_OLDEST = (22, 1)  # that reads the LLVM IR that MLIR writes. 22.0 is a snapshot from before that release


def _rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "llvm", "bin")


def find(program: str) -> Tool:
    """`program` is "clang" or "ld.lld"."""
    remedy = f"get flydsl's `amd` extra, with {pip_install('ziglang')}"
    zig = packaged("ziglang", "zig")
    if zig is not None:
        # These two commands go straight to LLVM's own. Unlike `zig cc`, they keep no cache and need no home folder.
        return _new_enough(Tool((str(zig), program), remedy))
    in_rocm = _rocm_folder() / program
    if not in_rocm.exists():
        raise ToolchainError(f"compiling for an AMD GPU needs {program}: {remedy}")
    return _new_enough(Tool((str(in_rocm),), remedy))


@functools.cache
def _new_enough(tool: Tool) -> Tool:
    version = tool.version()
    if version < _OLDEST:
        found, needed = (f"{major}.{minor}" for major, minor in (version, _OLDEST))
        raise ToolchainError(f"{tool} is too old, with LLVM {found} where {needed} is needed: {tool.remedy}")
    return tool


def clang(options: list[str], source: str, target: Target) -> bytes:
    machine = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target.name}"]
    leaving_no_files = ["--no-default-config", "-fno-crash-diagnostics"]
    return find("clang").pipe([*machine, *leaving_no_files, *options, "-", "-o", "-"], source.encode())


def identity() -> str | None:
    in_rocm = (_rocm_folder() / program for program in ("clang", "ld.lld"))
    return identify_package("ziglang", "zig") or identify(in_rocm)
