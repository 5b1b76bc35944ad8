"""Chooses how a `dot` is laid over the matrix units.

A sum does not care about the order of its terms, so the depth may be permuted, alike in both operands. Each lane
holds a *run* of neighbours along the depth, 16 bytes of the narrower operand, and feeds them to successive
instructions just as they were loaded. One run in each of the lanes that share a row is a *step*.

When the result is too small to occupy the waves, they split the depth. When B is narrower than the instruction,
its idle columns *fold* the depth: each holds a different step, so that B is loaded once and takes few registers.
Both leave partial sums, which `partial_sums` adds up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Op
from flydsl.layouts import Factor, Factors, Layout, canonical, cover, divide, extent
from flydsl.lowering.plan.access_layouts import prime_factors
from flydsl.lowering.target import MatrixInstruction, Target

FP4_WORD = 8  # elements that the targets' FP4 decoders take at once
_SPLIT_PENALTY = 1.3  # splitting the depth costs a sum across waves


@dataclass(frozen=True)
class Scale:
    group: int
    layout: Layout
    on_operand: bool  # applied as the operand is decoded, or by the instruction; otherwise to the f32 sum of each group


class Plan(Protocol):
    @property
    def result(self) -> Layout: ...

    @property
    def inputs(self) -> Sequence[Layout | None]:
        """For each of the op's operands; None for one that the matrix unit reads from shared memory."""


@dataclass(frozen=True)
class DotPlan:
    instruction: MatrixInstruction
    operands: tuple[Layout, Layout]
    scales: dict[int, Scale]  # by operand
    result: Layout  # with a leading axis of partial sums, if the depth is folded or split
    run: int  # or half a run, where the fold has room for halves
    fold: Factors  # where the accumulator keeps the steps that share B's registers
    ragged: bool  # the depth ends in the middle of a step

    @property
    def inputs(self) -> list[Layout]:
        return [*self.operands, self.result, *(scale.layout for scale in self.scales.values())]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _divide(factors: Factors, low: int) -> tuple[Factors, Factors]:
    parts = divide(factors, min(low, extent(factors)))
    assert parts is not None  # everything here is a power of two
    return parts


