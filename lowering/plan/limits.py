"""Refuses kernels that a target cannot launch, or that would take minutes to compile."""

from __future__ import annotations

import math
from collections import Counter

from flydsl.errors import CompileError
from flydsl.ir import Op, Program, Value
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layouts import Layouts
from flydsl.lowering.target import Target

MAX_WORK = 100_000


def check_threads(program: Program, target: Target, threads: int) -> None:
    if threads > target.max_threads:
        raise CompileError(
            f"a block on {target.name} has at most {target.max_threads} threads, not {threads}", program.location
        )
    if threads * (program.options.blocks_per_sm or 1) > 2 * target.max_threads:
        raise CompileError(
            f"a multiprocessor of {target.name} holds {2 * target.max_threads} threads, which is fewer than "
            f"blocks_per_sm={program.options.blocks_per_sm} blocks of {threads}",
            program.location,
        )


def check_work(program: Program, layouts: Layouts) -> None:
    """Every op is written out for each element that a thread holds, so long unrolls and large tiles multiply."""
    ops, total = list(program.body.walk()), 0
    for op, count in zip(ops, _work(ops, layouts)):
        if (total := total + count) > MAX_WORK:
            raise CompileError(
                f"by here, each of the {layouts.threads} threads has more than {MAX_WORK:,} operations on elements: "
                "use more threads, smaller tiles, or a run-time `range` loop",
                op.location,
            )


def _work(ops: list[Op], layouts: Layouts) -> list[int]:
    wanted: Counter[Value] = Counter()  # of a free tile, the most elements that one of its users takes
    counts = []
    for op in reversed(ops):
        if op.blocks:
            held = [math.prod(layouts.carried[result].registers) for result in op.results]
            for values in (op.operands[1:], *(block.yields for block in op.blocks)):
                for value, count in zip(values, held):
                    wanted[value] = max(wanted[value], count)
            counts.append(sum(held))
            continue
        if op in layouts.spaces:
            count = sum(math.prod(layout.registers) for layout in layouts.spaces[op])
        else:
            count = max([1, *(wanted[result] for result in op.results)])
        for value in op.operands:
            wanted[value] = max(wanted[value], min(count, math.prod(value.shape)))
        if isinstance(plan := layouts.dots.get(op), DotPlan):
            count *= plan.operands[0].registers[-1] // plan.instruction.run
        counts.append(count)
    return counts[::-1]
