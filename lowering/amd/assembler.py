"""AMDGPU assembly to a linked code object."""

from __future__ import annotations

import re

from flydsl.lowering.amd import toolchain
from flydsl.lowering.amd.toolchain import identity as identity
from flydsl.lowering.binary.tools import Resources
from flydsl.lowering.target import Target


def assemble(assembly: str, target: Target) -> bytes:
    relocatable = toolchain.clang(["-x", "assembler", "-c"], assembly, target)
    return toolchain.find("ld.lld").pipe(["-shared", "/dev/stdin", "-o", "-"], relocatable)


def resources(assembly: str, target: Target) -> Resources:
    fields = "vgpr_count", "private_segment_fixed_size"
    registers, spilled = (int(re.findall(rf"\.{field}: +(\d+)", assembly)[0]) for field in fields)
    return Resources(registers, spilled, ())
