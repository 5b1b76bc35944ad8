"""What a `for` statement loops over. `flydsl.tracing.control` traces the loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from flydsl import dtypes
from flydsl.builtins.operands import natural_dtype, static_integer
from flydsl.errors import CompileError
from flydsl.tile import Tile
from flydsl.tracing import builder

_MAX_STAGES = 16


def static_range(*bounds: int) -> Iterable[int]:
    """Like `range`, but the loop is unrolled and its variable is a Python integer."""
    numbers = range(*(static_integer(bound, "each bound of fly.static_range") for bound in bounds))
    if numbers[builder.MAX_OPS :]:
        raise CompileError(f"{numbers} unrolls to more than {builder.MAX_OPS:,} steps: use a run-time `range` loop")
    return numbers


@dataclass
class Range:
    start: Any
    stop: Any
    step: Any = 1
    stages: int = 1
    ahead: int = 1

    def __iter__(self) -> NoReturn:
        raise CompileError("fly.range can only be what a `for` statement in a kernel or a @fly.func loops over")


def plain_range(*bounds: Any) -> Range:
    """What Python's own `range` becomes in a `for` statement."""
    if not 1 <= len(bounds) <= 3:
        raise CompileError(f"range takes 1 to 3 arguments, not {len(bounds)}")
    for bound in bounds:
        if not natural_dtype(bound).is_integer or (isinstance(bound, Tile) and bound.shape):
            raise CompileError(f"the bounds of range must be integer scalars, not {bound!r}")
    wide: list[Any] = [bound.to(dtypes.i64) if isinstance(bound, Tile) else int(bound) for bound in bounds]
    if len(wide) == 3 and not isinstance(wide[2], Tile) and wide[2] == 0:
        raise CompileError("the step of range must not be zero")
    return Range(0, *wide) if len(wide) == 1 else Range(*wide)


def staged_range(*bounds: Any, stages: int = 1, ahead: int = _MAX_STAGES) -> Any:
    """Like `range`, with the loop's tile loads fetched into `stages` slots of shared memory before they are needed.

    They run as many iterations ahead as the slots allow, or `ahead` at most.
    """
    if (ahead := static_integer(ahead, "ahead")) < 1:
        raise CompileError(f"ahead must be at least 1, not {ahead}")
    if not 1 <= (stages := static_integer(stages, "stages")) <= _MAX_STAGES:
        raise CompileError(f"stages must be from 1 to {_MAX_STAGES}, not {stages}")
    return dataclasses.replace(plain_range(*bounds), stages=stages, ahead=ahead)


staged_range.__name__ = staged_range.__qualname__ = "range"
