"""The memory that an emulated kernel reads and writes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl.lowering.sizes import next_multiple
from flydsl.runtime.emulator.models.arithmetic import HALVES, extreme
from flydsl.runtime.emulator.program import Instruction, Lanes
from flydsl.runtime.emulator.races import RaceDetector


@dataclass(frozen=True)
class Contents:
    """What a tensor holds: the same for as long as its memory is not freed, and torch does not write to it."""

    storage: Callable[[], object]  # a weak reference
    version: int | None

    def are(self, other: Contents) -> bool:
        return self.storage() is not None and self.storage() is other.storage() and self.version == other.version


class HostTensor(NamedTuple):
    name: str
    address: int
    size: int  # in bytes, from its first element to its last
    contents: Contents | None = None


@dataclass
class Pointer:
    """The start of a tensor or of a shared buffer. Positions index `data`, which starts on a 16-byte boundary."""

    name: str
    data: Lanes
    start: int
    size: int
    races: RaceDetector | None
    block_stride: int = 0  # each block has its own shared memory
    written: Lanes | None = None
    origin: int = 0  # the address of `data`, if it is a tensor's
    contents: Contents | None = None

    @staticmethod
    def to_host(tensor: HostTensor, races: RaceDetector | None) -> Pointer:
        name, address, size, contents = tensor
        start = address % 16
        raw = (ctypes.c_uint8 * next_multiple(start + size, 16)).from_address(address - start)
        data = np.frombuffer(memoryview(raw), np.uint8)
        return Pointer(name, data, start, size, races, origin=address - start, contents=contents)

    @property
    def address(self) -> int:
        return self.origin + self.start

    def _units(self, size: int) -> Lanes:
        return self.data.view(f"u{min(size, 4)}").reshape(-1, max(size // 4, 1))

    def read(self, positions: Lanes, size: int) -> Lanes:
        """One row of words for each position."""
        return np.take(self._units(size), positions // size, 0).astype(np.uint32, copy=False)

    def write(self, positions: Lanes, size: int, words: Lanes) -> None:
        self._units(size)[positions // size] = words


def update(op: Instruction, pointer: Pointer, positions: Lanes, operands: Sequence[Lanes]) -> tuple[Lanes, Lanes]:
    """Applies atomic updates one after another, scrambled as hardware may. Returns what each found, and their order."""
    count = len(positions)
    if op.attrs["bytes"] > operands[0].itemsize:  # a vector, each word of which is updated on its own
        positions = np.concatenate([positions + 4 * n for n in range(len(operands))])
        operands = [np.concatenate(operands)]
    cells = pointer.data.view(f"u{min(op.attrs['bytes'], operands[0].itemsize)}")
    order = np.random.default_rng(len(positions)).permutation(len(positions))
    order = order[np.argsort(positions[order], kind="stable")]
    places = positions[order] // cells.itemsize
    values = [x[order].astype(cells.dtype) for x in operands]
    _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    found = np.empty(len(places), operands[0].dtype)
    combine = _combiner(op.attrs["kind"], op.attrs["dtype"])
    for turn in range(counts.max(initial=0)):
        firsts = firsts[counts > turn]
        counts = counts[counts > turn]
        now = firsts + turn
        old = found[order[now]] = cells[places[now]]
        cells[places[now]] = combine(old, *(value[now] for value in values))
    return found, order[order < count]


def _combiner(kind: str, dtype: str) -> Callable[..., Any]:
    if kind == "cas":
        return lambda old, expected, new: np.where(old == expected, new, old)
    if kind == "exchange":
        return lambda old, new: new
    number: Any = HALVES.get(dtype) or f"{dtype[0]}{int(dtype[1:]) // 8}"
    function: Any = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(kind, f"bitwise_{kind}"))
    if dtype in ("f32", "f64") and kind != "add":
        return lambda old, new: extreme(function, old.view(number), new.view(number)).view(old.dtype)
    return lambda old, new: function(old.view(number), new.view(number)).view(old.dtype)
