"""The dots that NVIDIA's targets plan and emit in ways of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flydsl.ir import Op
from flydsl.lowering.emit.context import Fragment
from flydsl.lowering.nvidia import staged_dots, vector_dots, warpgroup_plans, warpgroups
from flydsl.lowering.plan.dots import Plan
from flydsl.lowering.plan.rings import Ring
from flydsl.lowering.target import Target

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter


def plan(op: Op, target: Target, threads: int, blocks_per_sm: int, rings: Sequence[Ring]) -> Plan | None:
    if rings and "wgmma" in target.features and (whole := warpgroup_plans.plan(op, threads, blocks_per_sm, rings)):
        return whole
    return vector_dots.plan(op, target, threads) or (staged_dots.plan(op, target, threads, rings) if rings else None)


def emit(emitter: KernelEmitter, op: Op, plan: Plan, inputs: Sequence[Fragment]) -> Fragment:
    if isinstance(plan, warpgroup_plans.WarpgroupPlan):
        return warpgroups.dot(emitter, op, plan, inputs)
    if isinstance(plan, vector_dots.VectorPlan):
        return vector_dots.emit(emitter.context, plan, op.result.shape, inputs)
    return staged_dots.emit(emitter, op, plan, inputs)
