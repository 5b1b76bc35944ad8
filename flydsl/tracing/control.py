"""What rewritten control flow calls. Compile-time conditions run as Python; run-time ones become ops."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flydsl import dtypes
from flydsl.builtins import messages, reductions
from flydsl.builtins.arithmetic import cdiv, maximum, minimum
from flydsl.builtins.casts import convert
from flydsl.builtins.ranges import Range, plain_range
from flydsl.errors import CompileError
from flydsl.ir import Block, Op, Value
from flydsl.tile import Tile
from flydsl.tracing import builder, comparisons  # noqa: F401  (rewritten code finds it here)
from flydsl.tracing.variables import (
    FLAG,
    RESULT,
    RETURNED,
    Form,
    Kept,
    Mismatch,
    Missing,
    Snapshot,
    Variables,
    carried_types,
    flatten,
    rebuild,
)

Body = Callable[[], Any]

_ENDLESS = 1 << 48  # trips of a `while` loop: more than any machine will run


def _truth(value: Any) -> Tile | bool:
    if isinstance(value, Tile) and not value.shape:
        return value.to(dtypes.bool)
    return bool(value)


def asserted(condition: Any, message: Body) -> Any:
    """What Python's own `assert` is left to test. A run-time condition is tested by the kernel, for each element."""
    if not isinstance(condition, Tile):
        return condition

    def fail() -> None:
        said = message()
        messages.record(said if isinstance(said, tuple) else [said], is_failure=True)

    choose(reductions.all(condition), lambda: None, fail)
    return True


def negate(value: Any) -> Tile | bool:
    truth = _truth(value)
    return ~truth if isinstance(truth, Tile) else not truth


def both(left: Any, right: Body) -> Any:
    return choose(left, right, lambda: left)


def either(left: Any, right: Body) -> Any:
    return choose(left, lambda: left, right)


def chain(left: Any, compare: Callable[[Any, Any], Any], right: Body, *links: Any) -> Any:
    """`a < b < c`."""
    middle = right()
    holds = compare(left, middle)
    if not links:
        return holds
    if isinstance(holds, Tile):
        return holds & chain(middle, *links)
    return holds and chain(middle, *links)


def choose(condition: Any, then: Body, otherwise: Body) -> Any:
    truth = _truth(condition)
    if not isinstance(truth, Tile):
        return then() if truth else otherwise()
    return _trace_if(truth, Variables(then, otherwise), then, otherwise)


def unless(flags: Sequence[str], rest: Body) -> None:
    """Runs what follows a statement that may have left by `return`, `break` or `continue`."""
    _while_clear(flags, rest, rest)


def _clear(flags: Sequence[str], body: Callable[..., Any]) -> Tile | bool:
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    states = [cells[flag].cell_contents for flag in flags]
    if any(state is True for state in states):
        return False
    return negate(functools.reduce(operator.or_, [state for state in states if state is not False] or [False]))


def _while_clear(flags: Sequence[str], body: Callable[..., Any], run: Body) -> None:
    clear = _clear(flags, body)
    if not isinstance(clear, Tile):
        if clear:
            run()
        return
    variables = Variables(body)

    def then() -> None:
        for flag in flags:
            variables[flag] = False
        run()

    def otherwise() -> None:
        if len(flags) == 1:
            variables[flags[0]] = True

    _trace_if(clear, variables, then, otherwise, skipped=True)


def _trace_if(condition: Tile, variables: Variables, then: Body, otherwise: Body, skipped: bool = False) -> Any:
    """Traces both arms, and merges the variables and the arms' own results. `skipped`: the second arm has left."""
    trace, before = builder.current(), variables.save()
    blocks, ends = [Block(), Block()], []
    for block, arm in zip(blocks, (then, otherwise)):
        variables.restore(before.values)
        with trace.inside(block):
            result = arm()
        ends.append(Snapshot([*variables.save().values, result]))
    names = [*variables.names, None]
    set_flags = [{n for n, v in zip(names, end.values) if n and n.startswith(FLAG) and v is True} for end in ends]
    has_left = [bool(set_flags[0]), bool(set_flags[1]) or skipped]

    forms = []
    for index, name in enumerate(names):
        for end, left in zip(ends, has_left):
            if end.values[index] is Missing.UNBOUND and (left or name == RESULT):
                end.values[index] = Missing.IGNORED
        a, b = (end.values[index] for end in ends)
        try:
            forms.append(variables.join(a, ends[0], b, ends[1]))
        except Mismatch as mismatch:
            returned = [RETURNED in flags for flags in set_flags]
            if name not in (None, RESULT) and any(returned):
                ends[returned.index(True)].values[index] = Missing.IGNORED
                forms.append(variables.join(ends[0].values[index], ends[0], ends[1].values[index], ends[1]))
            elif a is Missing.UNBOUND or b is Missing.UNBOUND:
                forms.append(_give_up(name, "is assigned on only one side of a run-time branch"))
            else:
                forms.append(_give_up(name, f"is {mismatch} on the two sides of a run-time branch"))
    for block, end in zip(blocks, ends):
        with trace.inside(block):
            block.yields = _flatten_all(forms, end)
    op = trace.append("if", [condition._value], [kind for form in forms for kind in carried_types(form)])
    op.blocks = blocks
    *values, result = _rebuild_all(forms, op.results)
    variables.restore(values)
    return result


