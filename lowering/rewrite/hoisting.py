"""Moves loads up to the start of a stretch of straight code, so that they wait for memory together.

The assemblers move no load above a store, which might overwrite it, or above a barrier. So a kernel that is written as
load, reduce, store, load, reduce, store would wait for memory again and again. This pass knows which accesses can meet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.rewrite.ring_ops import Share
from flydsl.lowering.rewrite.stageable import is_pure

_MOST_HELD = 64  # registers, for the loads that have moved in one stretch
_MOST_STORES = 64  # that a load passes. It is compared with each, which in a long kernel would take quadratic time
_FEW_REGISTERS = 4  # a load that needs more passes a dot only on its way to shared memory

_Obstacle = ops.Store | ops.Reduce | ops.Combining | ops.Dot | Share
_Passable = _Obstacle | ops.Load | ops.Accessible | ops.WithLayout | ops.View


def hoist_loads(program: Program, elements_held: Callable[[Op], int], spare_registers: int) -> None:
    if program.options.dependent_launch:  # its author has put the loads where they should be around the wait
        return
    for block in all_blocks(program.body):
        _Hoister(elements_held, min(spare_registers, _MOST_HELD)).rewrite(block)


class _Hoister:
    def __init__(self, elements_held: Callable[[Op], int], registers: int) -> None:
        self._elements_held = elements_held
        self._registers = registers
        self._probe = Probe(is_exact=True)

    def rewrite(self, block: Block) -> None:
        shares = {op.x.op: op for op in block.ops if isinstance(op, Share)}
        done: list[Op] = []
        passed: dict[Op, None] = {}  # the ops since the last load that has its place, in order
        obstacles: list[Op] = []  # among those
        room = self._registers
        for op in block.ops:
            is_load = isinstance(op, ops.Load) and op.buffer.space == "global"
            is_passable = is_pure(op) or isinstance(op, _Passable)
            if not is_passable or (is_load and not obstacles):
                done += [*passed, op]
                passed = {}
                obstacles = []
                room = room if is_passable else self._registers
                continue
            passes_dot = any(isinstance(other, ops.Dot) for other in obstacles)
            most = min(room, _FEW_REGISTERS) if passes_dot and op not in shares else room
            if is_load and (moving := self._with_its_addresses(op, passed)) and self._may_pass(op, obstacles, most):
                room -= self._size(op)
                done += moving
                following = [shares[op]] if op in shares else []  # which frees its registers
                passed = dict.fromkeys([*following, *(other for other in passed if other not in moving)])
            else:
                passed[op] = None
                obstacles += [op] if isinstance(op, _Obstacle) else []
        block.ops = [*done, *passed]

    def _size(self, load: Op) -> int:
        return math.ceil(self._elements_held(load) * load.result.dtype.bits / 32)

    def _with_its_addresses(self, load: Op, passed: dict[Op, None]) -> list[Op] | None:
        """The load, after those of the passed ops that it needs. None if they are more than arithmetic."""
        needed: set[Op] = set()
        pending: list[Value] = load.operands
        while pending:
            op = pending.pop().op
            if op in passed and op not in needed:
                assert op is not None
                if not is_pure(op):
                    return None
                needed.add(op)
                pending += op.operands
        return [*(op for op in passed if op in needed), load]

    def _may_pass(self, load: Op, obstacles: Sequence[Op], room: int) -> bool:
        assert isinstance(load, ops.Load)
        stores = [op for op in obstacles if isinstance(op, ops.Store)]
        if self._size(load) > room or len(stores) > _MOST_STORES:
            return False
        return not any(self._probe.may_meet(load, store) for store in stores)
