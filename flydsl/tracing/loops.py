"""Traces a run-time loop. Its body is traced until the forms of its state stop changing.

`total = 0` starts as Python's number. The first try shows that it changes, and to what type; the second carries it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from flydsl import dtypes
from flydsl.builtins.casts import convert
from flydsl.errors import CompileError
from flydsl.ir import Block, Value, builder, ops
from flydsl.objects.anatomy import same_value
from flydsl.objects.holders import Holder, Opaque
from flydsl.tile import Tile
from flydsl.tracing import attempts, forms
from flydsl.tracing.aliases import Tally
from flydsl.tracing.forms import Kept, Mismatch, Side
from flydsl.tracing.merges import RESULT, Merge
from flydsl.tracing.state import Host, Missing, Place, Snapshot, State

_MAX_SETTLING = 6  # iterations, in which a memo may go on gaining keys
_MAX_LIKENESS_DEPTH = 8


@dataclass(frozen=True)
class Loop:
    trips: Any
    go: Any  # whether the first iteration runs, if there is one
    iterate: Callable[[Tile], Any]  # traces the body for an iteration's number, and returns whether to go on
    body: Callable[..., Any]
    flags: Sequence[str] = ()  # that end it
    test: Callable[[], Any] | None = None
    stages: int = 1
    ahead: int = 1

    def state(self) -> State:
        return State(attempts.current().host, self.body, *filter(None, [self.test]))


@dataclass
class _Try:
    """One trace of the body."""

    block: Block
    start: Side
    copies: Sequence[Any]  # made for the head of the loop
    end: Side = field(init=False)
    again: Any = field(init=False)  # whether another iteration follows


def trace_loop(loop: Loop) -> None:
    trace = builder.current()
    attempt = attempts.current()
    attempt.has_control_flow = True
    tracer = _LoopTracer(loop)
    merge, last = tracer.converge()
    if merge.doubts:
        last = tracer.as_any_iteration(merge, last)
    with trace.inside(last.block):
        last.block.yields = [convert(last.again, dtypes.bool)._value, *forms.flatten(merge.forms, last.end)]
    trips = convert(loop.trips, dtypes.i64)._value
    initial = [convert(loop.go, dtypes.bool)._value, *forms.flatten(merge.forms, tracer.before)]
    op = ops.Loop(trips, initial, last.block, loop.stages, loop.ahead)
    trace.append(op)

    always_runs = loop.go is True and not isinstance(loop.trips, Tile) and loop.trips > 0
    never_ran = not always_runs and merge.takes_other()
    base = tracer.before if never_ran else last.end
    merge.apply(base.snapshot, _final_values(op)[1:], second_order=not never_ran)


class _LoopTracer:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.state = loop.state()
        self.before = Side(self.state, self.state.save())
        self._began = attempts.current().aliases.now()
        self._abandoned: set[Place] = set()
        self._shared_tiles = builder.current().shared_tiles
        self._messages = len(builder.current().program.messages)

    def converge(self) -> tuple[Merge, _Try]:
        """The limit on steps ends a loop whose forms would go on changing."""
        merge = self._merge(self.before, self.before, set(self.state.data))
        while True:
            builder.current().spend()
            last = self._begin(merge, self.before.snapshot)
            self._finish(last)
            carried = {*self.state.data, *(place[0] for place in merge.forms if isinstance(place, tuple))}
            widened = self._merge(last.start, last.end, carried)
            if widened.advanced:
                raise _refusal(widened.advanced[0])
            self._abandoned |= widened.abandoned
            if widened.outline() == merge.outline():
                return widened, last
            merge = widened

    def as_any_iteration(self, merge: Merge, last: _Try) -> _Try:
        """What is in doubt must stop changing. Some attempt traces the body from each state on the way."""
        for _ in range(_MAX_SETTLING if merge.is_memo else 1):
            if not merge.takes_other():
                return last
            last = self._begin(merge, last.end.snapshot, second_order=True)
            state = self.loop.state()  # with whatever the earlier iterations added
            start = state.save()
            self._finish(last)
            if _has_settled(merge, last, start, state.save()):
                return last
            if not state.host.carries:
                _tally_counts(state.host, start, last.end.snapshot)
        raise CompileError("this loop's state does not settle")

    def _begin(self, merge: Merge, base: Snapshot, second_order: bool = False) -> _Try:
        trace = builder.current()
        block = Block()
        trace.shared_tiles = self._shared_tiles  # so that the program does not show how many tries it took
        del trace.program.messages[self._messages :]
        types = [(dtypes.i64, ()), (dtypes.bool, ()), *forms.carried_types(merge.forms)]
        block.arguments = [Value(dtype, shape, block) for dtype, shape in types]
        copies = merge.apply(base, block.arguments[2:], second_order).mutable_objects
        held = {id(copy): forms.parts_of(copy) for copy in copies}
        return _Try(block, Side(self.state, self.state.save(), block, held), copies)

    def _finish(self, begun: _Try) -> None:
        for flag in self.loop.flags:
            self.state[flag] = False
        with builder.current().inside(begun.block):
            begun.again = self.loop.iterate(Tile(begun.block.arguments[0]))
        begun.end = Side(self.state, self.state.save(), begun.block)

    def _merge(self, start: Side, end: Side, carried: Collection[Holder]) -> Merge:
        merge = Merge(start, end, self._began)
        for name, first in start.snapshot.variables.items():
            is_assigned = first is not end.snapshot[name]
            if first is Missing.UNBOUND and is_assigned and name == RESULT:
                start.snapshot.variables[name] = Missing.IGNORED
            elif first is Missing.UNBOUND and is_assigned:
                if name not in builder.current().unbound:
                    merge.give_up(name, "is first assigned inside a run-time loop")
                merge.forms[name] = Kept(first)
                continue
            try:
                merge.forms[name] = merge.join(name, carry_all=True)
            except Mismatch as mismatch:
                merge.give_up(name, f"is {mismatch} before and after an iteration of a run-time loop")
        merge.add_holders(carried, self._abandoned)
        return merge


def _refusal(holder: Holder) -> CompileError:
    if holder.is_iterator:
        return CompileError(
            f"`{holder.name}` is a Python iterator, which would not advance as this loop runs: use fly.static_range"
        )
    return CompileError(
        f"`{holder.name}` is a {type(holder.owner).__name__}, which would not change as this loop runs: keep such "
        "state in numbers or tiles, or use fly.static_range"
    )


def _has_settled(merge: Merge, last: _Try, start: Snapshot, end: Snapshot) -> bool:
    """Whether an iteration has left all that is not carried as it found it."""
    merged = {(id(place[0].owner), place[1]) for place in merge.forms if isinstance(place, tuple)}
    copies = set(map(id, last.copies))
    pairs = []
    for holder, before in start.contents.items():
        after = end.contents[holder]
        if id(holder.owner) in copies or before.is_same(after):
            continue
        if isinstance(holder, Opaque) or before.keys != after.keys:
            return False
        items = zip(before.keys, before.values, after.values)
        pairs += [(a, b) for key, a, b in items if (id(holder.owner), key) not in merged]
    for name, form in merge.forms.items():
        if isinstance(name, str) and isinstance(form, Kept) and not isinstance(form.value, Missing):
            pairs.append((start[name], end[name]))
    return all(_are_alike(a, b) for a, b in pairs)


def _tally_counts(host: Host, start: Snapshot, end: Snapshot) -> None:
    """A count that the loop itself has added to a dict would never settle."""
    for holder in (each for each in host.initial if not isinstance(each, Opaque)):
        before = start.contents[holder].as_dict()
        after = end.contents[holder]
        for index, key in enumerate(after.keys):
            if Tally.stands_for(before.get(key), after.values[index]):
                after.values[index] = Tally()


def _are_alike(a: Any, b: Any, depth: int = 0) -> bool:
    """Tiles of different iterations are alike, since the next cannot read either."""
    if isinstance(a, Tile) and isinstance(b, Tile):
        return a is b or not any(tile._value.block in builder.current().blocks for tile in (a, b))
    if same_value(a, b):
        return True
    if type(a) is not type(b) or depth > _MAX_LIKENESS_DEPTH or not forms.has_parts(a):
        return False
    left = forms.parts_of(a)
    right = forms.parts_of(b)
    return list(left) == list(right) and all(_are_alike(left[key], right[key], depth + 1) for key in left)


def _final_values(loop: ops.Loop) -> list[Value]:
    """The loop's results, except that what it never changes is still the value from before."""
    return [each.initial if each.passed is each.argument else each.result for each in loop.carried]