def _give_up(name: str | None, reason: str) -> Form:
    """A variable that cannot be merged is an error only if it is read."""
    if name in (None, RESULT):
        raise CompileError(f"{'the returned value' if name else 'a value'} {reason}: give it one type and shape")
    builder.current().unbound[str(name)] = reason
    return Kept(Missing.UNBOUND)


def _flatten_all(forms: Sequence[Form], snapshot: Snapshot) -> list[Value]:
    return [part for form, value in zip(forms, snapshot.values) for part in flatten(form, value, snapshot)]


def _rebuild_all(forms: Sequence[Form], values: Sequence[Value]) -> list[Any]:
    remaining = iter(values)
    return [rebuild(form, remaining) for form in forms]


def traceable(function: Any) -> Any:
    """Our version of Python's `range`, `min` or `max`."""
    if function is range:
        return plain_range
    if function not in (builtins.min, builtins.max):
        return function

    def extreme(*arguments: Any, **options: Any) -> Any:
        values = list(arguments[0]) if len(arguments) == 1 else arguments
        if options or not any(isinstance(value, Tile) for value in values):
            return function(values, **options)
        return functools.reduce(minimum if function is builtins.min else maximum, values)

    return extreme


def for_loop(items: Any, body: Callable[[Any], None], flags: Sequence[str]) -> None:
    if not isinstance(items, Range):
        for item in items:
            builder.current().spend()
            if _clear(flags, body) is False:
                break
            _while_clear(flags, body, functools.partial(body, item))
        return
    if flags and items.stages > 1:
        raise CompileError("a loop with stages has later iterations' loads under way, so it cannot `break` or `return`")
    start, stop, step = items.start, items.stop, items.step
    counts_up = not isinstance(step, Tile) and step > 0
    trips = (stop - start + (step - 1)) // step if counts_up else cdiv(stop - start, step)

    def iterate(iteration: Tile) -> Tile | bool:
        position = start + iteration * step
        if counts_up:
            builder.current().append("assume", [(position < stop)._value], [])
        body(position)
        return _clear(flags, body)

    _trace_loop(trips, True, Variables(body), flags, iterate, items.stages, items.ahead)


def while_loop(test: Body, body: Body, flags: Sequence[str]) -> None:
    def goes_on() -> Any:
        return both(_clear(flags, body), lambda: _truth(test()))

    def iterate(_: Tile) -> Any:
        body()
        return goes_on()

    while (go := goes_on()) is True:
        builder.current().spend()
        body()
    if go is not False:
        _trace_loop(_ENDLESS, go, Variables(body), flags, iterate)


def _trace_loop(
    trips: Any,
    go: Any,
    variables: Variables,
    flags: Sequence[str],
    iterate: Callable[[Tile], Any],
    stages: int = 1,
    ahead: int = 1,
) -> None:
    """Traces the body until the variables' forms stop changing: `total = 0` learns its type from the first try."""
    trace, before = builder.current(), variables.save()
    if iterators := [name for name in variables.cells if isinstance(variables[name], Iterator)]:
        raise CompileError(
            f"`{iterators[0]}` is a Python iterator, which would not advance as this loop runs: use fly.static_range"
        )
    forms = [variables.join(value, before, value, before, True) for value in before.values]
    for _ in range(16):
        block = Block()
        types = [(dtypes.i64, ()), (dtypes.bool, ()), *(kind for form in forms for kind in carried_types(form))]
        block.arguments = [Value(dtype, shape, block) for dtype, shape in types]
        variables.restore(_rebuild_all(forms, block.arguments[2:]))
        start = variables.save()
        for flag in flags:
            variables[flag] = False
        with trace.inside(block):
            again = iterate(Tile(block.arguments[0]))
            end = variables.save()
            widened = [_loop_form(variables, index, start, end) for index in range(len(forms))]
            if widened == forms:
                block.yields = [convert(again, dtypes.bool)._value, *_flatten_all(forms, end)]
                break
        forms = widened
    else:
        raise CompileError("the types of this loop's variables keep changing from one iteration to the next")
    operands = [convert(trips, dtypes.i64)._value, convert(go, dtypes.bool)._value, *_flatten_all(forms, before)]
    op = trace.append("loop", operands, types[1:], stages=stages, ahead=ahead)
    op.blocks = [block]
    variables.restore(_rebuild_all(forms, _final_values(op)[1:]))


def _loop_form(variables: Variables, index: int, start: Snapshot, end: Snapshot) -> Form:
    name, first, last = variables.names[index], start.values[index], end.values[index]
    if first is Missing.UNBOUND and name != RESULT:
        builder.current().unbound.setdefault(str(name), "is first assigned inside a run-time loop")
        return Kept(first)
    try:
        return variables.join(Missing.IGNORED if first is Missing.UNBOUND else first, start, last, end, True)
    except Mismatch as mismatch:
        return _give_up(name, f"is {mismatch} before and after an iteration of a run-time loop")


def _final_values(loop: Op) -> list[Value]:
    """The loop's results, except that what it never changes is still the value from before."""
    (body,) = loop.blocks
    return [
        initial if passed is argument else result
        for initial, argument, passed, result in zip(loop.operands[1:], body.arguments[1:], body.yields, loop.results)
    ]
