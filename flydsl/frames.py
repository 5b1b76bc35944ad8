"""Tells the author's code from the compiler's, and finds the place in it that is being traced."""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType

from flydsl.errors import Location

PACKAGE = __name__.partition(".")[0]  # "flydsl", or "flydsl_tiles" where it is installed beside aiter


@functools.cache
def is_compiler_module(name: str) -> bool:
    """The shipped operators count as an author's code."""
    return name.partition(".")[0] == PACKAGE and not name.startswith(f"{PACKAGE}.kernels")


def is_authors(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return not is_compiler_module(name) and name != "contextlib"


def is_outermost(frame: FrameType) -> bool:
    """Whether it is the tracer's own, which calls the kernel."""
    return frame.f_globals.get("__name__") == f"{PACKAGE}.tracing.trace"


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
