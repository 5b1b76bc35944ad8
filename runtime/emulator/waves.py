"""The parts of the vendors' models that do not depend on the vendor. Arrays here are [waves, lanes]."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.runtime.emulator.arithmetic import unpack_halves
from flydsl.runtime.emulator.program import Instruction, Lanes

LaneMap = Callable[[Any, Any], tuple[Any, Any]]  # from a lane and the number of its element to a row and a column


def ballot(op: Instruction, flags: Lanes) -> Lanes:
    kind = op.types[0]
    votes: Lanes = np.bitwise_or.reduce(flags.astype(kind) << np.arange(flags.shape[1], dtype=kind), 1, keepdims=True)
    return votes


def from_lanes(words: Lanes, sources: Any) -> Lanes:
    return np.take_along_axis(words, np.broadcast_to(sources, words.shape).astype(np.intp), 1)


@dataclass(frozen=True)
class MatrixModel:
    """D = A B + C for one wave. The operands are A's registers, then B's, then C's."""

    dtype: str
    wave: int
    m: int
    n: int
    k: int
    a: LaneMap
    b: LaneMap
    c: LaneMap

    @functools.cached_property
    def _places(self) -> list[Lanes]:
        """For each matrix, the flat position of every element of every lane."""
        places = []
        for lane_map, rows, columns in ((self.a, self.m, self.k), (self.b, self.k, self.n), (self.c, self.m, self.n)):
            element, lane = np.indices((rows * columns // self.wave, self.wave))
            row, column = lane_map(lane, element)
            places.append(row * columns + column)
        return places

    def __call__(self, op: Instruction, *registers: Lanes) -> list[Lanes]:
        a_places, b_places, c_places = self._places
        inputs, sums = registers[: -len(c_places)], registers[-len(c_places) :]
        values = inputs if self.dtype == "f32" else [x for word in inputs for x in unpack_halves(word, self.dtype)]
        a = _assemble(values[: len(a_places)], a_places).reshape(-1, self.m, self.k)
        b = _assemble(values[len(a_places) :], b_places).reshape(-1, self.k, self.n)
        product = (a @ b).reshape(len(a), -1)
        return [(product[:, places] + start).astype(np.float32) for places, start in zip(c_places, sums)]


def _assemble(elements: Sequence[Lanes], places: Lanes) -> Lanes:
    return np.take(np.concatenate(elements, 1), np.argsort(places, None), 1).astype(np.float64)
