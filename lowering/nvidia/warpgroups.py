"""Emits a `dot` as `warpgroup_plans` planned it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flydsl import dtypes
from flydsl.ir import Op
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Elements, Fragment
from flydsl.lowering.emit.matrix import add_scaled, as_operand, as_scale
from flydsl.lowering.nvidia.primitives import decode_fp4_pair
from flydsl.lowering.nvidia.shared_operands import SharedOperand
from flydsl.lowering.nvidia.warpgroup_plans import DEPTH_BITS, THREADS, WarpgroupPlan
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import symbol

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter

_SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}


def dot(emitter: KernelEmitter, op: Op, plan: WarpgroupPlan, inputs: Sequence[Fragment]) -> Fragment:
    a = inputs[0] if isinstance(plan.a, Layout) else None
    start, *scales = inputs[a is not None :]
    ring = plan.b.tile.ring
    lags = op in ring.lagging and emitter.layouts.carried[op.operands[2]] == plan.result
    emitter.context.note(f"multiplies by wgmma.m64n{plan.columns}, with A in {'registers' if a else 'shared memory'}")
    product = _Product(emitter, plan, a, dict(zip(plan.scales, scales)))
    sums = product.accumulate(start.elements.copy(), op.operands[0].shape[1], lags)
    return Fragment(dtypes.f32, op.result.shape, plan.result, sums)


class _Product:
    """Rows and columns here count a thread's registers. The depth counts a tile's elements."""

    def __init__(
        self, emitter: KernelEmitter, plan: WarpgroupPlan, a: Fragment | None, scales: dict[int, Fragment]
    ) -> None:
        self.emitter, self.context, self.builder = emitter, emitter.context, emitter.builder
        self.plan, self.a, self.scales = plan, a, scales
        self.step = DEPTH_BITS // plan.types[1].bits
        groups = self.context.threads // THREADS
        # The shuffle tells ptxas that a wave agrees on this, so that descriptors stay in uniform registers.
        group = self.context.from_lane(self.context.scalars.integer(self.context.thread // THREADS), Affine())
        self.first_thread = symbol(group, 0, groups - 1) * THREADS

    def accumulate(self, sums: Elements, depth: int, lags: bool) -> Elements:
        plan, width = self.plan, self.plan.columns // 4
        corners = list(itertools.product(range(0, sums.shape[0], 2), range(0, sums.shape[1], width)))
        places = {
            (i, j): [(i + index // 2 % 2, j + index // 4 * 2 + index % 2) for index in range(2 * width)]
            for i, j in corners
        }
        if plan.chain is None:
            running = {corner: [sums[place] for place in places[corner]] for corner in corners}
            for corner, regs in self._run(running, range(0, depth, self.step), lags).items():
                for place, reg in zip(places[corner], regs):
                    sums[place] = reg
            return sums
        for first, corner in itertools.product(range(0, depth, plan.chain), corners):
            (regs,) = self._run({corner: []}, range(first, min(first + plan.chain, depth), self.step), False).values()
            totals = []
            for place, reg in zip(places[corner], regs):
                factors = [
                    as_scale(self.context, self._scale(side, place[side], first), self.scales[side].dtype)
                    for side, scale in plan.scales.items()
                    if not scale.on_operand
                ]
                totals.append(add_scaled(sums[place], reg, factors) if factors else sums[place] + reg)
            for place, total in zip(places[corner], self._pin(totals)):  # so that the next chain can reuse `regs`
                sums[place] = total
        return sums

    def _scale(self, side: int, row: int, depth: int) -> Reg | Affine:
        found: Reg | Affine = self.scales[side].elements[row, depth // self.plan.scales[side].group]
        return found

    def _pin(self, regs: list[Reg]) -> list[Reg]:
        """Keeps LLVM from moving what makes or uses these registers past a fence or a wait."""
        return self.builder.effect("nv.pin", regs, [reg.type for reg in regs]) if regs else []

    def _run(
        self, sums: dict[tuple[int, int], list[Reg]], depths: range, lags: bool
    ) -> dict[tuple[int, int], list[Reg]]:
        """Adds to the sums at each corner. Where there are none, it starts from zero."""
        plan, builder = self.plan, self.builder
        shared = [plan.a if isinstance(plan.a, SharedOperand) else None, plan.b]
        attrs = {"a": plan.types[0].name, "b": plan.types[1].name, "a_registers": 1 if shared[0] else 4}
        attrs |= {f"{name}_transposed": int(bool(side and side.is_transposed)) for name, side in zip("ab", shared)}
        sums = {corner: self._pin(regs) for corner, regs in sums.items()}
        for depth in depths:
            rows = {row: self._a(row, depth) for row in dict.fromkeys(row for row, _ in sums)}
            if depth == depths[0] or not shared[0]:
                builder.create("nv.wgmma.fence")
            for (row, column), regs in sums.items():
                operands = [*rows[row], self._descriptor(plan.b, 1, column, depth), *regs]
                sums[row, column] = builder.effect("nv.wgmma", operands, ["f32"] * (plan.columns // 2), **attrs)
        if lags:
            return sums
        builder.create("nv.wgmma.commit")
        builder.create("nv.wgmma.wait", pending=0)
        return {corner: self._pin(regs) for corner, regs in sums.items()}

    def _a(self, row: int, depth: int) -> list[Reg]:
        if self.a is None:
            assert isinstance(self.plan.a, SharedOperand)
            return [self._descriptor(self.plan.a, 0, row, depth)]
        context, dtype, compute, count = self.context, self.a.dtype, self.plan.types[0], self.step // 8
        words = []
        for half, own in itertools.product(range(2), (row, row + 1)):
            elements = list(self.a.elements[own, depth // 4 + half * count :][:count])
            if dtype is dtypes.f4e2m1 and compute is dtypes.bf16:
                scaled = 0 in self.scales and self.plan.scales[0].on_operand
                scale = context.scalars.register(self._scale(0, own, depth), dtypes.e8m0) if scaled else None
                words.append(decode_fp4_pair(context.scalars.pack(elements, dtype)[0], scale))
            else:
                words += as_operand(context, elements, dtype, compute)
        return self._pin(words)

    def _descriptor(self, operand: SharedOperand, side: int, register: int, depth: int) -> Reg:
        """Of the part of a tile that starts where a warpgroup's first thread has this register of the result."""
        tile, width, builder = operand.tile, operand.width, self.builder
        corner: list[Affine | int] = [0] * len(tile.shape)
        corner[operand.row_axis] = self.plan.result.coordinate(side, self.first_thread, register)
        corner[operand.depth_axis] = depth
        ring, slot = self.emitter.rings.place(tile)
        start = slot + operand.arrangement.unswizzled(corner) * (operand.arrangement.bits // 8)
        panel = width * tile.shape[operand.depth_axis if operand.is_transposed else operand.row_axis]
        leading, stride = (8 * width, panel) if operand.is_transposed and width == 16 else (panel, 8 * width)
        base = builder.pure("nv.shared_address", [ring], "i32") >> 4 & 0x3FFF
        low: Reg = (
            base + self.context.scalars.integer(start.variable // 16) + (start.constant // 16 + (leading // 16 << 16))
        )
        return low.resize(64) | (stride // 16 << 32 | _SWIZZLE_MODES[width] << 62)
