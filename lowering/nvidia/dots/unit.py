"""Chooses among NVIDIA's own ways to run a `dot`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from flydsl.ir import ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.emit.transfers.units import Destination
from flydsl.lowering.nvidia import primitives, stmatrix
from flydsl.lowering.nvidia.dots import fp4_vectors, ldmatrix, wgmma, wgmma_plans
from flydsl.lowering.plan.dots import DotPlan, Setting, in_registers
from flydsl.lowering.thread.builder import Builder, Reg


class TensorCores:
    def plan(self, dot: ops.Dot, setting: Setting) -> DotPlan | None:
        fastest = wgmma_plans.plan(dot, setting)
        if isinstance(fastest, DotPlan):
            return fastest
        other = fp4_vectors.plan(dot, setting) or ldmatrix.plan(dot, setting) or in_registers(dot, setting)
        return dataclasses.replace(other, advice=f"this is not wgmma, {fastest}") if fastest else other

    def multiply(self, context: Context, stages: Stages, dot: ops.Dot, inputs: Sequence[Fragment]) -> Fragment:
        match method := context.schedule.dots[dot].method:
            case wgmma_plans.Wgmma():
                return wgmma.multiply(context, stages, dot, method, inputs)
            case fp4_vectors.VectorProduct():
                return fp4_vectors.multiply(context, method.product, inputs)
            case ldmatrix.LoadedProduct():
                return ldmatrix.multiply(context, stages, dot, method, inputs)
        raise AssertionError(f"{method} is not one of this unit's plans")

    def write(self, context: Context, tile: Fragment, to: Destination, site: int) -> bool:
        is_whole = all(size % stmatrix.SIDE == 0 for size in tile.shape) and not tile.layout.replicas(context.threads)
        has_instruction = "wgmma" in context.schedule.target.features
        if not has_instruction or tile.dtype.bits != 16 or not is_whole or stmatrix.line_axis(tile.layout) is None:
            return False

        def locate(position: Sequence[Affine]) -> Address:
            offset = to.offset(position) * 2
            return Address.at(context, to.pointer, offset)

        stmatrix.write(context, tile, to.inner_axis, locate, site)
        return True

    def see_writes(self, builder: Builder) -> None:
        builder.create(primitives.FENCE_PROXY)

    def wait(self, builder: Builder, pending: int) -> None:
        builder.create(primitives.WGMMA_WAIT, pending=pending)

    def finished(self, builder: Builder, sums: Sequence[Reg]) -> list[Reg]:
        alike = itertools.groupby(sums, key=lambda reg: reg.type)
        return [reg for _, regs in alike for reg in wgmma.pin(builder, list(regs))]
