"""Traces an author's function of single elements, such as the `combine` of a scan."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flydsl.builtins.arithmetic import maximum, minimum
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import as_tile
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Block, Op, Value, builder, ops
from flydsl.ir.function import Function
from flydsl.tile import Tile


class Closure(NamedTuple):
    function: Function
    captured: list[Value]


def trace_function(
    function: Callable[..., Any], what: str, arguments: Sequence[DType], results: Sequence[DType] | None = None
) -> Closure:
    """Calls it once, on scalars. Its results may have any types, unless those are given."""
    if function is min or function is max:  # as a kernel's own calls of these are rewritten
        function = minimum if function is min else maximum
    _check_takes(function, what, len(arguments))
    trace = builder.current()
    with trace.inside(Block()) as traced:
        traced.arguments = [Value(dtype, (), traced) for dtype in arguments]
        returned = function(*map(Tile, traced.arguments))
        traced.yields = [tile._value for tile in _results(returned, what, results)]
        trace.check_visible(traced.yields)
    return _Closer(what).close(traced)


def _check_takes(function: Any, what: str, count: int) -> None:
    if not callable(function):
        raise CompileError(f"{what} must be a function, not {function!r}")
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise CompileError(f"{what} is called with {count} elements as its arguments: {error}") from None
    except ValueError:  # one of Python's own, which may have no signature
        return


def _results(returned: Any, what: str, dtypes: Sequence[DType] | None) -> list[Tile]:
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if returned is None or not values:
        raise CompileError(f"{what} returns nothing")
    if dtypes is None:
        return [as_tile(value) for value in values]
    if len(values) != len(dtypes):
        raise CompileError(f"{what} must return one value for each tile, which is {len(dtypes)}, not {len(values)}")
    return [convert_losslessly(value, dtype, f"the result of {what}") for value, dtype in zip(values, dtypes)]


class _Closer:
    """Copies a traced block without its branches, and with an argument for each scalar from outside."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._body = Block()
        self._copies: dict[Value, Value] = {}
        self._captured: list[Value] = []

    def close(self, traced: Block) -> Closure:
        for argument in traced.arguments:
            self._add_argument(argument)
        self._copy(traced)
        self._body.yields = [self._inner(value) for value in traced.yields]
        return Closure(Function(self._body), self._captured)

    def _add_argument(self, value: Value) -> None:
        self._copies[value] = Value(value.dtype, (), self._body)
        self._body.arguments.append(self._copies[value])

    def _inner(self, value: Value) -> Value:
        if value.shape:
            raise CompileError(
                f"{self._what} works on single elements, and cannot use a tile of shape {value.shape}: "
                "pass that in with the other tiles"
            )
        if value not in self._copies:
            self._add_argument(value)
            self._captured.append(value)
        return self._copies[value]

    def _copy(self, block: Block) -> None:
        for op in block.ops:
            try:
                self._copy_op(op)
            except CompileError as error:
                error.location = error.location or op.location
                raise

    def _copy_op(self, op: Op) -> None:
        match op:
            case ops.Constant() | ops.ReadParameter() | ops.BlockId() | ops.NumBlocks():
                outer = builder.current().blocks[-1]
                op.result.block = outer
                outer.ops.append(op)
            case ops.If():
                self._select(op)
            case ops.Elementwise() if not isinstance(op, ops.Broadcast):
                self._body.ops.append(op.clone(self._body, self._with(op.operands)))
            case ops.Assume():
                pass
            case _:
                raise CompileError(
                    f"{self._what} may only do arithmetic on single elements, and branch: "
                    "it cannot access memory, loop at run time, print, or make a tile"
                )

    def _with(self, operands: Sequence[Value]) -> dict[Value, Value]:
        for value in operands:
            self._inner(value)
        return self._copies

    def _select(self, branch: ops.If) -> None:
        """Each element goes its own way. No op can trap, so both arms run."""
        self._copy(branch.then)
        self._copy(branch.otherwise)
        for result, *choices in zip(branch.results, branch.then.yields, branch.otherwise.yields):
            select = ops.Select(*map(self._inner, (branch.condition, *choices)))
            self._copies[result] = self._body.add(select, branch.location)
