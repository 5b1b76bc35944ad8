"""What rewritten control flow calls. Compile-time conditions run as Python; run-time ones become ops."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flydsl import dtypes
from flydsl.builtins import messages, reductions
from flydsl.builtins.arithmetic import maximum, minimum, where
from flydsl.builtins.ranges import Range, plain_range
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.objects.anatomy import ABSENT
from flydsl.objects.holders import Holder, Opaque
from flydsl.tile import Tile
from flydsl.tracing import attempts, comparisons  # noqa: F401  (rewritten code finds it here)
from flydsl.tracing.branches import Body, trace_if
from flydsl.tracing.forms import is_carried_number
from flydsl.tracing.loops import Loop, trace_loop
from flydsl.tracing.merges import lose
from flydsl.tracing.state import State, variables_of

_UNDECIDED = -1


def _truth(value: Any) -> Tile | bool:
    if isinstance(value, Tile) and not value.shape:
        return value.to(dtypes.bool)
    return bool(value)


def _branch(condition: Any, then: Body, otherwise: Body, *bodies: Callable[..., Any]) -> Any:
    """`bodies` are the author's functions that the arms may call."""
    truth = _truth(condition)
    if not isinstance(truth, Tile):
        return then() if truth else otherwise()
    return trace_if(truth, State(attempts.current().host, *bodies), then, otherwise)


def begin_statement(line: int) -> None:
    attempts.current().aliases.begin_statement(line)


def choose(condition: Any, then: Body, otherwise: Body) -> Any:
    return _branch(condition, then, otherwise, then, otherwise)


def choose_among(tests: Sequence[Body], arms: Sequence[Body]) -> Any:
    """A long chain of `elif`s, whose last arm is its `else`. As nested branches, it would go too deep.

    The tests give the number of the arm, one after another, and a binary search then finds that arm.
    """
    possible: list[Body] = []
    chosen: Any = _UNDECIDED
    for test, arm in zip([*tests, lambda: True], arms):
        truths: list[Tile | bool] = []

        def decide(test: Body = test, truths: list[Tile | bool] = truths) -> Any:
            truths.append(truth := _truth(test()))
            if isinstance(truth, Tile):
                return where(truth, len(possible), _UNDECIDED)
            return len(possible) if truth else _UNDECIDED

        chosen = _branch(chosen < 0, decide, functools.partial(lambda earlier: earlier, chosen), test)
        if truths[0] is not False:
            possible.append(arm)
        if truths[0] is True:
            break

    def search(low: int, high: int) -> Any:
        if high - low == 1:
            return possible[low]()
        middle = (low + high) // 2
        halves = functools.partial(search, low, middle), functools.partial(search, middle, high)
        return _branch(chosen < middle, *halves, *possible[low:high])

    return search(0, len(possible))


def asserted(condition: Any, message: Body) -> Any:
    """What Python's own `assert` is left to test. A run-time condition is tested by the kernel, for each element."""
    if not isinstance(condition, Tile):
        return condition

    def fail() -> None:
        said = message()
        messages.record(said if isinstance(said, tuple) else [said], is_failure=True)

    _branch(reductions.all(condition), lambda: None, fail, message)
    return True


def negate(value: Any) -> Tile | bool:
    truth = _truth(value)
    return ~truth if isinstance(truth, Tile) else not truth


def invert(value: Any) -> Any:
    if is_carried_number(value) and value.dtype is dtypes.bool:
        builder.warn("~ of a bool is `not` at run time, where Python would give -1 or -2: write `not`")
    return ~value


def inquiring(function: Any) -> Any:
    """Python's `isinstance`, `type`, `str` or `repr`, with a warning where a carried number changes its answer."""
    if function not in (isinstance, type, str, repr):
        return function

    def inquire(*arguments: Any, **options: Any) -> Any:
        answer = function(*arguments, **options)
        if arguments and is_carried_number(subject := arguments[0]):
            number = True if subject.dtype is dtypes.bool else 0.0 if subject.dtype.is_float else 0
            if function(number, *arguments[1:], **options) != answer:
                builder.warn(
                    f"a run-time `if` or loop has made this number a tile, and that is what `{function.__name__}` "
                    "sees: ask before it, or start from a tile, such as fly.zeros(())"
                )
        return answer

    return inquire


def both(left: Any, right: Body) -> Any:
    return _branch(left, right, lambda: left, right)


def either(left: Any, right: Body) -> Any:
    return _branch(left, lambda: left, right, right)


