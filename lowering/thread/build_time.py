"""Estimates how long a kernel takes to build, as it is lowered, and warns before the slow part of a long build.

LLVM and the assemblers take a time that follows a kernel's *size*, which is its operations weighed by their cost; the
square of that size; and the size times the number of values that are live, which they must find registers for. The
figures were fitted to about 200 large kernels, and are right to within a factor of two or three.
`benchmarks/compile_time.py` shows how they hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from flydsl.errors import Location
from flydsl.ir import Program, ops
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import SlowBuild

_PATIENCE_SECONDS = 10
_SECONDS_TO_PLAN = 2e-4  # an op of the tile IR
_SECONDS_FOR_A_PAIR = 6e-5  # of pipelined loops
_SECONDS_TO_EMIT = 3e-5  # a unit of size
_MOST_REGISTERS = 256  # that a thread can compute in, on any target

_SIZES = {
    "fly.atomic": 38,
    "scf.while": 60,
    **dict.fromkeys(("arith.divf", "arith.divui", "arith.remui", "llvm.intr.sqrt"), 12),
    **dict.fromkeys(("gpu.barrier", "fly.wait_for_producer", "fly.check_overflow"), 0),  # nearly all are erased
}
_SIZES_IN_64_BITS = {"arith.muli": 14, "arith.divui": 150}
_MASKED_ACCESS = 16
_PRIMITIVE = 2.3


class _Register(Protocol):
    type: str
    constant: int | None
    last_seen: float  # the kernel's size at its definition or latest use


def _is_wide(operand: _Register) -> bool:
    """Whether it takes 64 bits, signed."""
    return operand.type == "i64" and (operand.constant is None or 1 << 32 <= operand.constant < (1 << 64) - (1 << 32))


def _size(name: str, operands: Sequence[_Register]) -> float:
    if name in ("fly.load", "fly.store") and operands[2].constant is None:
        return _MASKED_ACCESS
    if name in _SIZES_IN_64_BITS and _is_wide(operands[1]):
        return _SIZES_IN_64_BITS[name]
    return _SIZES.get(name, 1 if name.startswith(("arith.", "llvm.", "scf.")) else _PRIMITIVE)


class BuildTime:
    def __init__(self, program: Program, target: Target) -> None:
        self.size = 0.0
        self.slow: SlowBuild | None = None
        self._kernel = program.name
        self._target = target
        self._lowering_seconds = 0.0
        self._lifetimes = 0.0  # the size between each value's definition and its last use, summed
        self._sizes_by_line: defaultdict[Location, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        rates = self._target.build_rates
        by_size = rates.linear * self.size + rates.quadratic * self.size**2
        return self._lowering_seconds + by_size + rates.live * self._lifetimes

    def add_planning(self, program: Program) -> None:
        """Counts one run of the planning passes."""
        count = len(list(program.body.walk()))
        pipelined = [loop for loop in program.body.find(ops.Loop) if loop.stages > 1]
        self._lowering_seconds += _SECONDS_TO_PLAN * count + _SECONDS_FOR_A_PAIR * len(pipelined) ** 2
        if pipelined and self._is_newly_slow():
            cause = f"it has {count:,} operations on tiles, and {len(pipelined):,} pipelined loops"
            self._warn(pipelined[-1].location, f"{cause}. Unroll less, or ask for fewer stages")

    def add(self, name: str, operands: Sequence[_Register], source: Location) -> None:
        """Counts an operation of the thread's program."""
        for operand in operands:
            if operand.constant is None:
                self._lifetimes += self.size - operand.last_seen
                operand.last_seen = self.size
        size = _size(name, operands)
        self.size += size
        self._sizes_by_line[source] += size
        self._lowering_seconds += _SECONDS_TO_EMIT * size
        if self._is_newly_slow():
            self._warn(max(self._sizes_by_line, key=self._sizes_by_line.__getitem__), self._cause())

    def _is_newly_slow(self) -> bool:
        return self.slow is None and self.seconds > _PATIENCE_SECONDS

    def _cause(self) -> str:
        cause = f"each thread has over {self.size:,.0f} instructions or their like, and most of all from this line"
        live = self._lifetimes / max(self.size, 1)
        if live > _MOST_REGISTERS:
            return f"{cause}. It holds about {live:,.0f} values at once: use more threads or smaller tiles"
        return f"{cause}. Use a run-time `range` loop in place of an unrolled one, more threads or smaller tiles"

    def _warn(self, source: Location, cause: str) -> None:
        opening = f"compiling {self._kernel} for {self._target.name} may take more than {_PATIENCE_SECONDS} seconds"
        self.slow = SlowBuild(source.file, source.line, f"{opening}: {cause}")
        self.slow.warn()
