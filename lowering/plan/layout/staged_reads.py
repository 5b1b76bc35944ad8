"""Follows rematerialised values back to the staged tiles that they read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flydsl.ir import Op, Value
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.plan.accesses import spread
from flydsl.lowering.rewrite.ring_ops import ReadStaged

Coordinates = Sequence[Any]  # for each axis, an integer or an array


class StagedReads:
    def __init__(self, rematerialised: frozenset[Value]) -> None:
        self._rematerialised = rematerialised
        self._reads: dict[Value, frozenset[ReadStaged]] = {}

    def reads_of(self, value: Value) -> frozenset[ReadStaged]:
        if value.op is None or value not in self._rematerialised:
            return frozenset()
        if isinstance(value.op, ReadStaged):
            return frozenset({value.op})
        if value not in self._reads:
            self._reads[value] = frozenset().union(*map(self.reads_of, value.op.operands))
        return self._reads[value]

    def tiles_of(self, value: Value) -> frozenset[StagedTile]:
        return frozenset(read.tile for read in self.reads_of(value))

    def follow(self, value: Value, where: Coordinates, seen: set[Value]) -> Iterator[tuple[StagedTile, Coordinates]]:
        """Each tile that the value's elements at some coordinates come from, and where in it."""
        op = value.op
        if op is None or value in seen or not self.tiles_of(value):
            return
        seen.add(value)
        if isinstance(op, ReadStaged):
            yield op.tile, where
        for operand in op.operands:
            yield from self.follow(operand, source_coordinates(op, operand, where), seen)

    def layout_for(self, op: Op, inputs: Sequence[Value], shape: Shape, threads: int) -> Layout:
        """One in which an op's threads read the largest of its staged tiles up to 16 bytes at a time."""
        offsets = [self._bit_offsets(op, inputs, shape, axis) for axis in range(len(shape))]
        runs = [_run(along) for along in offsets]
        while max(runs) > 1 and math.prod(runs) * threads > math.prod(shape):  # to keep every thread busy
            runs[runs.index(max(runs))] //= 2
        return spread(shape, threads, tuple(runs), lambda axis, position: offsets[axis][position] or math.inf)

    def _bit_offsets(self, op: Op, inputs: Sequence[Value], shape: Shape, axis: int) -> list[int]:
        """How far in that tile each position along one of the op's axes is from the first."""
        line = [np.arange(size) if other == axis else 0 for other, size in enumerate(shape)]
        reads = (read for value in inputs for read in self.follow(value, source_coordinates(op, value, line), set()))
        tile, where = max(reads, key=lambda read: read[0].bytes)
        offsets = np.broadcast_to(tile.as_in_memory().unswizzled(where), shape[axis])
        return [int(abs(offset - offsets[0])) * tile.dtype.bits for offset in offsets]


def _run(bit_offsets: Sequence[int]) -> int:
    run = 1
    while len(bit_offsets) % (2 * run) == 0 and max(bit_offsets[: 2 * run]) < VECTOR_BITS:
        run *= 2
    return run
