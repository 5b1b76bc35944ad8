"""Emits a `dot` as `plan.products` laid it out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.layouts import Layout, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic.floats import fp8_pair_as_f16, halved_as_fnuz, narrow, narrow_exactly, widen
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.plan.products import FP4_WORD, Product
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.primitives import register_type, registers_in
from flydsl.lowering.thread.scalars import Element

_F16_RANGE = 2.0**16
_JUST_BELOW_ONE = 1 - 2.0**-24  # in f32

_Index = tuple[int, ...]


def multiply(context: Context, plan: Product, inputs: Sequence[Fragment]) -> Fragment:
    a, b, start, *scales = inputs
    multiplier = _Multiplier(context, plan, [a, b], dict(zip(plan.scales, scales)))
    context.note(f"multiplies by {plan.instruction.mnemonic}")
    starts = each(context.scalars.register, partial_sums(start, a), start.dtype)

    def sums_for(are_usual: bool) -> list[Reg]:
        return list(multiplier.accumulated(starts, are_usual).flat)

    sums = for_any_scales(context, multiplier.fp4_scales(), [reg.type for reg in starts.flat], sums_for)
    elements = each(context.scalars.element, array(sums, plan.result.registers), start.dtype)
    return dataclasses.replace(start, elements=elements)


def for_any_scales(
    context: Context, scales: Sequence[Element], types: Sequence[str], make: Callable[[bool], list[Reg]]
) -> list[Reg]:
    """Has what decodes FP4 made for the usual scales, and for the rest, and chooses between them as the kernel runs."""
    if not scales:
        return make(False)
    are_usual = context.intrinsics.are_usual_scales([context.scalars.register(code, dtypes.e8m0) for code in scales])
    return context.builder.branch(are_usual, types, lambda: make(True), lambda: make(False))


def partial_sums(start: Fragment, operand: Fragment) -> Elements:
    """A copy of the start's registers, whose first axis is the part of the fold that a thread holds, if only of 1."""
    has_partial_sums = len(start.shape) > len(operand.shape)
    return (start.elements if has_partial_sums else start.elements[None]).copy()


def as_operand(context: Context, elements: Sequence[Any], dtype: DType, compute: DType) -> list[Reg]:
    """Elements as the registers of an instruction that takes the type `compute`."""
    if compute is dtypes.f64:
        return list(elements)
    if compute.is_integer:
        return context.scalars.pack(elements, dtype)
    if dtype is dtypes.f8e4m3fn and compute is dtypes.f16:
        pairs = (elements[first : first + 2] for first in range(0, len(elements), 2))
        return [fp8_pair_as_f16(context, context.scalars.pack(pair, dtype)[0]) for pair in pairs]
    if dtype is not compute and dtype is not dtypes.f32:
        elements = _widened(context, elements, dtype)
    if compute is dtypes.f32:
        return list(elements)
    convert = narrow if dtype is dtypes.f32 else narrow_exactly
    return context.scalars.pack(elements if dtype is compute else convert(context, elements, compute), compute)


def _widened(context: Context, elements: Sequence[Any], dtype: DType) -> list[Reg]:
    """A product has no use for the sign of a zero, so hardware for the other e4m3 format will serve."""
    fnuz = dtypes.f8e4m3fnuz
    if dtype is not dtypes.f8e4m3fn or f"{fnuz}_conversions" not in context.schedule.target.instructions:
        return [widen(context, element, dtype) for element in elements]
    words = [halved_as_fnuz(word) for word in context.scalars.pack(elements, dtype)]
    return [widen(context, half, fnuz) * 2.0 for half in context.scalars.unpack(words, fnuz, len(elements))]


def as_scale(context: Context, element: Element, dtype: DType) -> Reg:
    return element if isinstance(element, Reg) else widen(context, element, dtype)


def add_scaled(total: Reg, value: Reg, factors: Sequence[Reg]) -> Reg:
    """The scales are multiplied first, as many results share a pair of them."""
    return value.call("llvm.intr.fma", functools.reduce(Reg.__mul__, factors), total)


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


class _Patch(NamedTuple):
    """The part of the result that one instruction makes, counted in such parts."""

    batch: _Index
    down: int
    across: int


