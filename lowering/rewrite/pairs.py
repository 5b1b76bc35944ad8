"""Finds the work on 16-bit floats that hardware does two elements at a time, and that need not pass through f32.

The tracer writes all conversions and arithmetic by way of f32. The forms here round to the same values: f16 holds every
FP8 value, and f32 has so many more bits than a 16-bit float that rounding a sum or a product twice changes nothing.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks
from flydsl.lowering.rewrite.dead_code import remove_dead
from flydsl.lowering.target import Target

_HALVES = {dtypes.f16: np.float16, dtypes.bf16: ml_dtypes.bfloat16}
_F16_LARGEST = 65504


def pair_up(program: Program, target: Target) -> None:
    for block in all_blocks(program.body):
        original = block.ops
        block.ops = []
        for op in original:
            paired = _paired(op, block, target)
            block.ops.append(paired.take_over(op.result, op.location) if paired else op)
    remove_dead(program.body)


def _paired(op: Op, block: Block, target: Target) -> Op | None:
    if not isinstance(op, ops.Cast) or op.dtype not in _HALVES:
        return None
    if op.dtype is dtypes.f16 and (code := _narrow(op.x, dtypes.f8e4m3fn, block)):
        return ops.PairedWidening(code)
    wide = op.x.op
    kinds = ("add", "sub", "mul") if f"{op.dtype}_pairs" in target.instructions else ("mul",)
    if isinstance(wide, ops.Binary) and wide.kind in kinds and op.x.shape:
        a = _narrow(wide.a, op.dtype, block)
        b = _narrow(wide.b, op.dtype, block)
        if a and b:
            return ops.PairedBinary(wide.kind, a, b)
    return None


def _narrow(value: Value, dtype: DType, block: Block) -> Value | None:
    """The same numbers in a narrower type, if they came from one or are a constant that it holds."""
    if value.dtype is not dtypes.f32:
        return None
    match op := value.op:
        case ops.Cast() if op.x.dtype is dtype:
            return op.x
        case ops.Reshape() if source := _narrow(op.x, dtype, block):
            return block.add(ops.Reshape(source, op.shape), op.location)
        case ops.Constant() if dtype in _HALVES:
            number = np.uint32(op.value).view(np.float32)
            if abs(number) <= _F16_LARGEST and number.astype(_HALVES[dtype]) == number:
                return block.add(ops.Constant(dtypes.encode(float(number), dtype), dtype), op.location)
    return None
