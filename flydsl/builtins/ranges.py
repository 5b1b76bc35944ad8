"""What a `for` statement loops over. `flydsl.tracing.control` traces the loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from flydsl import dtypes
from flydsl.builtins.arithmetic import cdiv, maximum, minimum, where
from flydsl.builtins.operands import natural_dtype, static_integer
from flydsl.errors import CompileError
from flydsl.ir import builder
from flydsl.tile import Tile

_MAX_STAGES = 16
_HIGHEST = dtypes.i64.integer_range[1]
_SHORT_STEP = 1 << 12  # no machine takes enough of these to cover 2^63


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

    @property
    def counts_up(self) -> bool:
        return not isinstance(self.step, Tile) and self.step > 0

    def trips(self) -> Any:
        """How often it runs, or less than 1 for never. No bounds overflow, and where they cannot this costs nothing."""
        start = self.start
        stop = self.stop
        step = self.step
        if not any(isinstance(bound, Tile) for bound in (start, stop, step)):
            return min(max(cdiv(stop - start, step), 0), _HIGHEST)
        near = _lesser(stop, _lesser(start, 0) + _HIGHEST)
        near = _greater(near, _greater(start, 0) - _HIGHEST)
        trips = (near - start - 1) // step + 1 if self.counts_up else cdiv(near - start, step)
        if not isinstance(step, Tile) and abs(step) <= _SHORT_STEP:
            return trips
        # The bounds may be over 2^63 apart, and still only a few steps.
        whole_steps = stop // step - start // step + cdiv(stop % step - start % step, step)
        is_far = (near != stop) & (abs(step) > _SHORT_STEP)
        if isinstance(is_far, Tile):
            return where(is_far, whole_steps, trips)
        return whole_steps if is_far else trips

    def __iter__(self) -> NoReturn:
        raise CompileError("fly.range can only be what a `for` statement in a kernel or a @fly.func loops over")


def _clamped(bound: int) -> int:
    """No loop gets that far."""
    return max(min(int(bound), _HIGHEST), -_HIGHEST - 1)


def _lesser(a: Any, b: Any) -> Any:
    return minimum(a, b) if isinstance(a, Tile) or isinstance(b, Tile) else min(a, b)


def _greater(a: Any, b: Any) -> Any:
    return maximum(a, b) if isinstance(a, Tile) or isinstance(b, Tile) else max(a, b)


def plain_range(*bounds: Any) -> Range:
    """What Python's own `range` becomes in a `for` statement."""
    if not 1 <= len(bounds) <= 3:
        raise CompileError(f"range takes 1 to 3 arguments, not {len(bounds)}")
    for bound in bounds:
        if not natural_dtype(bound).is_integer or (isinstance(bound, Tile) and bound.shape):
            raise CompileError(f"the bounds of range must be integer scalars, not {bound!r}")
    wide: list[Any] = [bound.to(dtypes.i64) if isinstance(bound, Tile) else _clamped(bound) for bound in bounds]
    if len(wide) == 3 and not isinstance(wide[2], Tile) and wide[2] == 0:
        raise CompileError("the step of range must not be zero")
    return Range(0, *wide) if len(wide) == 1 else Range(*wide)


def staged_range(*bounds: Any, stages: int = 1, ahead: int = _MAX_STAGES) -> Any:
    """Like `range`, with the loop's tile loads fetched into `stages` buffers of shared memory before they are needed.

    They run as many iterations ahead as the stages allow, or `ahead` at most.
    """
    ahead = static_integer(ahead, "ahead")
    if ahead < 1:
        raise CompileError(f"ahead must be at least 1, not {ahead}")
    stages = static_integer(stages, "stages")
    if not 1 <= stages <= _MAX_STAGES:
        raise CompileError(f"stages must be from 1 to {_MAX_STAGES}, not {stages}")
    return dataclasses.replace(plain_range(*bounds), stages=stages, ahead=ahead)


staged_range.__name__ = staged_range.__qualname__ = "range"
