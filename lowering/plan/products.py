"""Lays a `dot` over matrix instructions that take their operands from registers. Every target has these.

A sum does not care about the order of its terms, so the depth may be permuted, alike in both operands. Each lane
holds a *run* of neighbours along the depth, 16 bytes of the narrower operand as it is stored, and feeds them to
successive instructions just as they were loaded. One run in each of the lanes that share a row is a *step*.

When the result is too small to occupy the waves, they *split* the depth. When B is narrower than the instruction,
its idle columns *fold* the depth: each holds a different step, so that B is loaded once and takes few registers.
Both leave partial sums, which `rewrite.partial_sums` adds up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl import dtypes
from flydsl.ir import Value, ops
from flydsl.layouts import Factor, Factors, Layout, canonical, cover, divide, extent
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.plan.accesses import prime_factors
from flydsl.lowering.sizes import cdiv, next_power_of_two
from flydsl.lowering.target import MatrixInstruction, Target

FP4_WORD = 8  # elements that the targets' FP4 decoders take at once
_SPLIT_PENALTY = 1.3  # splitting the depth costs a sum across waves
_DECODING_PENALTY = 1.6  # for having several waves decode the same 4-bit operand

_Decoding = ops.Elementwise | ops.Rearrangement | ops.Pack | ops.Unpack


@dataclass(frozen=True)
class Scale:
    group: int
    layout: Layout
    on_operand: bool  # applied as the operand is decoded, or by the instruction; otherwise to the f32 sum of each group


@dataclass(frozen=True)
class Product:
    instruction: MatrixInstruction
    operands: tuple[Layout, Layout]
    scales: Mapping[int, Scale]  # by side
    result: Layout  # with a leading axis of partial sums, if the depth is folded or split
    run: int  # or half a run, where the fold has room for halves
    fold: Factors  # where the accumulator keeps the steps that share B's registers
    is_ragged: bool  # the depth ends in the middle of a step
    row_run: int = 1  # neighbouring rows of A that one lane holds, each for an instruction of its own

    @property
    def inputs(self) -> tuple[Layout, ...]:
        return *self.operands, self.result, *(scale.layout for scale in self.scales.values())


class _Choice(NamedTuple):
    instruction: MatrixInstruction
    run: int
    on_operand: Sequence[int]  # the sides whose scales do not go on the sums


def scaled_while_decoded(dot: ops.Dot) -> list[int]:
    """The MXFP4 sides, and MXFP8 ones beside them, which bf16 holds exactly even when they are scaled."""
    if dot.compute is not dtypes.bf16 or all(x.dtype is not dtypes.f4e2m1 for x in dot.sides):
        return []
    return [
        side for side, scale in dot.scales.items() if dot.sides[side].dtype.bits <= 8 and scale.dtype is dtypes.e8m0
    ]


def plan_product(
    dot: ops.Dot, target: Target, threads: int, given_step: Factors = (), by_columns: bool = False, row_run: int = 1
) -> Product:
    """`given_step` dictates how both operands lie along the depth of one instruction.

    `by_columns` gives each wave whole columns of the result. `row_run` is the most that is wanted.
    """
    instruction, run, on_operand = _choose(dot, target)
    if given_step:
        run = instruction.run
    step = (Factor(run), *instruction.depth)
    longest_group = max([extent(step), *dot.groups.values()])
    span = (*step, Factor(longest_group // extent(step)))  # what a wave takes at a stretch

    *batch, rows, columns = dot.result.shape
    tiles = [*batch, cdiv(rows, instruction.shape[0]), cdiv(columns, instruction.shape[1])]
    counts = [*tiles[:-2], 1, tiles[-1], 1] if by_columns else [*tiles, cdiv(dot.depth, extent(span))]
    # Waves that share out one side's rows all need the whole of the other side.
    penalties = [_DECODING_PENALTY if stored_bits(other) == 4 else 1 for other in reversed(dot.sides)]
    penalties = [*(1 for _ in batch), *penalties, _SPLIT_PENALTY]
    *batch_waves, row_waves, column_waves, split = _share_out(counts, penalties, threads, target)
    leading = Layout(tuple(cover(waves, size) for waves, size in zip(batch_waves, batch)))
    patches, ragged_rows = divmod(rows, instruction.shape[0] * extent(row_waves))
    row_run = 1 if ragged_rows else math.gcd(row_run, patches)
    a_rows, c_rows = (canonical([Factor(row_run), *each]) for each in (instruction.a_rows, instruction.c_rows))
    across = _across(a_rows, row_waves, rows), _across(instruction.b_columns, column_waves, columns)
    sums = _across(c_rows, row_waves, rows), _across(instruction.c_columns, column_waves, columns)

    stretch = extent([*span, *split])
    steps = cdiv(dot.depth, stretch)
    _, b_idle = _divide(instruction.b_columns, next_power_of_two(columns))
    _, c_idle = _divide(instruction.c_columns, next_power_of_two(columns))
    on_sums = dot.groups.keys() - on_operand
    can_fold = not given_step and not (on_sums and 1 in dot.groups) and extent(span) == extent(step)
    can_halve = can_fold and not on_sums and 2 * steps <= extent(b_idle) and run >= 2 * max(instruction.run, FP4_WORD)
    halves = 2 if can_halve else 1
    folds = halves * next_power_of_two(steps) if can_fold else 1
    fold, _ = _divide(c_idle, folds)
    b_fold, _ = _divide(b_idle, folds)
    b_halves, b_steps = _divide(b_fold, halves)
    a_depth = cover([*span, *split], dot.depth)
    b_depth = cover([Factor(run // halves), *b_halves, *span[1:], *split, *b_steps], dot.depth)

    operands = []
    scales = {}
    for side, depth in enumerate((a_depth, b_depth)):
        value = dot.sides[side]
        batch_axes = leading.project(value.shape).axes
        own_step = given_step or (instruction.byte_depth if value.dtype.bits == 8 else ())
        held = canonical([*own_step, *_divide(depth, extent(step))[1]]) if own_step else depth
        operands.append(Layout((*batch_axes, across[side], held)))
        if group := dot.groups.get(side):
            scale_rows = across[side] if side in on_operand else sums[side]
            scale_layout = Layout((*batch_axes, scale_rows, _divide(depth, group)[1]))
            scales[side] = Scale(group, scale_layout, side in on_operand)
    partial_sums = [canonical([*fold, *split])] if fold or split else []
    return Product(
        instruction,
        operands=(operands[0], operands[1]),
        scales=scales,
        result=Layout((*partial_sums, *leading.axes, *sums)),
        run=run // halves,
        fold=fold,
        is_ragged=dot.depth % stretch != 0,
        row_run=row_run,
    )


def _choose(dot: ops.Dot, target: Target) -> _Choice:
    of_its_type = (each for each in target.matrix_instructions if each.dtype is dot.compute and not each.narrow)
    candidates = [each for each in of_its_type if each.precision == dot.precision]
    on_operand: Sequence[int] = scaled_while_decoded(dot)
    if narrow := _narrow_instruction(dot, target):
        if narrow.instruction.scaled:
            return narrow
        candidates = [narrow.instruction]
        on_operand = narrow.on_operand
    lanes = extent(candidates[0].depth)
    shortest = FP4_WORD if on_operand else min(each.run for each in candidates)
    run = VECTOR_BITS // min(map(stored_bits, dot.sides))
    while run > shortest and dot.depth % (run * lanes):
        run //= 2
    run = min([run, *(group // lanes for side, group in dot.groups.items() if side not in on_operand)])
    instruction = max((each for each in candidates if each.run <= run), key=lambda each: each.run)
    return _Choice(instruction, run, on_operand if run >= FP4_WORD else [])


def stored_bits(operand: Value) -> int:
    """Of each element, in the largest load that it is worked out from: fewer than it has, if the author decodes it."""
    largest = 0
    seen = set()
    pending = [operand]
    while pending:
        value = pending.pop()
        if isinstance(value.op, ops.Load):
            largest = max(largest, math.prod(value.shape) * value.dtype.bits)
        elif isinstance(value.op, _Decoding) and value not in seen:
            seen.add(value)
            pending += value.op.operands
    bits = largest / math.prod(operand.shape)
    return int(bits) if bits in (4, 8) and operand.dtype.bits == 16 else operand.dtype.bits


def _narrow_instruction(dot: ops.Dot, target: Target) -> _Choice | None:
    """One that takes both operands as they are."""
    for each in target.matrix_instructions:
        applied = [
            side
            for side, scale in dot.scales.items()
            if each.scaled and scale.dtype is dtypes.e8m0 and dot.groups[side] >= each.run
        ]
        shortest_sum = min([dot.depth, *(group for side, group in dot.groups.items() if side not in applied)])
        if {dot.a.dtype, dot.b.dtype} <= set(each.narrow) and shortest_sum >= each.run * extent(each.depth):
            return _Choice(each, each.run, applied)
    return None


def _share_out(counts: list[int], penalties: list[float], threads: int, target: Target) -> list[list[Factor]]:
    """Gives each digit of the wave's number to the axis where it saves most work."""
    shares: list[list[Factor]] = [[] for _ in counts]
    stride = target.wave
    for prime in reversed(list(prime_factors(threads // target.wave))):
        options = []
        for axis, (count, penalty) in enumerate(zip(counts, penalties)):
            left = cdiv(count, extent(shares[axis]))
            if left > 1:
                options.append((cdiv(left, prime) / left * penalty, -left, axis))
        if options:
            *_, best = min(options)
            shares[best].append(Factor(prime, stride))
        stride *= prime
    return shares


def _across(instruction: Factors, waves: Sequence[Factor], size: int) -> Factors:
    """Rows or columns: as much of the instruction's as they fill, then the waves, then registers."""
    used, _ = _divide(instruction, next_power_of_two(size))
    return cover([*used, *waves], size)


def _divide(factors: Factors, low: int) -> tuple[Factors, Factors]:
    parts = divide(factors, min(low, extent(factors)))
    assert parts is not None  # everything here is a power of two
    return parts