def scale_groups(op: Op) -> dict[int, int]:
    """For each operand with a scale, how many elements share one."""
    depth = op.operands[0].shape[-1]
    return {side: depth // scale.shape[-1] for side, scale in zip(op.attrs["scaled"], op.operands[3:])}


def compute_type(op: Op, target: Target) -> DType:
    """The narrowest type of the target's matrix units in which the products are exact.

    f16 lacks the range for scaled MXFP4. So an f16 operand beside it is multiplied as two bf16 that add up to it.
    """
    available, types = {i.dtype for i in target.matrix_instructions}, {x.dtype for x in op.operands[:2]}
    scales = {(op.operands[side].dtype, scale.dtype) for side, scale in zip(op.attrs["scaled"], op.operands[3:])}
    if types == {dtypes.f4e2m1, dtypes.f16} and scales == {(dtypes.f4e2m1, dtypes.e8m0)} and dtypes.bf16 in available:
        return dtypes.bf16
    options = (t for t in (op.attrs["compute"], dtypes.f16, dtypes.f32) if t in available)
    return next(t for t in options if all(dtypes.holds_exactly(t, each) for each in types))


def scaled_while_decoded(op: Op) -> list[int]:
    """The MXFP4 operands, and MXFP8 ones beside them, which bf16 holds exactly even when they are scaled."""
    if op.attrs["compute"] is not dtypes.bf16 or all(x.dtype is not dtypes.f4e2m1 for x in op.operands[:2]):
        return []
    scales = zip(op.attrs["scaled"], op.operands[3:])
    return [side for side, scale in scales if op.operands[side].dtype.bits <= 8 and scale.dtype is dtypes.e8m0]


def _narrow_instruction(op: Op, target: Target, groups: dict[int, int]) -> tuple[MatrixInstruction, list[int]] | None:
    """One that takes both operands as they are, and the operands whose scales it applies."""
    for each in target.matrix_instructions:
        step, scales = each.run * extent(each.depth), zip(groups, op.operands[3:])
        applied = [side for side, s in scales if each.scaled and s.dtype is dtypes.e8m0 and groups[side] >= each.run]
        stretches = [op.operands[0].shape[-1], *(group for side, group in groups.items() if side not in applied)]
        if {x.dtype for x in op.operands[:2]} <= set(each.narrow) and min(stretches) >= step:
            return each, applied
    return None


def _choose_run(op: Op, target: Target, groups: dict[int, int]) -> tuple[MatrixInstruction, int, list[int]]:
    """The instruction, the run, and the operands whose scales go on the operand."""
    a, b = op.operands[:2]
    candidates = [i for i in target.matrix_instructions if i.dtype is op.attrs["compute"] and not i.narrow]
    decoded = scaled_while_decoded(op)
    if narrow := _narrow_instruction(op, target, groups):
        candidates, decoded = [narrow[0]], narrow[1]
        if narrow[0].scaled:
            return narrow[0], narrow[0].run, decoded
    lanes, least = extent(candidates[0].depth), min(i.run for i in candidates)
    run = 128 // min(a.dtype.bits, b.dtype.bits)
    while run > (FP4_WORD if decoded else least) and a.shape[-1] % (run * lanes):
        run //= 2
    run = min([run, *(group // lanes for side, group in groups.items() if side not in decoded)])
    instruction = max((i for i in candidates if i.run <= run), key=lambda i: i.run)
    return instruction, run, decoded if run >= FP4_WORD else []


def _share_out(counts: list[int], waves: int, wave: int) -> list[list[Factor]]:
    """Gives each digit of the wave's number to the axis where it saves most work. The last axis is the depth."""
    shares: list[list[Factor]] = [[] for _ in counts]
    stride = wave
    for prime in reversed(list(prime_factors(waves))):
        options = []
        for axis, count in enumerate(counts):
            left = -(-count // extent(shares[axis]))
            if left > 1:
                options.append(
                    (-(-left // prime) / left * (_SPLIT_PENALTY if axis == len(counts) - 1 else 1), -left, axis)
                )
        if options:
            shares[min(options)[-1]].append(Factor(prime, stride))
        stride *= prime
    return shares


def plan_dot(op: Op, target: Target, threads: int, given_step: Factors = ()) -> DotPlan:
    """`given_step` dictates how both operands lie along the depth of one instruction."""
    *batch, rows, columns = op.result.shape
    depth = op.operands[0].shape[-1]
    groups = scale_groups(op)
    instruction, run, decoded = _choose_run(op, target, groups)
    run = instruction.run if given_step else run
    step = [Factor(run), *instruction.depth]
    summed = [group for side, group in groups.items() if side not in decoded]
    span = [*step, Factor(max([extent(step), *groups.values()]) // extent(step))]  # what a wave takes at a stretch

    sizes = [*batch, rows, columns, depth]
    tile = [*[1] * len(batch), *instruction.shape, extent(span)]
    *batch_waves, row_waves, column_waves, split = _share_out(
        [-(-size // each) for size, each in zip(sizes, tile)], threads // target.wave, target.wave
    )
    leading = [cover(waves, size) for waves, size in zip(batch_waves, batch)]
    a_rows, c_rows = (
        cover([*_divide(factors, _power_of_two(rows))[0], *row_waves], rows)
        for factors in (instruction.a_rows, instruction.c_rows)
    )
    (b_used, b_idle), (c_used, c_idle) = (
        _divide(factors, _power_of_two(columns)) for factors in (instruction.b_columns, instruction.c_columns)
    )
    b_columns, c_columns = (cover([*used, *column_waves], columns) for used in (b_used, c_used))
    stretch = extent([*span, *split])
    steps = -(-depth // stretch)
    can_fold = not (given_step or (summed and 1 in groups)) and extent(span) == extent(step)
    halves = (
        2
        if can_fold and not summed and 2 * steps <= extent(b_idle) and run >= 2 * max(instruction.run, FP4_WORD)
        else 1
    )
    folds = halves * _power_of_two(steps) if can_fold else 1
    b_halves, b_steps = _divide(_divide(b_idle, folds)[0], halves)
    depths = (
        cover([*span, *split], depth),
        cover([Factor(run // halves), *b_halves, *span[1:], *split, *b_steps], depth),
    )
    fold = _divide(c_idle, folds)[0]
    partials = [canonical([*fold, *split])] if fold or split else []

    def layout(side: int, across: Factors, along: Factors) -> Layout:
        return Layout((*Layout(tuple(leading)).project(op.operands[side].shape).axes, across, along))

    def held(side: int) -> Factors:
        own = given_step or (instruction.byte_depth if op.operands[side].dtype.bits == 8 else ())
        return canonical([*own, *_divide(depths[side], extent(step))[1]]) if own else depths[side]

    scales = {
        side: Scale(
            group,
            layout(
                side,
                ((a_rows, b_columns) if side in decoded else (c_rows, c_columns))[side],
                _divide(depths[side], group)[1],
            ),
            side in decoded,
        )
        for side, group in groups.items()
    }
    return DotPlan(
        instruction,
        (layout(0, a_rows, held(0)), layout(1, b_columns, held(1))),
        scales,
        Layout((*partials, *leading, c_rows, c_columns)),
        run // halves,
        fold,
        math.gcd(depth, stretch) != stretch,
    )
