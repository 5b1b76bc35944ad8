"""Chooses a way to run each `dot`: one of the vendor's own if it offers one, and otherwise that of `products`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from flydsl.ir import Program, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import CopiedTile, SharedTile
from flydsl.lowering.plan.products import plan_product
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.target import Target


@dataclass(frozen=True)
class DotPlan:
    description: str
    method: object  # a `Product`, or whatever the vendor's matrix unit needs in order to emit it
    inputs: tuple[Layout | None, ...]  # for each of the op's operands; None for one that is read from shared memory
    result: Layout  # with a leading axis of partial sums, if there are any
    shared: Mapping[SharedTile, SharedLayout] = field(default_factory=dict)  # how those operands must lie there
    bypasses_threads: bool = False  # the matrix unit reads them itself
    overlaps: bool = False  # it may still be running when the loop's next iteration begins
    # Not None if it runs beside the threads. A dot can add to the unfinished sums of another that has the same.
    accumulator: Hashable | None = None
    advice: str = ""  # on why it does not run in a faster way


@dataclass(frozen=True)
class Setting:
    """What surrounds a dot."""

    target: Target
    threads: int
    registers: int  # the most that a thread may have
    rings: tuple[Ring, ...]
    may_copy: bool  # operands to shared memory


DotPlanner = Callable[[ops.Dot, Setting], DotPlan | None]


def plan_dots(program: Program, setting: Setting, vendors_planner: DotPlanner | None) -> dict[ops.Dot, DotPlan]:
    plans = {}
    for dot in program.body.find(ops.Dot):
        offered = vendors_planner(dot, setting) if vendors_planner else None
        plans[dot] = offered or in_registers(dot, setting)
    return plans


def copied_operands(plans: Mapping[ops.Dot, DotPlan]) -> dict[CopiedTile, list[ops.Dot]]:
    """With the dots that read each."""
    readers: dict[CopiedTile, list[ops.Dot]] = {}
    for dot, plan in plans.items():
        for tile in plan.shared:
            if isinstance(tile, CopiedTile):
                readers.setdefault(tile, []).append(dot)
    return readers


def in_registers(dot: ops.Dot, setting: Setting) -> DotPlan:
    product = plan_product(dot, setting.target, setting.threads)
    return DotPlan(product.instruction.mnemonic, product, product.inputs, product.result)