class _Multiplier:
    """Both operands are [..., rows, depth]. Indices here count a thread's registers, not a tile's elements."""

    def __init__(self, context: Context, plan: Product, operands: list[Fragment], scales: dict[int, Fragment]) -> None:
        self._context = context
        self._plan = plan
        self._instruction = plan.instruction
        self._dtypes = [operand.dtype for operand in operands]
        self._scale_dtypes = {side: scale.dtype for side, scale in scales.items()}
        self._operands = [self._prepared(operand, 0) for operand in operands]
        self._scales = {side: self._prepared(tile, dtypes.encode(1.0, tile.dtype)) for side, tile in scales.items()}
        has_whole_words = self._instruction.dtype is dtypes.bf16 and plan.run >= FP4_WORD
        self._decodes = [has_whole_words and dtype is dtypes.f4e2m1 for dtype in self._dtypes]
        takes_fnuz = self._instruction.dtype is dtypes.f8e4m3fnuz
        self._is_halved = [takes_fnuz and dtype is dtypes.f8e4m3fn for dtype in self._dtypes]
        self._runs: dict[_Index, list[Reg]] = {}
        self._has_usual_scales = False

    def fp4_scales(self) -> list[Element]:
        """Those that are applied in decoding."""
        sides = [side for side, decodes in enumerate(self._decodes) if decodes and self._is_scaled(side)]
        return [] if self._instruction.narrow else [code for side in sides for code in self._scales[side].flat]

    def _prepared(self, fragment: Fragment, filler: int) -> Elements:
        """With nothing in the depth's overhang, and with every batch axis."""
        elements = fragment.elements
        if self._plan.is_ragged:
            elements = self._context.without_overhang(fragment, len(fragment.shape) - 1, filler)
        batch = self._plan.result.registers[-elements.ndim : -2]
        return np.broadcast_to(elements, (*batch, *elements.shape[-2:]))

    def _is_scaled(self, side: int) -> bool:
        return side in self._scales and self._plan.scales[side].on_operand

    def _scale(self, side: int, row: _Index, register: int) -> Element:
        """The scale of an operand's register along the depth."""
        layout = self._plan.operands[side]
        scale = self._plan.scales[side]
        group = layout.coordinate(len(layout.axes) - 1, 0, register) // scale.group
        _, (held_at,) = Layout(scale.layout.axes[-1:]).locate([group])
        found: Element = self._scales[side][(*row, held_at)]
        return found

    def _scale_code(self, side: int, row: _Index, register: int) -> Reg | None:
        if not self._is_scaled(side):
            return None
        return self._context.scalars.register(self._scale(side, row, register), dtypes.e8m0)

    def _run(self, side: int, row: _Index, step: int) -> list[Reg]:
        """One run of a row, as the registers that the instruction takes."""
        key = (side, *row, step)
        if key not in self._runs:
            self._runs[key] = self._convert_run(side, row, step * self._plan.run)
        return self._runs[key]

    def _convert_run(self, side: int, row: _Index, first: int) -> list[Reg]:
        context = self._context
        dtype = self._dtypes[side]
        compute = self._instruction.dtype
        elements = list(self._operands[side][row][first : first + self._plan.run])
        if self._instruction.narrow:
            words = context.scalars.pack(elements, dtype)
            return list(map(halved_as_fnuz, words)) if self._is_halved[side] else words
        if self._decodes[side]:
            regs = []
            for index, word in enumerate(context.scalars.pack(elements, dtype)):
                scale = self._scale_code(side, row, first + index * FP4_WORD)
                regs += context.intrinsics.decode_fp4(word, scale, self._has_usual_scales)
            return regs
        if self._is_scaled(side):
            elements = [
                widen(context, element, dtype) * widen(context, self._scale(side, row, register), dtypes.e8m0)
                for register, element in enumerate(elements, first)
            ]
            dtype = dtypes.f32
        if any(self._decodes):  # the other side comes out of its decoder in an order of its own
            order = context.intrinsics.fp4_order
            elements = [elements[word + index] for word in range(0, len(elements), FP4_WORD) for index in order]
        if dtype is dtypes.f16 and compute is dtypes.bf16:
            return context.scalars.pack(narrow_exactly(context, _in_two_parts(context, elements), compute), compute)
        return as_operand(context, elements, dtype, compute)

    def accumulated(self, starts: Elements, has_usual_scales: bool) -> Elements:
        """The products plus `starts`, which are as `partial_sums` gives them.

        A *chain* of instructions runs for as long as its sum needs neither scaling nor picking out of the fold,
        and is short enough for the instruction.
        """
        plan = self._plan
        sums = starts.copy()
        self._runs = {}
        self._has_usual_scales = has_usual_scales
        steps = self._operands[0].shape[-1] // plan.run
        groups = [scale.group for scale in plan.scales.values() if not scale.on_operand]
        if self._instruction.longest_sum and not plan.fold:
            groups.append(self._instruction.longest_sum)
        is_summed_apart = bool(groups or plan.fold) or any(self._is_halved)
        if groups:
            chain_steps = min(groups) // (plan.run * extent(self._instruction.depth))
        else:
            chain_steps = 1 if plan.fold else steps
        for batch in np.ndindex(*sums.shape[1:-2]):
            patches = self._patches(batch, sums.shape)
            chains: dict[_Patch, list[Reg]] = {}
            for step in range(steps):
                for patch, places in patches.items():
                    if step % chain_steps == 0:
                        zero = self._context.builder.constant(0, register_type(self._instruction.sum_dtype))
                        chains[patch] = [zero if is_summed_apart else sums[place] for place in places]
                    chains[patch] = self._step(patch, step, chains[patch])
                    if (step + 1) % chain_steps == 0 or step + 1 == steps:
                        for place, value in dict(zip(places, chains[patch])).items():
                            sums[place] = self._close(sums[place], value, place, step) if is_summed_apart else value
        return sums

    def _patches(self, batch: _Index, shape: _Index) -> dict[_Patch, list[_Index]]:
        """Where among the sums each result of each instruction belongs. Those beyond a narrow result are replicas."""
        folded, *_, rows, columns = shape
        made = registers_in(self._instruction.c_rows), registers_in(self._instruction.c_columns)
        height = min(made[0], rows)
        width = min(made[1], columns)
        run = self._plan.row_run

        def row_of(down: int, row: int) -> int:
            return (down // run * height + row % height) * run + down % run

        return {
            _Patch(batch, down, across): [
                (column // width % folded, *batch, row_of(down, row), across * width + column % width)
                for row, column in np.ndindex(made)
            ]
            for down, across in np.ndindex(rows // height, columns // width)
        }

    def _step(self, patch: _Patch, step: int, sums: list[Reg]) -> list[Reg]:
        instruction = self._instruction
        builder = self._context.builder
        batch, down, across = patch
        rows = registers_in(instruction.a_rows)
        height = min(rows, self._operands[0].shape[-2])
        b_step = step // extent(self._plan.fold)
        a = [self._run(0, (*batch, down * height + row % height), step) for row in range(rows)]
        b = self._run(1, (*batch, across), b_step)
        types = [reg.type for reg in sums]
        held_as = (instruction.dtype if halved else dtype for dtype, halved in zip(self._dtypes, self._is_halved))
        a_type, b_type = (dtype.name for dtype in held_as)
        if instruction.scaled:
            scales = self._applied_scale(0, (*batch, down), step), self._applied_scale(1, (*batch, across), b_step)
            return builder.effect(instruction.primitive, [*a[0], *b, *scales, *sums], types, a=a_type, b=b_type)
        words = instruction.run * min(instruction.dtype.bits, 32) // 32
        length = max(len(a[0]), len(b))  # an operand in two parts meets the other twice
        a = [row * (length // len(row)) for row in a]
        b = b * (length // len(b))
        typed = {"a": a_type, "b": b_type} if instruction.is_typed else {}
        for first in range(0, length, words):
            a_words = [row[word] for word in range(first, first + words) for row in a]
            sums = builder.effect(instruction.primitive, [*a_words, *b[first : first + words], *sums], types, **typed)
        return sums

    def _applied_scale(self, side: int, row: _Index, step: int) -> Reg:
        """The e8m0 scale that the instruction applies to a run."""
        code = self._scale_code(side, row, step * self._plan.run)
        return code or self._context.builder.constant(dtypes.encode(1.0, dtypes.e8m0))

    def _close(self, total: Reg, value: Reg, place: _Index, step: int) -> Reg:
        """Adds a finished chain to the total."""
        context = self._context
        plan = self._plan
        fold_register, *batch, row, column = place
        rows = (*batch, row), (*batch, column)
        factors = [
            as_scale(context, self._scale(side, rows[side], step * plan.run), self._scale_dtypes[side])
            for side, scale in plan.scales.items()
            if not scale.on_operand
        ]
        if any(self._is_halved):
            factors.insert(0, value.like(2.0 ** sum(self._is_halved)))
        held = Layout((plan.fold,)).coordinate(0, context.thread, fold_register)
        is_own = context.scalars.equal(held, Affine(step % extent(plan.fold)))
        if is_own.constant == 0:
            return total
        if factors:
            return is_own.select(add_scaled(total, value, factors), total)
        return is_own.select(value if total.constant == 0 else total + value, total)
