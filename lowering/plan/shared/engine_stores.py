"""Finds the stores that the copy engine can make from shared memory, while the threads go on."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flydsl.ir import Op, Program, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.analysis.staged_tiles import AccessedTile
from flydsl.lowering.plan.layout.layouts import Layouts
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.rewrite import ring_ops

_LEAST_BITS = 1024  # in one thread. A smaller store is over before the engine would have started


@dataclass(frozen=True)
class EngineStore:
    """Each wave puts its own part of the tile in shared memory, a *box* at a time, and has the engine take that."""

    tile: AccessedTile
    copy: EngineCopy
    box_bytes: int
    boxes: int  # of one wave
    slots: int  # how many of them it has room for at once

    def bytes_for(self, waves: int) -> int:
        return waves * self.slots * self.box_bytes


StorePlanner = Callable[[AccessedTile, Layout], EngineStore | None]


class EngineStores:
    def __init__(self, program: Program, planner: StorePlanner | None) -> None:
        """The engine's writes are in no order with the threads' accesses, so nothing in the kernel may need one."""
        self._planner = planner if not any(map(_publishes, program.body.walk())) else None
        accesses = (op for op in program.body.find(ops.Addressing) if op.buffer.space == "global")
        self._accesses = Counter(op.buffer.aliases for op in accesses)
        self._stores = program.body.find(ops.Store)
        self._probe = Probe()

    def plan(self, op: ops.Access, layout: Layout) -> EngineStore | None:
        if not self._planner or not isinstance(op, ops.Store) or op.buffer.space != "global":
            return None
        is_large = math.prod(layout.registers) * op.dtype.bits >= _LEAST_BITS
        is_plain = self._accesses[op.buffer.aliases] == 1 and not op.memory.may_overlap and not op.memory.choice
        is_wanted = is_large and is_plain and op.cache == "default"
        return self._planner(AccessedTile(op, self._probe), layout) if is_wanted else None

    def with_fewer_slots(self, layouts: Layouts) -> Iterator[dict[ops.Store, EngineStore]]:
        """The plans for all the stores, and then ever thriftier ones. In the last, the threads make the stores."""
        plans = {op: plan for op in self._stores if (plan := self.plan(op, layouts.of(op)[0].layout))}
        slots = max((plan.slots for plan in plans.values()), default=0)
        while slots:
            yield {op: dataclasses.replace(plan, slots=min(plan.slots, slots)) for op, plan in plans.items()}
            slots //= 2
        yield {}


def _publishes(op: Op) -> bool:
    """Whether another block or kernel may count on the stores so far, once this has run."""
    if isinstance(op, ops.Atomic):
        return op.releases
    if isinstance(op, ops.ReleaseDependents):
        return op.publish
    is_ours = isinstance(op, ring_ops.Step | ring_ops.Fetch)
    return op.has_effects and not is_ours and not isinstance(op, ops.Store | ops.Assume | ops.PrefetchRun)
