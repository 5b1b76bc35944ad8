"""Refuses the waits that could never end: a grid barrier that some blocks skip, and a poll with a plain load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from flydsl import dtypes
from flydsl.errors import CompileError
from flydsl.ir import Block, Op, Value, ops


def check_waits(body: Block) -> None:
    """The body must carry nothing needlessly through its branches and loops, and still have its dead code."""
    flow = _Dependence(body)
    for barrier in body.find(ops.GridBarrier):
        _check_every_block_comes(barrier, flow)
    for loop in body.find(ops.Loop):
        if load := _plain_poll(loop, flow):
            raise CompileError(
                f"this loop waits for {load.buffer.name} to change, which a plain load need never see: read it with "
                'fly.atomic_load(..., order="acquire"), and write it with fly.atomic_store(..., order="release")',
                load.location,
            )


class _Dependence:
    def __init__(self, body: Block) -> None:
        self._owners = {block: op for op in body.walk() for block in op.blocks}
        self._parents = {inner: op for block, op in self._owners.items() for inner in block.ops}
        self._shared_writes = [op for op in body.find(ops.Access) if op.writes and op.buffer.space == "shared"]

    def controls(self, op: Op) -> Iterator[tuple[Op, list[Value]]]:
        """The branches and loops around an op, each with the values that decide whether it runs."""
        while parent := self._parents.get(op):
            if isinstance(parent, ops.Loop):
                yield parent, [parent.trips, parent.carried[0].argument]
            elif isinstance(parent, ops.If):
                yield parent, [parent.condition]
            op = parent

    def closure(self, roots: Iterable[Value], inside: ops.Loop | None = None) -> list[Value]:
        """These and all that they depend on; or only that which is made `inside` one iteration of a loop."""
        blocks = inside and {inside.body, *(block for op in inside.body.walk() for block in op.blocks)}
        found: dict[Value, None] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value in found or (blocks and value.block not in blocks):
                continue
            found[value] = None
            if not inside or value not in inside.body.arguments:
                pending += self._sources(value)
        return list(found)

    def _sources(self, value: Value) -> list[Value]:
        op = value.op or self._owners[value.block]
        if isinstance(op, ops.If):
            index = op.results.index(value)
            return [op.condition, op.then.yields[index], op.otherwise.yields[index]]
        if isinstance(op, ops.Loop):
            for carried in op.carried:
                if value is carried.argument:
                    return [carried.initial, carried.passed]
                if value is carried.result:
                    return [carried.argument, op.trips, op.carried[0].argument]
            return []
        writes = [each for each in self._shared_writes if isinstance(op, ops.Access) and each.buffer == op.buffer]
        conditions = [value for write in writes for _, values in self.controls(write) for value in values]
        return [*op.operands, *(value for write in writes for value in write.operands), *conditions]


def _check_every_block_comes(barrier: ops.GridBarrier, flow: _Dependence) -> None:
    """What blocks load from one address is taken to be the same. The emulator reports the race if it may not be."""
    for control, deciding in flow.controls(barrier):
        for value in flow.closure(deciding):
            if isinstance(value.op, ops.BlockId) or (isinstance(value.op, ops.Atomic) and value.op.writes):
                cause = "fly.block_id" if isinstance(value.op, ops.BlockId) else "what an atomic update returns"
                kind = "loop" if isinstance(control, ops.Loop) else "branch"
                raise CompileError(
                    f"every block must reach fly.grid_barrier() equally often, but the {kind} on line "
                    f"{control.location.line} depends on {cause}: let every block take it, and mask their work",
                    barrier.location,
                )


def _plain_poll(loop: ops.Loop, flow: _Dependence) -> ops.Load | None:
    """A load that finds the same in every iteration, and for a change in which the loop waits."""
    if ops.synchronises(loop.body):
        return None
    written = {(op.buffer.space, op.buffer.aliases) for op in loop.body.find(ops.Access) if op.writes}

    def changes(value: Value) -> bool:
        if isinstance(value.op, ops.Load):
            return (value.op.buffer.space, value.op.buffer.aliases) in written
        return isinstance(value.op, ops.Atomic) or value in loop.body.arguments

    def is_steady(value: Value) -> bool:
        return not any(map(changes, flow.closure([value], loop)))

    def loads_behind(value: Value) -> list[ops.Load]:
        return [each.op for each in flow.closure([value], loop) if isinstance(each.op, ops.Load)]

    goes_on = loop.carried[0].passed
    if not loads_behind(goes_on):
        return None
    if loop.is_endless and is_steady(goes_on):
        return loads_behind(goes_on)[0]
    # One that gives up after some tries is told from a loop that has a bound in memory by its doing nothing else.
    is_idle = all(isinstance(op, ops.Assume) for op in loop.body.walk() if op.has_effects)
    if not is_idle or not all(is_steady(load.result) for load in loop.body.find(ops.Load)):
        return None
    choices = _choices(each.passed for each in loop.carried)
    if not all(each.dtype is dtypes.bool or not each.op or _adds_one(each) or is_steady(each) for each in choices):
        return None
    tests = [value for value in flow.closure([goes_on], loop) if value.dtype is dtypes.bool and is_steady(value)]
    return next((load for test in tests for load in loads_behind(test)), None)


def _choices(values: Iterable[Value]) -> Iterator[Value]:
    """The values that these may be, whichever way the branches go."""
    seen = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        match op := value.op:
            case ops.Select():
                pending += [op.then, op.otherwise]
            case ops.If():
                pending += [arm.yields[op.results.index(value)] for arm in op.blocks]
            case _:
                yield value


def _adds_one(value: Value) -> bool:
    op = value.op
    if not isinstance(op, ops.Binary) or op.kind != "add" or not value.dtype.is_integer or value.shape:
        return False
    return any(isinstance(x.op, ops.Constant) and x.op.value == 1 for x in op.operands)
