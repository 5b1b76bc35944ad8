"""LLVM IR to AMDGPU assembly."""

from __future__ import annotations

from flydsl.lowering.amd import toolchain
from flydsl.lowering.amd.toolchain import identity as identity
from flydsl.lowering.binary.tools import LLVM_OPTIONS
from flydsl.lowering.target import Target

_OPTIONS = (
    *("-x", "ir", "-S", "-O3", "-nogpulib", "-ffp-contract=off"),
    *(word for option in LLVM_OPTIONS for word in ("-mllvm", option)),
)
_AUTHORS_CHOICE = ("-fno-slp-vectorize", "-fno-vectorize", "-fno-unroll-loops")
_ALREADY_OPTIMISED = ("-Xclang", "-disable-llvm-passes")


def optimise(llvm_ir: str, target: Target) -> str:
    options = [*_OPTIONS, *_AUTHORS_CHOICE, "-emit-llvm", "-fverify-intermediate-code", "-Wno-override-module"]
    return toolchain.clang(options, llvm_ir, target).decode()


def to_assembly(llvm_ir: str, target: Target) -> str:
    options = [*_OPTIONS, *_ALREADY_OPTIMISED, "-fno-verbose-asm", "-fno-addrsig"]
    if "@llvm.amdgcn.mfma.scale." in llvm_ir:
        # Of all the instructions that lanes execute together, LLVM 22 fails to mark only this one as convergent.
        # So it would sink it, and the arithmetic of its operands, into a branch that some lanes skip.
        options += ["-mllvm", "-disable-machine-sink"]
    return toolchain.clang(options, llvm_ir, target).decode()


def describe() -> str:
    """For `flydsl doctor`. It starts each tool."""
    toolchain.find("ld.lld")
    clang = toolchain.find("clang")
    major, minor = clang.version()
    return f"LLVM {major}.{minor}, {clang}"
