"""Corrects the assembler's choice of registers, by compiling again for a block more or fewer on a multiprocessor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from flydsl.lowering.analysis import occupancy
from flydsl.lowering.binary.tools import Assembler, Code, Resources
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram

_FEW_BLOCKS = 2  # beside more, another gains little
_FEW_REGISTERS = 16  # that the assembler can usually do without


def are_in_doubt(program: ThreadProgram, target: Target) -> bool:
    """Whether the assembler is known to choose badly here, and has been given no limit."""
    has_limit = program.blocks_per_sm or program.max_registers
    return not has_limit and (program.wastes_registers or target.spills_early)


def corrected(
    program: ThreadProgram, target: Target, assembler: Assembler, compile: Callable[[ThreadProgram], Code]
) -> Code:
    """The second attempt is kept only if it neither spills nor changes what the assembler warns of."""
    code = compile(program)
    usual = assembler.resources(code.assembly, target)
    choose = _a_block_more if program.wastes_registers else _a_block_fewer
    blocks = choose(program, target, usual)
    if blocks is None:
        return code
    second = compile(dataclasses.replace(program, blocks_per_sm=blocks))
    needs = assembler.resources(second.assembly, target)
    return code if needs.spilled_bytes or needs.warnings != usual.warnings else second


def _a_block_more(program: ThreadProgram, target: Target, usual: Resources) -> int | None:
    """If few fit, and a few registers fewer would let another."""
    fewer_registers = max(usual.registers - _FEW_REGISTERS, 1)
    fitting = occupancy.blocks_per_sm(target, program.threads, program.shared_bytes, usual.registers)
    could_fit = occupancy.blocks_per_sm(target, program.threads, program.shared_bytes, fewer_registers)
    return fitting + 1 if fitting < could_fit and fitting <= _FEW_BLOCKS else None


def _a_block_fewer(program: ThreadProgram, target: Target, usual: Resources) -> int | None:
    """If the assembler has spilled. It cannot see the launch's shared memory, which may leave room for fewer still."""
    if not usual.spilled_bytes:
        return None
    by_registers = occupancy.blocks_per_sm(target, program.threads, 0, usual.registers)
    by_shared_memory = occupancy.blocks_per_sm(target, program.threads, program.shared_bytes, registers=1)
    return max(min(by_registers - 1, by_shared_memory), 1)
