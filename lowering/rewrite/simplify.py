"""Tidies the traced IR in place, so that the tracer can be naive about what it carries through control flow."""

from __future__ import annotations

from collections import Counter

from flydsl.ir import Block, Buffer, Op, Program, Value
from flydsl.lowering.analysis.accesses import buffer_of
from flydsl.verifier import ACCESSES, EFFECTS, ELEMENTWISE

_SPECULATED_OPS = 24  # an `if` with no more scalar arithmetic than this becomes a select


def simplify(program: Program) -> None:
    _straighten(program.body, {})
    remove_dead(program.body)


def count_uses(block: Block) -> Counter[Value]:
    inner = (v for op in block.walk() for v in (*op.operands, *(y for b in op.blocks for y in b.yields)))
    return Counter([*inner, *block.yields])


def _is_scalar_arithmetic(op: Op) -> bool:
    return (op.name in ELEMENTWISE or op.name == "constant") and not op.result.shape


def _hoist(op: Op, block: Block) -> None:
    op.result.block = block
    block.ops.append(op)


def _straighten(block: Block, replaced: dict[Value, Value]) -> None:
    def resolve(value: Value) -> Value:
        return resolve(replaced[value]) if value in replaced else value

    ops, block.ops = block.ops, []
    for op in ops:
        op.operands = [resolve(value) for value in op.operands]
        if op.name == "loop":
            _straighten_loop(op, block, replaced)
        elif op.name == "if":
            for arm in op.blocks:
                _straighten(arm, replaced)
            if _speculate(op, block, replaced):
                continue
        block.ops.append(op)
    block.yields = [resolve(value) for value in block.yields]


def _speculate(op: Op, block: Block, replaced: dict[Value, Value]) -> bool:
    """No op can trap, so both arms may simply run."""
    inner = [inner for arm in op.blocks for inner in arm.ops]
    choices = list(zip(op.results, *(arm.yields for arm in op.blocks)))
    if len(inner) > _SPECULATED_OPS or not all(map(_is_scalar_arithmetic, inner)):
        replaced.update((result, a) for result, a, b in choices if a is b)
        return False
    for moved in inner:
        _hoist(moved, block)
    for result, a, b in choices:
        block.ops.append(Op.make(block, op.location, "select", [op.operands[0], a, b], result.dtype, result.shape))
        replaced[result] = a if a is b else block.ops[-1].result
    return True


def _straighten_loop(loop: Op, outer: Block, replaced: dict[Value, Value]) -> None:
    """Writes what does not change, and counters like `columns += 64`, as functions of the iteration."""
    (body,) = loop.blocks
    iteration, *arguments = body.arguments
    replaced.update((arg, first) for arg, first, last in zip(arguments, loop.operands[1:], body.yields) if last is arg)
    inside = []
    for op in body.ops:
        op.operands = [replaced.get(value, value) for value in op.operands]
        if _is_scalar_arithmetic(op) and all(value.block is not body for value in op.operands):
            _hoist(op, outer)
        else:
            inside.append(op)
    counters: list[Op] = []
    for argument, first, last in zip(arguments, loop.operands[1:], body.yields):
        update = last.op
        if argument.dtype.is_integer and update and update.name in ("add", "sub") and update.operands[0] is argument:
            step, dtype = update.operands[1], argument.dtype
            if not step.shape and step.block is not body:
                counters.append(Op.make(body, update.location, "cast", [iteration], dtype, ()))
                counters.append(Op.make(body, update.location, "mul", [counters[-1].result, step], dtype, ()))
                counters.append(
                    Op.make(body, update.location, update.name, [first, counters[-1].result], dtype, first.shape)
                )
                replaced[argument] = counters[-1].result
    body.ops = counters + inside
    _straighten(body, replaced)


def remove_dead(body: Block) -> None:
    owners: dict[Block, Op] = {block: op for op in body.walk() for block in op.blocks}
    parents: dict[Op, Op] = {inner: op for block, op in owners.items() for inner in block.ops}
    # Writes to a shared tile, and its declaration, matter only if something reads it.
    if_read: dict[Buffer, list[Op]] = {}
    pending: list[Op | Value] = []
    for op in body.walk():
        if op.name in ("view", "store") and buffer_of(op).space == "shared":
            if_read.setdefault(buffer_of(op), []).append(op)
        elif op.name in EFFECTS:
            pending.append(op)
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending += _sources(item, owners)
            continue
        pending += [parents[item]] if item in parents else []
        pending += {"if": item.operands[:1], "loop": [*item.operands[:1], *item.results[:1]]}.get(
            item.name, item.operands
        )
        if item.name in ACCESSES:
            pending += if_read.pop(buffer_of(item), [])
    _prune(body, live)


def _sources(value: Value, owners: dict[Block, Op]) -> list[Op | Value]:
    op = value.op or owners[value.block]
    if op.name == "if":
        return [op, *(arm.yields[op.results.index(value)] for arm in op.blocks)]
    if op.name == "loop" and value is not op.blocks[0].arguments[0]:
        (body,) = op.blocks
        index = (op.results if value.op else body.arguments[1:]).index(value)
        return [op, op.operands[index + 1], op.results[index], body.yields[index]]
    return [op]


def _prune(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.name == "atomic":
            op.attrs["used"] = op.result in live
        if not op.blocks:
            continue
        kept = [index for index, result in enumerate(op.results) if result in live]
        op.results = [op.results[index] for index in kept]
        for inner in op.blocks:
            inner.yields = [inner.yields[index] for index in kept]
            if op.name == "loop":
                inner.arguments[1:] = [inner.arguments[index + 1] for index in kept]
                op.operands[1:] = [op.operands[index + 1] for index in kept]
            _prune(inner, live)
