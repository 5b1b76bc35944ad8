"""Chooses among NVIDIA's own ways to run a `dot`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from flydsl.ir import ops
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.stages import Stages
from flydsl.lowering.nvidia import primitives
from flydsl.lowering.nvidia.dots import fp4_vectors, ldmatrix, wgmma, wgmma_plans
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.thread.builder import Builder, Reg


class TensorCores:
    def plan(self, dot: ops.Dot, setting: Setting) -> DotPlan | None:
        return wgmma_plans.plan(dot, setting) or fp4_vectors.plan(dot, setting) or ldmatrix.plan(dot, setting)

    def multiply(self, context: Context, stages: Stages, dot: ops.Dot, inputs: Sequence[Fragment]) -> Fragment:
        match method := context.schedule.dots[dot].method:
            case wgmma_plans.Wgmma():
                return wgmma.multiply(context, stages, dot, method, inputs)
            case fp4_vectors.VectorProduct():
                return fp4_vectors.multiply(context, method.product, inputs)
            case ldmatrix.LoadedProduct():
                return ldmatrix.multiply(context, stages, dot, method, inputs)
        raise AssertionError(f"{method} is not one of this unit's plans")

    def see_writes(self, builder: Builder) -> None:
        builder.create(primitives.FENCE_PROXY)

    def end_iteration(self, builder: Builder) -> None:
        builder.create(primitives.WGMMA_COMMIT)
        builder.create(primitives.WGMMA_WAIT, pending=1)

    def end_loop(self, builder: Builder, carried: Sequence[Reg]) -> list[Reg]:
        builder.create(primitives.WGMMA_WAIT, pending=0)
        alike = itertools.groupby(carried, key=lambda reg: reg.type)
        return [reg for _, regs in alike for reg in wgmma.pin(builder, list(regs))]
