"""Numbers the blocks so that neighbours run on one die, and so share its cache.

The hardware deals blocks to the dies in turn. With two dies and three neighbours, it starts the blocks that the kernel
calls 0, 3, 1, 4, 2, 5, and then 6, 9, 7 and so on. Each such stretch is a *round*. The last has shorter runs, and the
few blocks that are then left over keep their numbers.
"""

from __future__ import annotations

from flydsl.lowering.emit.context import Context
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg


def block_id(context: Context, axis: int) -> Reg:
    dealt = context.builder.pure(primitives.BLOCK_ID, [], "i32", axis=axis)
    dies = context.schedule.target.dies
    neighbours = context.schedule.program.options.neighbours
    if axis or 1 in (dies, neighbours):
        return dealt
    blocks = context.builder.pure(primitives.NUM_BLOCKS, [], "i32", axis=axis)
    in_round = dealt.call("arith.remui", dies * neighbours)
    first = dealt - in_round
    run = (blocks - first).call("arith.divui", dies).call("arith.minui", neighbours)
    die = in_round.call("arith.remui", dies)
    turn = in_round.call("arith.divui", dies)
    return turn.compare("ult", run).select(first + die * run + turn, dealt)
