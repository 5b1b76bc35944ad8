"""Emits a `dot` as `wgmma_plans` planned it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.ir import ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.staged_tiles import CopiedTile
from flydsl.lowering.emit.arithmetic.products import add_scaled, as_operand, as_scale, for_any_scales
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.nvidia import primitives
from flydsl.lowering.nvidia.dots.shared_operands import SharedOperand
from flydsl.lowering.nvidia.dots.wgmma_plans import DEPTH_BITS, ROWS, THREADS, Wgmma
from flydsl.lowering.nvidia.fp4 import decode_byte, decode_word
from flydsl.lowering.thread.builder import Builder, Reg
from flydsl.lowering.thread.scalars import Element, as_field, symbol

_A_WORDS = 4  # of one instruction, in registers
_DECODED_STEPS = 4  # that are decoded together
_FEW_DESCRIPTORS = 16  # of one operand, for which there are registers to spare
_SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}  # by the width of a row


class _Place(NamedTuple):
    """Among a thread's registers of the result."""

    row: int
    column: int


_Sums = dict[_Place, list[Reg]]  # those of each instruction, by the first one's place


def multiply(context: Context, stages: Stages, dot: ops.Dot, plan: Wgmma, inputs: Sequence[Fragment]) -> Fragment:
    planned = context.schedule.dots[dot]
    start, *scales = inputs if plan.a else inputs[1:]
    context.note(f"multiplies by {planned.description}")
    multiplier = _Multiplier(context, stages, plan, None if plan.a else inputs[0], dict(zip(plan.scales, scales)))
    starts = each(context.scalars.register, start.elements, start.dtype)

    def accumulate() -> list[Reg]:
        sums = starts.copy()
        if plan.chain is None:
            multiplier.accumulate(sums, dot.depth)
        else:
            multiplier.accumulate_chains(sums, dot.depth, plan.chain)
        return list(sums.flat)

    types = [reg.type for reg in starts.flat]
    made = context.builder.branch(multiplier.has_a_part(), types, accumulate, lambda: list(starts.flat))
    sums = array(made, starts.shape)
    return dataclasses.replace(start, elements=each(context.scalars.element, sums, start.dtype))


def pin(builder: Builder, regs: list[Reg]) -> list[Reg]:
    return builder.effect(primitives.PIN, regs, [reg.type for reg in regs]) if regs else []


