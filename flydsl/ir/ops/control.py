"""Run-time control flow. Conditions are scalars, so all the threads of a block go the same way."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from flydsl import dtypes
from flydsl.ir.graph import Block, Op, Type, Value, require
from flydsl.ir.ops.sources import Constant

ENDLESS = 1 << 48  # trips of a `while` loop: more than any machine will run
_FLAG = Type(dtypes.bool)
_COUNT = Type(dtypes.i64)


def _types(values: list[Value]) -> list[Type]:
    return [value.type for value in values]


class If(Op):
    """Its results are what the arm that runs yields."""

    condition: Value
    then: Block
    otherwise: Block

    def result_types(self) -> list[Type]:
        require(self.condition.type == _FLAG, "the condition is a scalar bool")
        require(_types(self.then.yields) == _types(self.otherwise.yields), "both arms yield the same types")
        return _types(self.then.yields)


class Carried(NamedTuple):
    """One value that goes round a loop, by its four names."""

    initial: Value
    argument: Value  # as an iteration finds it
    passed: Value  # as an iteration leaves it
    result: Value


class Loop(Op):
    """The body's arguments are the iteration's number and the carried values, and it yields those for the next.

    The first carried value is a flag. The loop runs for as long as that is true and the iteration is below `trips`.
    """

    trips: Value
    initial: list[Value]
    body: Block
    stages: int  # these two are what the author gave `fly.range`
    ahead: int

    @property
    def iteration(self) -> Value:
        return self.body.arguments[0]

    @property
    def is_endless(self) -> bool:
        """Whether only its flag can end it."""
        return isinstance(self.trips.op, Constant) and self.trips.op.value == ENDLESS

    @property
    def carried(self) -> list[Carried]:
        return list(map(Carried, self.initial, self.body.arguments[1:], self.body.yields, self.results))

    def carry(self, initial: Value, argument: Value, passed: Value) -> Value:
        """Adds a carried value, and returns its result."""
        self.initial.append(initial)
        self.body.arguments.append(argument)
        self.body.yields.append(passed)
        self.results.append(Value(initial.dtype, initial.shape, self.results[0].block, self))
        return self.results[-1]

    def result_types(self) -> list[Type]:
        types = _types(self.initial)
        require(self.trips.type == _COUNT, "the trips are a scalar i64")
        require(types[:1] == [_FLAG], "the first carried value is a scalar bool")
        require(_types(self.body.arguments) == [_COUNT, *types], "the body takes the iteration and what is carried")
        require(_types(self.body.yields) == types, "the body yields what is carried")
        return types


class Assume(Op):
    """A condition that holds for the rest of the block, on which bounds checks may rely."""

    has_effects: ClassVar[bool] = True

    condition: Value

    def result_types(self) -> list[Type]:
        require(self.condition.type == _FLAG, "the condition is a scalar bool")
        return []


class ReleaseDependents(Op):
    """See `fly.release_dependents`."""

    has_effects: ClassVar[bool] = True

    publish: bool
    before_wait: bool
