"""The trace in progress, to which builtins append ops."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NoReturn

from flydsl.dtypes import DType
from flydsl.errors import CompileError, Location
from flydsl.ir import Block, Op, Program, Value
from flydsl.layouts import Shape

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

    def append(self, name: str, operands: Sequence[Value], types: Sequence[tuple[DType, Shape]], **attrs: Any) -> Op:
        self.spend()
        self.check_visible(operands)
        for _, shape in types:
            if math.prod(shape) > MAX_TILE_ELEMENTS:
                raise CompileError(f"a tile of shape {shape} is over the limit of {MAX_TILE_ELEMENTS:,} elements")
        op = Op(name, list(operands), attrs, caller_location() or self.program.location)
        op.results = [Value(dtype, shape, self.blocks[-1], op) for dtype, shape in types]
        self.blocks[-1].ops.append(op)
        return op


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Builder:
    builder = _current.get()
    if builder is None:
        raise CompileError("this can only be used inside a @fly.kernel function", caller_location())
    return builder


@functools.cache
def is_compiler_module(name: str) -> bool:
    """The shipped operators count as an author's code."""
    return name.partition(".")[0] == "flydsl" and not name.startswith("flydsl.kernels")


def is_authors(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return not is_compiler_module(name) and name != "contextlib"


def is_outermost(frame: FrameType) -> bool:
    """Whether it is the tracer's own, which calls the kernel."""
    return frame.f_globals.get("__name__") == "flydsl.tracing.trace"


@functools.lru_cache(maxsize=1024)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def location_in(code: CodeType, instruction: int) -> Location:
    line, end_line, column, end_column = _positions(code)[max(instruction, 0) // 2]
    end = end_column if line == end_line else 0
    return Location(code.co_filename, line or code.co_firstlineno, column or 0, end or 0)


def caller_location() -> Location | None:
    """The expression that the author's innermost frame is evaluating; None before the kernel's body starts."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_outermost(frame):
        if is_authors(frame):
            return location_in(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return None


def warn(message: str) -> None:
    """At the author's line."""
    where = caller_location() or current().program.location
    warnings.warn_explicit(message, RuntimeWarning, where.file, where.line, registry=current().warned)
