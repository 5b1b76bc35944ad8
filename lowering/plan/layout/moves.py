"""How a tile's elements get to other places: by renaming registers, else by shuffles, else through shared memory.

Which of the three will do is decided by working out, for every thread and register, who holds the element it wants.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis import banks
from flydsl.lowering.analysis.coordinates import first_threads, numeric_coordinates, row_major, source_coordinates
from flydsl.lowering.target import Target

_FEW_SELECTS = 8


class Held(NamedTuple):
    """A tile in registers."""

    shape: Shape
    layout: Layout


class WithinWave(NamedTuple):
    choices: tuple[tuple[int, ...], ...]  # for each register of the result, those that some thread takes it from
    shuffles: bool  # some come from other lanes


class ThroughShared(NamedTuple):
    dtype: DType
    strides: tuple[int, ...]
    size: int  # in elements

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bits // 8

    def offset(self, position: Sequence[Any]) -> Any:
        return sum(coordinate * stride for coordinate, stride in zip(position, self.strides))


@dataclass(frozen=True, eq=False)
class Request:
    dtype: DType
    source: Held
    result: Held
    rearrangement: ops.Rearrangement | None = None  # if the elements also change their coordinates
    is_replicated: bool = True  # or else only the source's first replica holds its values

    def source_coordinates(self, coordinates: Sequence[Any]) -> Sequence[Any]:
        op = self.rearrangement
        return source_coordinates(op, op.x, coordinates) if op else coordinates


@dataclass(frozen=True, eq=False)
class Move:
    request: Request
    route: WithinWave | ThroughShared

    @property
    def costs_nothing(self) -> bool:
        return isinstance(self.route, WithinWave) and not self.route.shuffles

    def __str__(self) -> str:
        request = self.request
        verb = "rearranges" if request.rearrangement else "converts"
        tile = f"{request.dtype}{list(request.source.shape)}"
        change = f"{verb} {tile} from '{request.source.layout}' to '{request.result.layout}'"
        if isinstance(self.route, ThroughShared):
            return f"{change} through shared memory"
        return f"{change} by shuffles" if self.route.shuffles else change


def plan_move(request: Request, threads: int, target: Target) -> Move:
    return Move(request, _within_wave(request, threads, target.wave) or _through_shared(request, target))


def _within_wave(request: Request, threads: int, wave: int) -> WithinWave | None:
    source, result = request.source, request.result
    thread = first_threads(threads, len(result.shape))
    positions = numeric_coordinates(result.layout, thread)
    wanted = request.source_coordinates(positions)
    matters = np.ones((threads, *result.layout.registers), bool)  # not in the overhang
    for position, size in zip([*positions, *wanted], [*result.shape, *source.shape]):
        matters &= (position >= 0) & (position < size)
    holder, registers = source.layout.locate(wanted)
    own = source.layout.first_replica(thread) if request.is_replicated else thread
    if np.any((holder // wave != own // wave) & matters):
        return None
    numbers = np.broadcast_to(row_major(registers, source.layout.registers), matters.shape)
    choices = tuple(_distinct(numbers.reshape(threads, -1), matters.reshape(threads, -1)))
    if sum(map(len, choices)) > max(_FEW_SELECTS, 2 * len(choices)):
        return None
    return WithinWave(choices, shuffles=bool(np.any((holder != own) & matters)))


def _distinct(numbers: Any, matters: Any) -> Iterator[tuple[int, ...]]:
    """The numbers that matter in each column. Most columns have just one."""
    lowest = np.where(matters, numbers, np.iinfo(np.int32).max).min(0).tolist()
    highest = np.where(matters, numbers, -1).max(0).tolist()
    for column, (low, high) in enumerate(zip(lowest, highest)):
        yield (low,) if low == high else tuple(np.unique(numbers[matters[:, column], column]).tolist())


def _through_shared(request: Request, target: Target) -> ThroughShared:
    wave = target.wave
    source, result = request.source, request.result
    dtype = dtypes.u8 if request.dtype.bits < 8 else request.dtype  # threads cannot share a byte
    written = numeric_coordinates(source.layout, first_threads(wave, len(source.shape)))
    read = request.source_coordinates(numeric_coordinates(result.layout, first_threads(wave, len(result.shape))))

    def cost(route: ThroughShared) -> float:
        writing = banks.writing(route.offset(written), dtype.bits, target)
        return writing.total + banks.reading(route.offset(read), dtype.bits, target).total

    return min(_routes(source.shape, dtype), key=cost)


def _routes(shape: Shape, dtype: DType) -> Iterator[ThroughShared]:
    """One for each choice of the contiguous axis, and of padding after it."""
    if math.prod(shape) == 1:
        yield ThroughShared(dtype, (0,) * len(shape), 1)
    for inner in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        for padding in (0, 128 // dtype.bits, max(32 // dtype.bits, 1)):
            if 4 * padding > shape[inner]:
                continue
            strides = [1] * len(shape)
            size = shape[inner] + padding
            for axis in reversed(range(len(shape))):
                if axis != inner:
                    strides[axis] = size
                    size *= shape[axis]
            yield ThroughShared(dtype, tuple(strides), size)
