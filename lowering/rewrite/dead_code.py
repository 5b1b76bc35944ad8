"""Removes the ops, and the carried values, that nothing with an effect depends on."""

from __future__ import annotations

from collections.abc import Collection

from flydsl.ir import Block, Buffer, Op, Value, ops

_Item = Op | Value


def remove_dead(body: Block) -> None:
    _prune(body, _live(body))


def hint_loads(body: Block) -> frozenset[ops.Load]:
    """The early loads that would be dead but for prefetches. Whatever they read, no result changes."""
    prefetches = body.find(ops.PrefetchRun)
    if not prefetches:
        return frozenset()
    needed = _live(body, ignored=prefetches)
    return frozenset(load for load in body.find(ops.Load) if load.early and load not in needed)


def _live(body: Block, ignored: Collection[Op] = ()) -> set[_Item]:
    owners = {block: op for op in body.walk() for block in op.blocks}
    parents = {inner: op for block, op in owners.items() for inner in block.ops}
    if_read: dict[Buffer, list[Op]] = {}  # a shared tile's views, and the stores to it
    pending: list[_Item] = []
    for op in body.walk():
        if isinstance(op, ops.View | ops.Store) and op.buffer.space == "shared":
            if_read.setdefault(op.buffer, []).append(op)
        elif op.has_effects and op not in ignored:
            pending.append(op)
    live: set[_Item] = set()
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending += _sources(item, item.op or owners[item.block])
            continue
        pending += _inputs(item)
        if item in parents:
            pending.append(parents[item])
        if isinstance(item, ops.Access):
            pending += if_read.pop(item.buffer, [])
    return live


def _inputs(op: Op) -> list[Value]:
    """What an op needs in order to run at all."""
    if isinstance(op, ops.Loop):
        flag = op.results[0]
        return [op.trips, flag]
    return op.operands


def _sources(value: Value, op: Op) -> list[_Item]:
    """`op` gives the value, as a result or as an argument of its block."""
    if isinstance(op, ops.If):
        index = op.results.index(value)
        return [op, op.then.yields[index], op.otherwise.yields[index]]
    if isinstance(op, ops.Loop) and value is not op.iteration:
        index = op.results.index(value) if value.op else op.body.arguments.index(value) - 1
        return [op, op.initial[index], op.results[index], op.body.yields[index]]
    return [op]


def _prune(block: Block, live: set[_Item]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if isinstance(op, ops.Atomic) and live.isdisjoint(op.results):
            op.returns_old = False
            op.results = []
        if not op.block_fields:
            continue
        kept = [index for index, result in enumerate(op.results) if result in live]
        op.results = [op.results[index] for index in kept]
        if isinstance(op, ops.Loop):
            op.initial = [op.initial[index] for index in kept]
            op.body.arguments[1:] = [op.body.arguments[index + 1] for index in kept]
        for inner in op.blocks:
            inner.yields = [inner.yields[index] for index in kept]
            _prune(inner, live)
