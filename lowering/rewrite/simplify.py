"""Tidies the traced IR, so that the tracer can be naive about what it carries through control flow."""

from __future__ import annotations

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.waits import check_waits
from flydsl.lowering.rewrite.dead_code import remove_dead

_SPECULATED_OPS = 24  # an `if` with no more scalar arithmetic than this becomes a select

_Replacements = dict[Value, Value]


def simplify(program: Program) -> None:
    _straighten(program.body, {})
    check_waits(program.body)  # while a loop that only waits is still there
    remove_dead(program.body)


def _is_scalar_arithmetic(op: Op) -> bool:
    return isinstance(op, ops.Elementwise | ops.Constant) and not op.result.shape


def _hoist(op: Op, block: Block) -> None:
    op.result.block = block
    block.ops.append(op)


def _straighten(block: Block, replaced: _Replacements) -> None:
    def resolve(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    original = block.ops
    block.ops = []
    for op in original:
        op.replace_operands(resolve)
        if isinstance(op, ops.Loop):
            _straighten_loop(op, block, replaced)
        elif isinstance(op, ops.If):
            _straighten(op.then, replaced)
            _straighten(op.otherwise, replaced)
            if _speculate(op, block, replaced):
                continue
        block.ops.append(op)
    block.yields = [resolve(value) for value in block.yields]


def _speculate(branch: ops.If, block: Block, replaced: _Replacements) -> bool:
    """Replaces a small `if` with selects, and says whether it did. No op can trap, so both arms may simply run."""
    inner = [*branch.then.ops, *branch.otherwise.ops]
    choices = list(zip(branch.results, branch.then.yields, branch.otherwise.yields))
    replaced.update((result, then) for result, then, otherwise in choices if then is otherwise)
    if len(inner) > _SPECULATED_OPS or not all(map(_is_scalar_arithmetic, inner)):
        return False
    for op in inner:
        _hoist(op, block)
    for result, then, otherwise in choices:
        if then is not otherwise:
            replaced[result] = block.add(ops.Select(branch.condition, then, otherwise), branch.location)
    return True


def _straighten_loop(loop: ops.Loop, outer: Block, replaced: _Replacements) -> None:
    """Writes what does not change, and counters like `columns += 64`, as functions of the iteration."""
    body = loop.body
    for each in loop.carried:
        if _origin(each.passed, body) is each.argument:
            replaced[each.argument] = replaced[each.result] = each.initial
    staying = []
    for op in body.ops:
        op.replace_operands(lambda value: replaced.get(value, value))
        if _is_scalar_arithmetic(op) and all(value.block is not body for value in op.operands):
            _hoist(op, outer)
        else:
            staying.append(op)
    body.ops = []
    for carried in loop.carried:
        if update := _counter_update(carried, body):
            iteration = body.add(ops.Cast(loop.iteration, carried.argument.dtype), update.location)
            so_far = body.add(ops.Binary("mul", iteration, update.b), update.location)
            replaced[carried.argument] = body.add(ops.Binary(update.kind, carried.initial, so_far), update.location)
    body.ops += staying
    _straighten(body, replaced)


def _origin(value: Value, block: Block) -> Value:
    """What a value was before the block's `if`s and loops passed it through unchanged, as a `continue` has them do."""
    op = value.op
    if value.block is block and isinstance(op, ops.If):
        then, otherwise = (_origin(arm.yields[op.results.index(value)], arm) for arm in op.blocks)
        return _origin(then, block) if then is otherwise else value
    if value.block is block and isinstance(op, ops.Loop):
        carried = op.carried[op.results.index(value)]
        return _origin(carried.initial, block) if _origin(carried.passed, op.body) is carried.argument else value
    return value


def _counter_update(carried: ops.Carried, body: Block) -> ops.Binary | None:
    """The op by which each iteration moves an integer the same scalar distance, if that is all that happens to it."""
    update = carried.passed.op
    if not isinstance(update, ops.Binary) or update.kind not in ("add", "sub") or update.a is not carried.argument:
        return None
    is_steady = not update.b.shape and update.b.block is not body
    return update if is_steady and carried.argument.dtype.is_integer else None