def chain(has_calls: bool, left: Any, compare: Callable[[Any, Any], Any], right: Body, *links: Any) -> Any:
    """`a < b < c`. Without calls, evaluating `c` has no effects, and so needs no branch."""
    middle = right()
    holds = compare(left, middle)
    if not links:
        return holds
    rest = functools.partial(chain, has_calls, middle, *links)
    if isinstance(holds, Tile) and (holds.shape or not has_calls):
        return holds & rest()
    return _branch(holds, rest, lambda: holds, *links)


def unless(flags: Sequence[str], rest: Body) -> None:
    """Runs what follows a statement that may have left by `return`, `break` or `continue`."""
    _while_clear(flags, rest, rest)


def _flag_states(flags: Sequence[str], body: Callable[..., Any]) -> list[Any]:
    cells = variables_of(body)
    return [cells[flag].cell_contents for flag in flags]


def _clear(flags: Sequence[str], body: Callable[..., Any]) -> Tile | bool:
    states = _flag_states(flags, body)
    if any(state is True for state in states):
        return False
    return negate(functools.reduce(operator.or_, [state for state in states if state is not False] or [False]))


def _while_clear(flags: Sequence[str], body: Callable[..., Any], run: Body, item: Any = None) -> None:
    clear = _clear(flags, body)
    if not isinstance(clear, Tile):
        if clear:
            run()
        return
    state = State(attempts.current().host, body, roots=[(item, "an item of the loop")])

    def then() -> None:
        for flag in flags:
            state[flag] = False
        run()

    def otherwise() -> None:
        if len(flags) == 1:
            state[flags[0]] = True

    trace_if(clear, state, then, otherwise, skipped=True)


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


def for_loop(items: Any, heading: Body, body: Callable[[Any], None], flags: Sequence[str]) -> None:
    """`heading` is never called. Its closure has the variables that `items` came from."""
    if not isinstance(items, Range):
        _unroll(iter(items), heading, body, flags)
        return
    if flags and items.stages > 1:
        raise CompileError("a loop with stages has later iterations' loads under way, so it cannot `break` or `return`")

    def iterate(iteration: Tile) -> Tile | bool:
        position = items.start + iteration * items.step
        if items.counts_up:
            builder.current().append(ops.Assume((position < items.stop)._value))
        body(position)
        return _clear(flags, body)

    trace_loop(Loop(items.trips(), True, iterate, body, flags, stages=items.stages, ahead=items.ahead))


def _unroll(iterator: Iterator[Any], heading: Body, body: Callable[[Any], None], flags: Sequence[str]) -> None:
    attempt = attempts.current()
    attempt.iterators.append(iterator)
    advanced: dict[int, Holder] = {}  # by items that are taken although the loop may have been left
    try:
        while not any(state is True for state in _flag_states(flags, body)):
            may_have_left = any(isinstance(state, Tile) for state in _flag_states(flags, body))
            item = _take_anyway(iterator, heading, advanced) if may_have_left else next(iterator, ABSENT)
            if item is ABSENT:
                break
            builder.current().spend()
            _while_clear(flags, body, functools.partial(body, item), item)
    finally:
        attempt.iterators.pop()
    if advanced:
        lose(State(attempt.host, heading, body), advanced.values())


def _take_anyway(iterator: Iterator[Any], heading: Body, advanced: dict[int, Holder]) -> Any:
    """Python would not take it after a `break`, so taking it must do nothing but advance iterators."""
    state = State(attempts.current().host, heading, roots=[(iterator, "the iterator")])
    block = builder.current().blocks[-1]
    before = state.save()
    count = len(block.ops)
    item = next(iterator, ABSENT)
    changed = [holder for holder in state.holders if not holder.read().is_same(before.contents[holder])]
    advanced |= {id(holder.owner): holder for holder in changed if isinstance(holder, Opaque)}
    culprit = next((f"`{each.name}`" for each in changed if not isinstance(each, Opaque)), None)
    if culprit or any(op.has_effects for op in block.ops[count:]):
        raise CompileError(
            f"taking this loop's next item changes {culprit or 'memory'}, and a run-time `break` or `return` could "
            "not stop that: make the change in the loop's body"
        )
    return item


def while_loop(test: Body, body: Body, flags: Sequence[str]) -> None:
    def goes_on() -> Any:
        clear = _clear(flags, body)
        return _branch(clear, lambda: _truth(test()), lambda: clear, test)

    def iterate(_: Tile) -> Any:
        body()
        return goes_on()

    while (go := goes_on()) is True:
        builder.current().spend()
        body()
    if go is not False:
        trace_loop(Loop(ops.ENDLESS, go, iterate, body, flags, test))
