"""Tells the assembler how many blocks are to share a multiprocessor's registers."""

from __future__ import annotations

from flydsl.lowering.analysis import occupancy
from flydsl.lowering.plan import limits
from flydsl.lowering.plan.schedule import Schedule


def blocks_to_leave_room_for(schedule: Schedule) -> int | None:
    """None leaves it to the assembler.

    Registers are not held back for blocks that a multiprocessor lacks the threads or the shared memory for.
    """
    fitting = occupancy.blocks_per_sm(schedule.target, schedule.threads, schedule.shared_memory.size, registers=1)
    fitting = max(fitting, 1)
    options = schedule.program.options
    if options.blocks_per_sm is not None:
        return min(options.blocks_per_sm, fitting)
    if not schedule.target.spills_early or options.max_registers:
        return None
    together = limits.registers_per_thread(options, fitting * schedule.threads)
    alone = limits.registers_per_thread(options, schedule.threads)
    return fitting if together == alone else None  # then saying so takes no register away
