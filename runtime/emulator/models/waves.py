"""The parts of the vendors' models that do not depend on the vendor. Arrays here are [waves, lanes]."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.models.arithmetic import unpack_halves
from flydsl.runtime.emulator.program import Instruction, Lanes

LaneMap = Callable[[Any, Any], tuple[Any, Any]]  # from a lane and the number of its element to a row and a column
BYTES = {"i8": np.int8, "u8": np.uint8}
NARROW = {
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f4e2m1": ml_dtypes.float4_e2m1fn,
}


def unpack(word: Lanes, dtype: str) -> list[Lanes]:
    """The numbers in a register, from its lowest bits up."""
    if dtype == "tf32":
        return [(word.view(np.uint32) & 0xFFFFE000).view(np.float32)]
    if dtype in BYTES:
        return [(word >> shift).astype(BYTES[dtype]) for shift in range(0, 32, 8)]
    if dtype not in NARROW:
        return [word] if dtype == "f32" else unpack_halves(word, dtype)
    bits = 4 if dtype == "f4e2m1" else 8
    return [np.take(values_by_code(dtype), word >> shift & (1 << bits) - 1) for shift in range(0, 32, bits)]


@functools.cache
def values_by_code(dtype: str) -> Any:
    return np.arange(256, dtype=np.uint8).view(NARROW[dtype]).astype(np.float32)


def ballot(op: Instruction, flags: Lanes) -> Lanes:
    kind = op.types[0]
    votes: Lanes = np.bitwise_or.reduce(flags.astype(kind) << np.arange(flags.shape[1], dtype=kind), 1, keepdims=True)
    return votes


def from_lanes(words: Lanes, sources: Any) -> Lanes:
    return np.take_along_axis(words, np.broadcast_to(sources, words.shape).astype(np.intp), 1)


def accumulated(products: Lanes, start: Lanes) -> Lanes:
    """Exact sums of products, added to f32 or to integers, which wrap."""
    total: Lanes = start + (products if start.dtype == np.float32 else products.astype(np.int64))
    return total.astype(start.dtype)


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

    @functools.cached_property
    def _sources(self) -> Lanes:
        """For each position of A and then of B, where it is among the lanes' elements."""
        a_places, b_places, _ = self._places
        return np.concatenate([np.argsort(a_places, None), a_places.size + np.argsort(b_places, None)])

    def __call__(self, op: Instruction, *registers: Lanes) -> list[Lanes]:
        c_places = self._places[2]
        split = self.m * self.k
        inputs = registers[: -len(c_places)]
        sums = registers[-len(c_places) :]
        a_words = len(inputs) * self.m // (self.m + self.n)
        types = (op.attrs.get("a" if index < a_words else "b", self.dtype) for index in range(len(inputs)))
        held = np.concatenate([x for word, dtype in zip(inputs, types) for x in unpack(word, dtype)], 1)
        both = np.take(held, self._sources, 1).astype(np.float64)
        product = both[:, :split].reshape(-1, self.m, self.k) @ both[:, split:].reshape(-1, self.k, self.n)
        spread = np.take(product.reshape(len(both), -1), c_places, 1).swapaxes(0, 1)
        return [accumulated(part, start) for part, start in zip(spread, sums)]
