"""Restates each `dot` in the type, and with the orientation, that suit the target's matrix units."""

from __future__ import annotations

import dataclasses

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks
from flydsl.lowering.target import Target


def adapt_dots(program: Program, target: Target) -> None:
    for block in all_blocks(program.body):
        original = block.ops
        block.ops = []
        for op in original:
            if isinstance(op, ops.Dot):
                _adapt(op, block, target)
            else:
                block.ops.append(op)


def _adapt(dot: ops.Dot, block: Block, target: Target) -> None:
    if all(each.precision != dot.precision for each in target.matrix_instructions):
        dot.precision = "exact"
    dot.compute = _compute_type(dot, target)
    unsigned = [name for name in "ab" if getattr(dot, name).dtype is dtypes.u8]
    if unsigned and "unsigned_products" not in target.instructions:
        _make_signed(dot, unsigned[0], block, target)
    elif _is_better_transposed(dot, target):
        _transpose(dot, block)
    else:
        block.ops.append(dot)


def _make_signed(dot: ops.Dot, side: str, block: Block, target: Target) -> None:
    """With its top bit flipped, a u8 reads as an i8 that is 128 less. A second product makes up for that."""

    def add(op: Op) -> Value:
        return block.add(op, dot.location)

    def product(operand: Value) -> Value:
        zeros = add(ops.Broadcast(add(ops.Constant(0, dtypes.i32)), dot.result.shape))
        part = dataclasses.replace(dot, start=zeros).place(block, dot.location)
        setattr(part, side, operand)
        result = part.result
        _adapt(part, block, target)
        return result

    unsigned: Value = getattr(dot, side)
    lowered = add(ops.Bitcast(add(ops.Binary("xor", unsigned, add(ops.Constant(0x80, dtypes.u8)))), dtypes.i8))
    shortfall = add(ops.Broadcast(add(ops.Constant(-128, dtypes.i8)), unsigned.shape))
    total = add(ops.Binary("sub", product(lowered), product(shortfall)))
    total = add(ops.Cast(total, dot.start.dtype))
    block.ops.append(ops.Binary("add", dot.start, total).take_over(dot.result, dot.location))


def _compute_type(dot: ops.Dot, target: Target) -> DType:
    """The narrowest type of the target's matrix units in which the products are exact.

    f16 lacks the range for scaled MXFP4. So an f16 operand beside it is multiplied as two bf16 that add up to it.
    """
    if dot.compute.is_integer:
        return dot.compute
    available = {instruction.dtype for instruction in target.matrix_instructions}
    types = {dot.a.dtype, dot.b.dtype}
    scaled = {(dot.sides[side].dtype, scale.dtype) for side, scale in dot.scales.items()}
    if types == {dtypes.f4e2m1, dtypes.f16} and scaled == {(dtypes.f4e2m1, dtypes.e8m0)} and dtypes.bf16 in available:
        return dtypes.bf16
    has_own_way = any(f"{each}_conversions" in target.instructions for each in (dtypes.f8e4m3fn, dtypes.f8e4m3fnuz))
    is_widened_in_pairs = types == {dtypes.f8e4m3fn} and not has_own_way  # to f16, and not one by one to f32
    preferred = dtypes.f16 if is_widened_in_pairs else dot.compute
    options = [dtype for dtype in (preferred, dtypes.f16, dtypes.f32) if dtype in available]
    return next(dtype for dtype in options if all(dtypes.holds_exactly(dtype, each) for each in types))


def _is_better_transposed(dot: ops.Dot, target: Target) -> bool:
    """Whether that leaves each lane with neighbours along the last axis of the author's result.

    Some matrix units give a lane several rows of one column. Stored as they are, those go an element at a time, and
    16-bit atomics become compare-and-swap loops. The transposed product costs the same. A narrow result stays as it
    is, where the instruction's idle columns fold the depth.
    """
    usual = target.matrix_instructions[0]
    parts_neighbours = usual.c_columns[0].stride > 0
    is_wide = 2 * dot.result.shape[-1] > usual.shape[1]
    return parts_neighbours and is_wide and not dot.swapped


def _transpose(dot: ops.Dot, block: Block) -> None:
    rank = len(dot.result.shape)
    order = (*range(rank - 2), rank - 1, rank - 2)
    start = block.add(ops.Permute(dot.start, order), dot.location)
    swapped = ops.Dot(dot.b, dot.a, start, dot.b_scale, dot.a_scale, dot.compute, True, dot.precision)
    product = block.add(swapped, dot.location)
    block.ops.append(ops.Permute(product, order).take_over(dot.result, dot.location))
