"""Turns each access through a pointer that is chosen at run time into branches, with an arm for each tensor.

Every access then names one tensor, as the checks of bounds and of races need.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from flydsl.runtime.emulator.program import Instruction, Region

_Selects = Mapping[int, Instruction]  # of pointers, by their results


def with_fixed_pointers(body: Region) -> Region:
    selects = {op.results[0]: op for op in body.walk() if op.name == "arith.select" and op.types == [None]}
    if selects:
        conditions = {select.operands[0] for select in selects.values()}
        _rewrite(body, selects, never_freed=conditions | selects.keys())
    return body


def _rewrite(region: Region, selects: _Selects, never_freed: set[int]) -> None:
    kept = [op for op in region.instructions if not (op.results and op.results[0] in selects)]
    for op in kept:
        op.last_uses = [number for number in op.last_uses if number not in never_freed]
        for inner in op.regions:
            _rewrite(inner, selects, never_freed)
    region.fill([_branched(op, selects) for op in kept])


def _branched(op: Instruction, selects: _Selects) -> Instruction:
    chosen = next((number for number in op.operands if number in selects), None)
    if chosen is None:
        return op
    condition, *pointers = selects[chosen].operands
    arms = []
    for pointer in pointers:
        operands = [pointer if number == chosen else number for number in op.operands]
        access = dataclasses.replace(op, operands=operands, last_uses=[])
        arms.append(Region([], [_branched(access, selects)], op.results))
    return dataclasses.replace(op, name="scf.if", operands=[condition], attrs={}, regions=arms)
