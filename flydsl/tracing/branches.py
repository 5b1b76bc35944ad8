"""Traces a run-time `if`: both arms, from the same state, and then what they have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.ir import Block, builder, ops
from flydsl.objects.holders import Holder, Opaque
from flydsl.tile import Tile
from flydsl.tracing import attempts, forms
from flydsl.tracing.forms import Mismatch, Side
from flydsl.tracing.merges import FLAG, RESULT, RETURNED, VALUE, Merge, lose
from flydsl.tracing.state import Missing, Snapshot, State

Body = Callable[[], Any]


def trace_if(condition: Tile, state: State, then: Body, otherwise: Body, skipped: bool = False) -> Any:
    """Returns the merged value of the arms. `skipped`: the second arm is that of a path that has left."""
    trace = builder.current()
    attempt = attempts.current()
    attempt.has_control_flow = True
    began = attempt.aliases.now()
    before = state.save()
    first = _trace_arm(state, then)
    with attempt.aliases.tracers_writes():
        state.restore(before)
    lost = lose(state, _advanced(before, first.snapshot))
    first.snapshot.variables |= dict.fromkeys(lost, Missing.UNBOUND)
    second = _trace_arm(state, otherwise)

    merge = Merge(first, second, began)
    _merge_variables(merge, skipped)
    merge.add_holders()
    results = trace.append(ops.If(condition._value, _close_arm(merge, first), _close_arm(merge, second)))

    takes_other = merge.takes_other()
    is_first_usual = _has_changed(before, first.snapshot)
    base = first if is_first_usual != takes_other else second
    value = merge.apply(base.snapshot, results, takes_other).values[VALUE]
    lose(state, _advanced(before, second.snapshot))
    return value


def _trace_arm(state: State, arm: Body) -> Side:
    with builder.current().inside(Block()) as block:
        value = arm()
    snapshot = state.save()
    snapshot.variables[VALUE] = value
    return Side(state, snapshot, block)


def _close_arm(merge: Merge, side: Side) -> Block:
    assert side.block is not None
    with builder.current().inside(side.block):
        side.block.yields = forms.flatten(merge.forms, side)
    return side.block


def _advanced(before: Snapshot, after: Snapshot) -> list[Holder]:
    opaque = (holder for holder in before.contents if isinstance(holder, Opaque))
    return [holder for holder in opaque if not before.contents[holder].is_same(after.contents[holder])]


def _has_changed(before: Snapshot, after: Snapshot) -> bool:
    return not all(contents.is_same(after.contents[holder]) for holder, contents in before.contents.items())


def _merge_variables(merge: Merge, skipped: bool) -> None:
    ends = merge.first.snapshot.variables, merge.second.snapshot.variables
    flags = [{name for name, value in end.items() if name.startswith(FLAG) and value is True} for end in ends]
    has_left = bool(flags[0]), bool(flags[1]) or skipped
    returned = next((end for end, own in zip(ends, flags) if RETURNED in own), None)
    for name in ends[0]:
        for end, left in zip(ends, has_left):
            if end[name] is Missing.UNBOUND and (left or name == RESULT):
                end[name] = Missing.IGNORED
        try:
            merge.forms[name] = merge.join(name)
        except Mismatch as mismatch:
            if returned and name not in (VALUE, RESULT):
                returned[name] = Missing.IGNORED
                merge.forms[name] = merge.join(name)
            elif any(end[name] is Missing.UNBOUND for end in ends):
                merge.give_up(name, "is assigned on only one side of a run-time branch")
            else:
                merge.give_up(name, f"is {mismatch} on the two sides of a run-time branch")
