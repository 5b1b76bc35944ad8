"""Checks a program against its ops' declarations, and that each value is made before it is used."""

from __future__ import annotations

from flydsl.ir.graph import Block, Malformed, Op, Value, require
from flydsl.ir.program import Program


def verify(program: Program) -> None:
    _verify_block(program.body, set())


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.arguments)
    for op in block.ops:
        try:
            _verify_op(op, visible)
        except Malformed as broken:
            raise Malformed(f"the {op.name} at {op.location.file}:{op.location.line} breaks a rule: {broken}") from None
        for inner in op.blocks:
            _verify_block(inner, visible)
        visible.update(op.results)
    require(visible.issuperset(block.yields), "a block yields only values that it can see")
    visible.difference_update(block.arguments)
    for op in block.ops:
        visible.difference_update(op.results)


def _verify_op(op: Op, visible: set[Value]) -> None:
    require(visible.issuperset(op.operands), "each operand is a value that was made earlier")
    require(op.result_types() == [value.type for value in op.results], "the results have the types that it declares")
    require(all(value.op is op for value in op.results), "the results know their op")
