"""The trace in progress, to which builtins append ops."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from flydsl.errors import CompileError
from flydsl.frames import caller_location
from flydsl.ir.graph import Block, Op, Value
from flydsl.ir.program import Program

MAX_OPS = 20_000
MAX_TILE_ELEMENTS = 1 << 20
MAX_NESTING = 48

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


class Builder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks = [program.body]
        self.op_count = 0
        # Why a name has no value here, although the author assigned it.
        self.unbound: dict[str, str] = {}
        self.numbers: set[Value] = set()  # the carried scalars that are Python's numbers on some path
        self.log: Any = None  # the tensor that takes the kernel's messages
        self.shared_tiles = 0
        self.warned: dict[Any, Any] = {}  # for `warnings`, which then shows each just once
        self.failure: Exception | None = None  # which ends the trace, even if one of the author's helpers catches it

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        if len(self.blocks) > MAX_NESTING:
            raise CompileError(f"run-time control flow is nested more than {MAX_NESTING} deep")
        self.blocks.append(block)
        try:
            yield block
        except Exception as error:  # a handler further out would run on every path, and not just on this one
            self.fail(error)
        finally:
            self.blocks.pop()

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error

    def spend(self) -> None:
        """Counts a step of tracing, so that a loop that never ends at compile time is an error."""
        self.op_count += 1
        if self.op_count > MAX_OPS:
            raise CompileError(f"the kernel unrolls to more than {MAX_OPS:,} steps: use a run-time `range` loop")

    def check_visible(self, values: Sequence[Value]) -> None:
        if any(value.block not in self.blocks for value in values):
            raise CompileError(
                "this value was made inside a run-time `if` or loop (or another kernel) and cannot be used here: "
                "pass it out through a local variable"
            )

    def append(self, op: Op) -> list[Value]:
        """Returns its results."""
        self.spend()
        self.check_visible(op.operands)
        block = self.blocks[-1]
        op.place(block, caller_location() or self.program.location)
        for value in op.results:
            if math.prod(value.shape) > MAX_TILE_ELEMENTS:
                raise CompileError(f"a tile of shape {value.shape} is over the limit of {MAX_TILE_ELEMENTS:,} elements")
        block.ops.append(op)
        return op.results


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Builder:
    builder = _current.get()
    if builder is None:
        raise CompileError("this can only be used inside a @fly.kernel function", caller_location())
    return builder


def warn(message: str) -> None:
    """At the author's line."""
    where = caller_location() or current().program.location
    warnings.warn_explicit(message, RuntimeWarning, where.file, where.line, registry=current().warned)
