"""LLVM IR to AMDGPU assembly."""

from __future__ import annotations

import re

from flydsl.errors import ToolchainError
from flydsl.lowering.amd import toolchain
from flydsl.lowering.amd.assembler import resources
from flydsl.lowering.amd.toolchain import identity as identity
from flydsl.lowering.binary.tools import LLVM_OPTIONS
from flydsl.lowering.target import Target

_OPTIONS = (
    *("-x", "ir", "-S", "-O3", "-nogpulib", "-ffp-contract=off"),
    *(word for option in LLVM_OPTIONS for word in ("-mllvm", option)),
)
_AUTHORS_CHOICE = ("-fno-slp-vectorize", "-fno-vectorize", "-fno-unroll-loops")
_ALREADY_OPTIMISED = ("-Xclang", "-disable-llvm-passes")
_LOADS_FIRST = ("-mllvm", "-amdgpu-sched-strategy=max-memory-clause")
_BASIC_ALLOCATOR = ("-mllvm", "-vgpr-regalloc=basic", "-mllvm", "-sgpr-regalloc=basic")

_OF_ATTENTION = ("@llvm.amdgcn.mfma.f32.32x32", "@llvm.amdgcn.exp2.")
_ARITHMETIC = re.compile(r"= (?:f?add|f?sub|f?mul|[if]cmp|select|tail call float) ")
_MUCH_ARITHMETIC = 1000  # such instructions
_HUGE = 8000  # lines of LLVM IR
_TOO_LONG_TO_PAIR = 32000  # the same, before it is optimised
_AVOIDABLE_SPILL = 256  # bytes that the basic allocator may spill where the usual one would spill none
_CROWDED = 384  # registers


def optimise(llvm_ir: str, target: Target) -> str:
    options = [*_OPTIONS, *_AUTHORS_CHOICE, "-emit-llvm", "-fverify-intermediate-code", "-Wno-override-module"]
    if all(name in llvm_ir for name in _OF_ATTENTION) and llvm_ir.count("\n") < _TOO_LONG_TO_PAIR:
        options.append("-fslp-vectorize")  # a softmax between large products takes f32 in pairs
    return toolchain.clang(options, llvm_ir, target).decode()


def to_assembly(llvm_ir: str, target: Target) -> str:
    options = [*_OPTIONS, *_ALREADY_OPTIMISED, "-fno-verbose-asm", "-fno-addrsig"]
    if "@llvm.amdgcn.mfma.scale." in llvm_ir:
        # Of all the instructions that lanes execute together, LLVM 22 fails to mark only this one as convergent.
        # So it would sink it, and the arithmetic of its operands, into a branch that some lanes skip.
        options += ["-mllvm", "-disable-machine-sink"]
    if quick := _quickly_allocated(options, llvm_ir, target):
        return quick
    if _has_loop_of_products(llvm_ir):
        eager = toolchain.clang([*options, *_LOADS_FIRST], llvm_ir, target).decode()
        if not resources(eager, target).spilled_bytes:
            return eager
    return toolchain.clang(options, llvm_ir, target).decode()


def _has_loop_of_products(llvm_ir: str) -> bool:
    """In which LLVM's usual schedule, to save registers, reads each operand only just before it is needed."""
    return "@llvm.amdgcn.mfma." in llvm_ir and " = phi " in llvm_ir


def _quickly_allocated(options: list[str], llvm_ir: str, target: Target) -> str | None:
    """What LLVM's basic register allocator makes of a long kernel, if the usual one would be slow and little better.

    Whenever no register is free, the usual one tries each of 512 against each other. That can take minutes, and still
    end in spills.
    """
    if len(_ARITHMETIC.findall(llvm_ir)) < _MUCH_ARITHMETIC:
        return None
    try:
        assembly = toolchain.clang([*options, *_BASIC_ALLOCATOR], llvm_ir, target).decode()
    except ToolchainError:  # the usual allocator succeeds, or else has its own error
        return None
    needs = resources(assembly, target)
    spills_anyway = needs.spilled_bytes > _AVOIDABLE_SPILL
    # Only the sums of matrix instructions are at home in the upper 256 registers.
    is_crowded = needs.registers > _CROWDED and "@llvm.amdgcn.mfma." not in llvm_ir
    is_huge_and_fits = llvm_ir.count("\n") > _HUGE and not needs.spilled_bytes
    return assembly if spills_anyway or is_crowded or is_huge_and_fits else None


def describe() -> str:
    """For `flydsl doctor`. It starts each tool."""
    toolchain.find("ld.lld")
    clang = toolchain.find("clang")
    major, minor = clang.version()
    return f"LLVM {major}.{minor}, {clang}"
