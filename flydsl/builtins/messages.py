"""`fly.print` and assertions, written in the language itself, and so the same on every target.

A kernel that has any gets one more argument, the *log*: a tensor of i64, which the launch reads afterwards. Its first
element counts what is in use, and its second is one more than the number of an assertion that failed, which holds even
when the log is full. Each record is its message's number, the block's three ids, and the elements of its tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flydsl import dtypes, frames
from flydsl.builtins.grid import block_id
from flydsl.builtins.memory import atomic_add, atomic_max, store
from flydsl.builtins.shapes import positions_along
from flydsl.errors import CompileError
from flydsl.ir import Message, builder
from flydsl.tile import Tile

__all__ = ["print", "static_assert"]

LOG = "_fly_log"
USED, FAILED, FIRST_RECORD = range(3)
HEADING = 4


class NeedsLog(BaseException):
    """Ends a trace that was begun without a log. It must pass through whatever the author's helpers catch."""


def print(*values: Any) -> None:
    """Prints values as the kernel runs, once for each block. Tiles are shown as NumPy shows arrays."""
    record(values, is_failure=False)


def static_assert(condition: Any, message: str = "") -> None:
    """Refuses to compile the kernel unless a condition that is known at compile time holds."""
    if isinstance(condition, Tile):
        raise CompileError("this condition is known only at run time: check it with `assert`, or use a fly.Constexpr")
    if not condition:
        raise CompileError(f"a static assertion failed{f': {message}' if message else ''}")


def record(values: Sequence[Any], is_failure: bool) -> None:
    trace = builder.current()
    if trace.log is None:
        raise NeedsLog
    parts = [value if isinstance(value, Tile) else _text(value) for value in values]
    tiles = [part for part in parts if isinstance(part, Tile)]
    messages = trace.program.messages
    spelled = tuple((part.dtype.name, part.shape) if isinstance(part, Tile) else part for part in parts)
    messages.append(Message(frames.caller_location() or trace.program.location, spelled, is_failure))
    if is_failure:
        atomic_max(trace.log, FAILED, len(messages))
    start = FIRST_RECORD + atomic_add(trace.log, USED, HEADING + sum(math.prod(tile.shape) for tile in tiles))
    fields: list[Tile | int] = [len(messages) - 1, *map(block_id, range(3)), *map(_bits, tiles)]
    for value in fields:
        shape = getattr(value, "shape", ())
        offsets = sum(positions_along(shape, axis) * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        store(trace.log, start + offsets, value)
        start += math.prod(shape)


def _text(value: Any) -> str:
    if "Tile(" in (text := str(value)):
        raise CompileError("a run-time value has no text yet: pass it as an argument of its own, as in ('x is', x)")
    return text


def _bits(tile: Tile) -> Tile:
    if tile.dtype is dtypes.f64:
        return tile.view(dtypes.i64)
    return (tile.to(dtypes.f32).view(dtypes.u32) if tile.dtype.is_float else tile).to(dtypes.i64)
