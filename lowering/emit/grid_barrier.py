"""The barrier between all the blocks of a cooperative launch.

The driver gives each such launch a counter whose low 31 bits are zero. Between them the blocks add 2³¹ to it, so its
top bit flips when the last of them arrives, and it is then ready for the next barrier.
"""

from __future__ import annotations

import functools
import operator

from flydsl.lowering.emit.context import Context
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Builder, Reg

_TOP_BIT = 1 << 31
_COUNTER = {"constant": 0, "signed": False, "bytes": 4, "site": 0, "scope": "device"}


def emit(context: Context) -> None:
    context.note("waits for every block of the grid")
    context.intrinsics.release("device")
    context.in_first_thread(lambda: _arrive_and_wait(context.builder))
    context.builder.barrier()


def _arrive_and_wait(builder: Builder) -> None:
    counter = [builder.pure(primitives.GRID_COUNTER, [], "global"), builder.constant(0), builder.truth(True)]
    addition = {**_COUNTER, "kind": "add", "dtype": "u32", "order": "release"}
    (before,) = builder.effect(primitives.ATOMIC, [*counter, _share(builder)], ["i32"], **addition)
    loop = builder.create("scf.while", [before], ["i32"], regions=2)
    with builder.region(loop, 0, ["i32"]) as (found,):
        builder.create("scf.condition", [(found ^ before).compare("sge", 0), found])
    with builder.region(loop, 1, ["i32"]):
        again = builder.effect(primitives.ATOMIC_LOAD, counter, ["i32"], **_COUNTER, order="acquire")
        builder.create("scf.yield", again)
    builder.create(primitives.FENCE, scope="device", order="acquire")


def _share(builder: Builder) -> Reg:
    """Each block adds 1, but the first adds all the rest."""
    ids = [builder.pure(primitives.BLOCK_ID, [], "i32", axis=axis) for axis in range(3)]
    sizes = [builder.pure(primitives.NUM_BLOCKS, [], "i32", axis=axis) for axis in range(3)]
    is_first = functools.reduce(operator.or_, ids).compare("eq", 0)
    others = functools.reduce(operator.mul, sizes) - 1
    share: Reg = is_first.select(builder.constant(_TOP_BIT) - others, 1)
    return share