class _Multiplier:
    """Rows and columns here count a thread's registers. The depth counts a tile's elements."""

    def __init__(
        self, context: Context, stages: Stages, plan: Wgmma, a: Fragment | None, scales: dict[int, Fragment]
    ) -> None:
        self._context = context
        self._builder = context.builder
        self._stages = stages
        self._plan = plan
        self._a = a
        self._scales = scales
        self._step = DEPTH_BITS // plan.types[1].bits
        # The shuffle tells ptxas that a wave agrees on this, so that descriptors stay in uniform registers.
        warpgroup = context.from_lane(context.scalars.integer(context.thread // THREADS), Affine())
        self._first_thread = symbol(warpgroup, 0, context.threads // THREADS - 1) * THREADS

    def has_a_part(self) -> Reg:
        """Whether this thread's warpgroup holds any of the result."""
        return self._context.scalars.less(self._first_thread, Affine(self._plan.warpgroups * THREADS))

    def _places(self, sums: Elements) -> dict[_Place, list[_Place]]:
        """Where each instruction's results belong: two of one row, two of the next, and so on across."""
        width = self._plan.columns // 4
        corners = itertools.product(range(0, sums.shape[0], 2), range(0, sums.shape[1], width))
        within = [(row, pair + column) for pair in range(0, width, 2) for row in range(2) for column in range(2)]
        return {
            _Place(top, left): [_Place(top + row, left + column) for row, column in within] for top, left in corners
        }

    def accumulate(self, sums: Elements, depth: int) -> None:
        """The unit holds the totals. They are not ready until the schedule has the dot finished."""
        places = self._places(sums)
        starts = {corner: [sums[place] for place in own] for corner, own in places.items()}
        if all(reg.constant == 0 for reg in sums.flat):
            starts = {corner: [] for corner in starts}
        running = self._issue(starts, range(0, depth, self._step))
        for corner, regs in running.items():
            for place, reg in zip(places[corner], regs):
                sums[place] = reg

    def accumulate_chains(self, sums: Elements, depth: int, chain: int) -> None:
        """The unit starts from zero for each stretch of the depth, and its sums are scaled and added outside it."""
        for first, (corner, places) in itertools.product(range(0, depth, chain), self._places(sums).items()):
            running = self._issue({corner: []}, range(first, min(first + chain, depth), self._step))
            regs = self._wait(running)[corner]
            totals = [self._add(sums[place], reg, place, first) for place, reg in zip(places, regs)]
            for place, total in zip(places, pin(self._builder, totals)):  # so that the next chain can reuse `regs`
                sums[place] = total

    def _add(self, total: Reg, value: Reg, place: _Place, depth: int) -> Reg:
        factors = [
            as_scale(self._context, self._scale(side, place[side], depth), self._scales[side].dtype)
            for side, scale in self._plan.scales.items()
            if not scale.on_operand
        ]
        return add_scaled(total, value, factors) if factors else total + value

    def _scale(self, side: int, row: int, depth: int) -> Element:
        found: Element = self._scales[side].elements[row, depth // self._plan.scales[side].group]
        return found

    def _issue(self, starts: _Sums, depths: range) -> _Sums:
        """Adds to each instruction's sums. Where there are none, it starts from zero."""
        plan = self._plan
        builder = self._builder
        primitive = primitives.WGMMA if plan.a else primitives.WGMMA_REGISTERS
        attributes = {
            "a": plan.types[0].name,
            "b": plan.types[1].name,
            "a_transposed": plan.a is not None and plan.a.is_transposed,
            "b_transposed": plan.b.is_transposed,
        }
        sum_type = "i32" if plan.types[0].is_integer else "f32"
        sums = {corner: pin(builder, regs) for corner, regs in starts.items()}
        rows = dict.fromkeys(corner.row for corner in sums)
        is_decoded = self._a is not None and self._a.dtype is not plan.types[0]  # while the last step's products run
        at_once = _DECODED_STEPS if is_decoded else len(depths)
        for first in range(0, len(depths), at_once):
            steps = depths[first : first + at_once]
            a = self._a_operands([(row, depth) for depth in steps for row in rows])
            builder.create(primitives.WGMMA_FENCE)
            for depth, corner in itertools.product(steps, sums):
                operands = [*a[corner.row, depth], self._descriptor(plan.b, 1, corner.column, depth), *sums[corner]]
                sums[corner] = builder.effect(primitive, operands, [sum_type] * (plan.columns // 2), **attributes)
        builder.create(primitives.WGMMA_COMMIT)
        return sums

    def _wait(self, running: _Sums) -> _Sums:
        self._builder.create(primitives.WGMMA_WAIT, pending=0)
        return {corner: pin(self._builder, regs) for corner, regs in running.items()}

    def _a_operands(self, places: Sequence[tuple[int, int]]) -> dict[tuple[int, int], list[Reg]]:
        """For each of these first rows and depths."""
        if self._plan.a:
            return {place: [self._descriptor(self._plan.a, 0, *place)] for place in places}

        def words_for(has_usual_scales: bool) -> list[Reg]:
            return [word for place in places for word in self._a_words(*place, has_usual_scales)]

        is_scaled = 0 in self._scales and self._plan.scales[0].on_operand
        scales = list(self._scales[0].elements.flat) if is_scaled else []
        words = for_any_scales(self._context, scales, ["i32"] * _A_WORDS * len(places), words_for)
        return {place: pin(self._builder, words[_A_WORDS * index :][:_A_WORDS]) for index, place in enumerate(places)}

    def _a_words(self, top: int, depth: int, has_usual_scales: bool) -> list[Reg]:
        assert self._a is not None
        scalars = self._context.scalars
        dtype = self._a.dtype
        compute = self._plan.types[0]
        is_scaled = 0 in self._scales and self._plan.scales[0].on_operand
        count = self._step // 8  # in one register
        words = []
        for first, row in itertools.product((depth // 4, depth // 4 + count), (top, top + 1)):
            elements = list(self._a.elements[row, first : first + count])
            if dtype is dtypes.f4e2m1 and compute is dtypes.bf16:
                scale = scalars.register(self._scale(0, row, depth), dtypes.e8m0) if is_scaled else None
                words.append(self._decoded_pair(elements, scale, has_usual_scales))
            else:
                words += [reg.bitcast("i32") for reg in as_operand(self._context, elements, dtype, compute)]
        return words

    def _decoded_pair(self, pair: Sequence[Element], scale: Reg | None, is_usual: bool) -> Reg:
        """Two FP4 values that lie half a word apart are decoded with the rest of their word, for far less each."""
        low, high = (as_field(element, dtypes.f4e2m1.bits) for element in pair)
        if not low or not high or low.word is not high.word or high.shift != low.shift + 16:
            return decode_byte(self._context.scalars.pack(pair, dtypes.f4e2m1)[0], scale, is_usual)
        decoding = low.word, scale, is_usual
        pairs = self._builder.once(("decoded", *decoding), lambda: decode_word(*decoding))
        return pairs[low.shift // dtypes.f4e2m1.bits]

    @functools.cached_property
    def _opaque_zero(self) -> Reg:
        """A zero that keeps what it is added to in a loop: ptxas neither sees through a shuffle nor moves it."""
        return self._context.from_lane(self._context.scalars.integer(self._context.thread), Affine()) & 1

    def _would_be_hoisted(self, operand: SharedOperand) -> bool:
        """A copy stays in one place, so ptxas would keep all its descriptors in registers throughout a loop."""
        rows = ROWS if operand is self._plan.a else self._plan.columns
        descriptors = math.prod(operand.tile.shape) // (rows * self._step)
        is_repeated = isinstance(operand.tile, CopiedTile) and self._context.ordering.in_loop
        return is_repeated and descriptors > _FEW_DESCRIPTORS

    def _descriptor(self, operand: SharedOperand, side: int, register: int, depth: int) -> Reg:
        """Of the part of a tile that starts where a warpgroup's first thread has this register of the result.

        Its fields are the start, two strides and the swizzle. The first three count 16 bytes.
        """
        corner: list[Affine | int] = [0] * len(operand.tile.shape)
        corner[operand.row_axis] = self._plan.result.coordinate(side, self._first_thread, register)
        corner[operand.depth_axis] = depth
        ring, tile_start = self._stages.place(operand.tile)
        start = tile_start + operand.layout.unswizzled(corner) * (operand.layout.bits // 8)
        panel = operand.width * operand.tile.shape[operand.strided_axis]
        eight_rows = 8 * operand.width
        leading, stride = (eight_rows, panel) if operand.is_transposed and operand.width == 16 else (panel, eight_rows)
        base = (self._builder.pure(primitives.SHARED_ADDRESS, [ring], "i32") >> 4) & 0x3FFF
        if self._would_be_hoisted(operand):
            base += self._opaque_zero
        constant = start.constant // 16 + (leading // 16 << 16)
        low: Reg = base + self._context.scalars.integer(start.variable // 16) + constant
        return low.resize(64) | (stride // 16 << 32 | _SWIZZLE_MODES[operand.width] << 62)
