"""Emits a `dot` as `dot_layouts` planned it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.layouts import Factors, Layout, Shape, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Elements, Fragment
from flydsl.lowering.emit.conversions import narrow, widen
from flydsl.lowering.plan.dots import FP4_WORD, DotPlan
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element

_F16_RANGE = 2.0**16
_JUST_BELOW_ONE = 1 - 2.0**-24  # in f32


def _registers(factors: Factors) -> int:
    return extent(factor for factor in factors if not factor.stride)


def dot(context: Context, plan: DotPlan, shape: Shape, inputs: Sequence[Fragment]) -> Fragment:
    a, b, start, *scales = inputs
    product = _Product(context, plan, [a, b], dict(zip(plan.scales, scales)))
    sums = start.elements if len(shape) > len(a.shape) else start.elements[None]
    context.note(f"multiplies by {plan.instruction.name.partition('.')[2]}")
    return Fragment(dtypes.f32, shape, plan.result, product.accumulate(sums.copy()).reshape(plan.result.registers))


def as_operand(context: Context, elements: Sequence[Any], dtype: DType, compute: DType) -> list[Reg]:
    """Elements as the registers of an instruction that takes the type `compute`."""
    if dtype is not compute:
        elements = [element if dtype is dtypes.f32 else widen(context, element, dtype) for element in elements]
        elements = elements if compute is dtypes.f32 else narrow(context, elements, compute)
    return list(elements) if compute is dtypes.f32 else context.scalars.pack(elements, compute)


def _in_two_parts(context: Context, elements: Sequence[Any]) -> list[Reg]:
    """Each f16 as the sum of two bf16: all the high parts, and then all the low ones.

    The high part is the next bf16 towards zero, even from a value that bf16 holds. So both parts have the value's sign
    and neither is zero, which would turn an infinite weight's product into NaN.
    """
    values = [widen(context, element, dtypes.f16) for element in elements]
    shrunk_highs = [_shrunk_high_part(value) for value in values]
    highs = [shrunk * _F16_RANGE for shrunk in shrunk_highs]
    lows = [shrunk.call("llvm.intr.fma", -_F16_RANGE, value) for shrunk, value in zip(shrunk_highs, values)]
    return [*highs, *lows]


def _shrunk_high_part(value: Reg) -> Reg:
    """The high part over `_F16_RANGE`, which is below 1.

    Only infinity then has the exponent's top bit. The mask that truncates clears that too, so that the low part of
    infinity is not inf - inf.
    """
    just_below = value * (_JUST_BELOW_ONE / _F16_RANGE)
    return (just_below.bitcast("i32") & 0xBFFF0000).bitcast("f32")


def as_scale(context: Context, element: Element, dtype: DType) -> Reg:
    return element if isinstance(element, Reg) else widen(context, element, dtype)


def add_scaled(total: Reg, value: Reg, factors: Sequence[Reg]) -> Reg:
    """The scales are multiplied first, as many results share a pair of them."""
    return value.call("llvm.intr.fma", functools.reduce(Reg.__mul__, factors), total)


class _Product:
    """Both operands are [..., rows, depth]. Indices here count a thread's registers, not a tile's elements."""

    def __init__(self, context: Context, plan: DotPlan, operands: list[Fragment], scales: dict[int, Fragment]) -> None:
        self.context, self.plan, self.instruction = context, plan, plan.instruction
        self.dtypes = [operand.dtype for operand in operands]
        self.scale_dtypes = {side: scale.dtype for side, scale in scales.items()}
        self.operands = [self._prepared(operand, 0) for operand in operands]
        self.scales = {side: self._prepared(s, dtypes.encode(1.0, s.dtype)) for side, s in scales.items()}
        whole_words = self.instruction.dtype is dtypes.bf16 and plan.run >= FP4_WORD
        self.decodes = [whole_words and dtype is dtypes.f4e2m1 for dtype in self.dtypes]
        self.known: dict[tuple[int, ...], list[Reg]] = {}

    def _prepared(self, fragment: Fragment, filler: int) -> Elements:
        elements = fragment.elements
        if self.plan.ragged:
            neutral = self.context.scalars.constant(filler, fragment.dtype)
            elements = self.context.without_overhang(fragment, len(fragment.shape) - 1, neutral)
        return np.broadcast_to(elements, (*self.plan.result.registers[-elements.ndim : -2], *elements.shape[-2:]))

    def _scale(self, side: int, row: tuple[int, ...], register: int) -> Reg | Affine:
        """The scale of an operand's register along the depth."""
        layout, scale = self.plan.operands[side], self.plan.scales[side]
        group = layout.coordinate(len(layout.axes) - 1, 0, register) // scale.group
        found: Reg | Affine = self.scales[side][(*row, Layout(scale.layout.axes[-1:]).locate([group])[1][0])]
        return found

    def _run(self, side: int, row: tuple[int, ...], step: int) -> list[Reg]:
        """One run of a row, as the registers that the instruction takes."""
        key, length = (side, *row, step), self.plan.run
        if key in self.known:
            return self.known[key]
        context, dtype, compute = self.context, self.dtypes[side], self.instruction.dtype
        elements = list(self.operands[side][row][step * length : (step + 1) * length])
        scaled = side in self.scales and self.plan.scales[side].on_operand
        if self.instruction.narrow:
            regs = context.scalars.pack(elements, dtype)
        elif self.decodes[side]:
            regs = []
            for index, word in enumerate(context.scalars.pack(elements, dtype)):
                scale = self._scale(side, row, step * length + index * FP4_WORD) if scaled else None
                code = None if scale is None else context.scalars.register(scale, dtypes.e8m0)
                regs += context.primitives.decode_fp4(word, code)
        else:
            if scaled:
                factors = (self._scale(side, row, step * length + index) for index in range(length))
                elements = [
                    widen(context, e, dtype) * widen(context, f, dtypes.e8m0) for e, f in zip(elements, factors)
                ]
                dtype = dtypes.f32
            if any(self.decodes):
                order = context.primitives.fp4_order
                elements = [elements[first + index] for first in range(0, length, FP4_WORD) for index in order]
            if (dtype, compute) == (dtypes.f16, dtypes.bf16):
                elements, dtype = _in_two_parts(context, elements), dtypes.f32
            regs = as_operand(context, elements, dtype, compute)
        self.known[key] = regs
        return regs

    def accumulate(self, sums: Elements) -> Elements:
        """Adds the products to `sums`, whose first axis is the part of the fold that is in registers."""
        plan, instruction = self.plan, self.instruction
        steps = self.operands[0].shape[-1] // plan.run
        groups = [scale.group for scale in plan.scales.values() if not scale.on_operand]
        # A chain of instructions runs for as long as its sum needs neither scaling nor picking out of the fold.
        chain = min(groups) // (plan.run * extent(instruction.depth)) if groups else 1 if plan.fold else steps
        tile = [min(_registers(f), n) for f, n in zip((instruction.c_rows, instruction.c_columns), sums.shape[-2:])]
        for batch in np.ndindex(*sums.shape[1:-2]):
            open_chains: dict[tuple[int, int], list[Reg]] = {}
            for step in range(steps):
                for i, j in np.ndindex(sums.shape[-2] // tile[0], sums.shape[-1] // tile[1]):
                    rows, columns = range(i * tile[0], (i + 1) * tile[0]), range(j * tile[1], (j + 1) * tile[1])
                    # Where each of the instruction's results belongs. Those beyond a narrow result are replicas.
                    places = [
                        (column // tile[1] % len(sums), *batch, rows[row % tile[0]], columns[column % tile[1]])
                        for row, column in np.ndindex(_registers(instruction.c_rows), _registers(instruction.c_columns))
                    ]
                    if step % chain == 0:
                        zero = self.context.builder.constant(0, "f32")
                        open_chains[i, j] = [zero if groups or plan.fold else sums[place] for place in places]
                    open_chains[i, j] = self._step(batch, i, j, step, open_chains[i, j])
                    if (step + 1) % chain == 0:
                        for place, value in dict(zip(places, open_chains[i, j])).items():
                            sums[place] = self._close(sums[place], value, place, step) if groups or plan.fold else value
        return sums

    def _step(self, batch: tuple[int, ...], i: int, j: int, step: int, sums: list[Reg]) -> list[Reg]:
        instruction = self.instruction
        height = min(_registers(instruction.a_rows), self.operands[0].shape[-2])
        a = [self._run(0, (*batch, i * height + row % height), step) for row in range(_registers(instruction.a_rows))]
        b = self._run(1, (*batch, j), step // extent(self.plan.fold))
        if instruction.scaled:
            factors = self._code(0, (*batch, i), step), self._code(1, (*batch, j), step // extent(self.plan.fold))
            types = {name: dtype.name for name, dtype in zip("ab", self.dtypes)}
            return self.context.builder.effect(instruction.name, [*a[0], *b, *factors, *sums], ["f32"] * 4, **types)
        width = instruction.run * instruction.dtype.bits // 32
        length = max(len(a[0]), len(b))  # an operand in two parts meets the other twice
        a, b = [row * (length // len(row)) for row in a], b * (length // len(b))
        for first in range(0, length, width):
            operands = [*(row[first + word] for word in range(width) for row in a), *b[first : first + width], *sums]
            sums = self.context.builder.effect(instruction.name, operands, ["f32"] * len(sums))
        return sums

    def _code(self, side: int, row: tuple[int, ...], step: int) -> Reg:
        """The e8m0 scale that the instruction applies to a run."""
        if side not in self.scales or not self.plan.scales[side].on_operand:
            return self.context.builder.constant(dtypes.encode(1.0, dtypes.e8m0))
        return self.context.scalars.register(self._scale(side, row, step * self.plan.run), dtypes.e8m0)

    def _close(self, total: Reg, value: Reg, place: tuple[int, ...], step: int) -> Reg:
        """Adds a finished chain to the total."""
        context, plan = self.context, self.plan
        fold_register, *batch, row, column = place
        factors = [
            as_scale(
                context, self._scale(side, (*batch, (row, column)[side]), step * plan.run), self.scale_dtypes[side]
            )
            for side, scale in plan.scales.items()
            if not scale.on_operand
        ]
        held = Layout((plan.fold,)).coordinate(0, context.thread, fold_register)
        useful = context.scalars.equal(held, Affine(step % extent(plan.fold)))
        if useful.constant == 0:
            return total
        added = add_scaled(total, value, factors) if factors else value if total.constant == 0 else total + value
        return useful.select(added, total)
