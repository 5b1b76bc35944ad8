"""Refuses kernels that a target cannot launch, or that would take minutes to compile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from flydsl.errors import CompileError
from flydsl.ir import Op, Program, Value, ops
from flydsl.ir.program import Options
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layout.layouts import Layouts
from flydsl.lowering.plan.products import Product
from flydsl.lowering.plan.shared.shared_memory import SharedMemory
from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.target import MAX_REGISTERS, REGISTER_FILE, Target

_SCALAR_REGISTERS = 24
MAX_WORK = 100_000


def threads_in_block(program: Program, target: Target) -> int:
    """As many as the author asks for, in whole waves."""
    threads = next_multiple(program.options.threads, target.wave)
    if threads > target.max_threads:
        raise CompileError(
            f"a block on {target.name} has at most {target.max_threads} threads, not {threads}", program.location
        )
    # This is what the largest multiprocessors hold. On others, a kernel that is tuned for those gets fewer blocks.
    if threads * (program.options.blocks_per_sm or 1) > 2 * target.max_threads:
        held = target.capacity.waves * target.wave
        raise CompileError(
            f"a multiprocessor of {target.name} holds {held} threads, which is fewer than "
            f"blocks_per_sm={program.options.blocks_per_sm} blocks of {threads}",
            program.location,
        )
    return threads


def out_of_shared_memory(memory: SharedMemory, target: Target) -> CompileError:
    culprit = next(each for each in memory.allocations.values() if each.end > target.shared_bytes)
    return CompileError(
        f"this takes the block's shared memory to {culprit.end:,} bytes, and {target.name} has "
        f"{target.shared_bytes:,} (shared tiles, top-k and changes of layout all use it): use smaller tiles",
        culprit.location,
    )


def registers_per_thread(options: Options, threads: int) -> int:
    """The most that a thread may have. Both vendors' multiprocessors have at least this large a file."""
    shared_out = REGISTER_FILE // (threads * (options.blocks_per_sm or 1))
    return min(shared_out, options.max_registers or MAX_REGISTERS, MAX_REGISTERS)


def spare_registers(program: Program, layouts: Layouts, threads: int) -> int:
    """A guess at how many a thread does not need. Work on its largest tile takes half as many again as the tile."""
    largest = max(map(layouts.elements_held, layouts.placements), default=0)
    return registers_per_thread(program.options, threads) - 3 * largest // 2 - _SCALAR_REGISTERS


def check_work(program: Program, layouts: Layouts, dots: Mapping[ops.Dot, DotPlan], threads: int) -> None:
    """Every op is written out for each element that a thread holds, so long unrolls and large tiles multiply."""
    total = 0
    for op, count in reversed(_work(program, layouts).items()):
        product = dots[op].method if isinstance(op, ops.Dot) else None
        steps = product.operands[0].registers[-1] // product.instruction.run if isinstance(product, Product) else 1
        if isinstance(op, ops.Combining):
            steps = max(len(op.combine.body.ops), 1)
        total += count * steps
        if total > MAX_WORK:
            raise CompileError(
                f"by here, each of the {threads} threads has more than {MAX_WORK:,} operations on elements: "
                "use more threads, smaller tiles, or a run-time `range` loop",
                op.location,
            )


def _work(program: Program, layouts: Layouts) -> dict[Op, int]:
    """How many elements each op makes in a thread, with the last op first."""
    wanted: Counter[Value] = Counter()  # of a rematerialised tile, the most elements that one of its users takes
    counts = {}
    for op in reversed(list(program.body.walk())):
        if op.blocks:
            held = [math.prod(layouts.of_carried(result).registers) for result in op.results]
            entering = op.initial if isinstance(op, ops.Loop) else []
            for values in (entering, *(block.yields for block in op.blocks)):
                for value, count in zip(values, held):
                    wanted[value] = max(wanted[value], count)
            counts[op] = sum(held)
            continue
        if op in layouts.placements:
            counts[op] = sum(math.prod(placement.layout.registers) for placement in layouts.placements[op])
        else:
            counts[op] = max([1, *(wanted[result] for result in op.results)])
        for value in op.operands:
            wanted[value] = max(wanted[value], min(counts[op], math.prod(value.shape)))
    return counts
