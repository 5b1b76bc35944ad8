"""Finds the work on 16-bit floats that hardware does two elements at a time, and that need not pass through f32.

The tracer writes every conversion and product by way of f32. The forms here round to the same values: f16 holds every
FP8 value, and f32 holds the product of two 16-bit floats.
"""

from __future__ import annotations

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Program, Value
from flydsl.lowering.rewrite.simplify import remove_dead


def pair_up(program: Program) -> None:
    for op in program.body.walk():
        if op.name != "cast" or op.result.dtype not in (dtypes.f16, dtypes.bf16):
            continue
        dtype, wide = op.result.dtype, op.operands[0]
        if dtype is dtypes.f16 and (code := _widened_from(wide, dtypes.f8e4m3fn)):
            op.operands = [code]
        elif wide.op and wide.op.name == "mul" and wide.shape:
            a, b = (_widened_from(factor, dtype) for factor in wide.op.operands)
            if a and b:
                op.name, op.operands = "mul", [a, b]
    remove_dead(program.body)


def _widened_from(value: Value, dtype: DType) -> Value | None:
    op = value.op
    return op.operands[0] if op and op.name == "cast" and op.operands[0].dtype is dtype else None
