"""Finds the work on 16-bit floats that hardware does two elements at a time, and that need not pass through f32.

The tracer writes every conversion and product by way of f32. The forms here round to the same values: f16 holds every
FP8 value, and f32 holds the product of two 16-bit floats.
"""

from __future__ import annotations

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks
from flydsl.lowering.rewrite.dead_code import remove_dead


def pair_up(program: Program) -> None:
    for block in all_blocks(program.body):
        for index, op in enumerate(block.ops):
            if paired := _paired(op):
                block.ops[index] = paired.take_over(op.result, op.location)
    remove_dead(program.body)


def _paired(op: Op) -> Op | None:
    if not isinstance(op, ops.Cast) or op.dtype not in (dtypes.f16, dtypes.bf16):
        return None
    code = _widened_from(op.x, dtypes.f8e4m3fn)
    if code and op.dtype is dtypes.f16:
        return ops.PairedWidening(code)
    product = op.x.op
    if isinstance(product, ops.Binary) and product.kind == "mul" and op.x.shape:
        a = _widened_from(product.a, op.dtype)
        b = _widened_from(product.b, op.dtype)
        if a and b:
            return ops.PairedProduct(a, b)
    return None


def _widened_from(value: Value, dtype: DType) -> Value | None:
    op = value.op
    return op.x if isinstance(op, ops.Cast) and op.x.dtype is dtype else None
