"""What an access to shared memory costs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from flydsl.lowering.target import Banks, Target

QUAD = 4  # elements that a transposing read takes from each lane's address, and gives to each lane

_BANK_BYTES = 4
_VECTOR_BYTES = 16


class Cost(NamedTuple):
    """Of one wave's access to a tile. The cycles are those of its first instruction."""

    instructions: float
    cycles: int
    ideal_cycles: int  # with no conflicts

    @property
    def total(self) -> float:
        """Roughly how long it keeps shared memory busy."""
        return float(self.instructions * (self.cycles + 1))


def writing(offsets: Any, bits: int, target: Target) -> Cost:
    """`offsets` counts elements of this many bits, and has the lanes on its first axis."""
    return _cost(offsets, bits, target.wave, Banks())


def reading(offsets: Any, bits: int, target: Target) -> Cost:
    return _cost(offsets, bits, target.wave, target.read_banks)


def reads_can_transpose(bits: int, target: Target) -> bool:
    return bits == 16 and "transposing_reads" in target.features


def reading_stage(offsets: Any, bits: int, target: Target) -> Cost:
    """As `reading`, but by transposing reads where they serve."""
    axis = transposing_axis(offsets) if reads_can_transpose(bits, target) else None
    if axis is None:
        return reading(offsets, bits, target)
    fours = np.moveaxis(offsets, axis + 1, -1).reshape(target.wave, -1, QUAD)
    lane = np.arange(target.wave)
    addressed = fours[lane // QUAD**2 * QUAD**2 + lane % QUAD * QUAD, 0, lane // QUAD % QUAD]
    return Cost(fours.shape[1], *_cycles(addressed * bits // 8, QUAD * bits // 8, target.read_banks))


def transposing_axis(offsets: Any) -> int | None:
    """The axis of registers to read four at a time, if each four lanes want four aligned neighbours in memory."""
    if np.ndim(offsets) < 2 or len(offsets) % QUAD:
        return None
    quads = offsets.reshape(len(offsets) // QUAD, QUAD, -1)
    if np.any(quads[:, 0] % QUAD) or np.any(np.diff(quads, axis=1) != 1):
        return None
    return max((axis for axis, size in enumerate(offsets.shape[1:]) if size % QUAD == 0), default=None)


def _cost(offsets: Any, bits: int, wave: int, banks: Banks) -> Cost:
    item_bytes = max(bits // 8, 1)
    addresses = np.asarray(offsets) * bits // 8
    addresses = addresses.reshape(wave if addresses.ndim else 1, -1)
    _, distinct = np.unique(addresses[0], return_index=True)
    addresses = addresses[:, distinct]
    width = _VECTOR_BYTES // item_bytes
    while width > 1 and not _are_vectors(addresses, width, item_bytes):
        width //= 2
    return Cost(addresses.shape[1] / width, *_cycles(addresses[:, 0], width * item_bytes, banks))


def _are_vectors(addresses: Any, width: int, item_bytes: int) -> bool:
    if addresses.shape[1] % width:
        return False
    firsts = addresses[:, ::width]
    lasts = addresses[:, width - 1 :: width]
    return not np.any(firsts % (width * item_bytes)) and bool(np.all(lasts - firsts == (width - 1) * item_bytes))


def _cycles(addresses: Any, vector_bytes: int, banks: Banks) -> tuple[int, int]:
    """Those that one instruction takes, and its phases."""
    words = max(vector_bytes // _BANK_BYTES, 1)
    vectors = addresses // _BANK_BYTES // words
    if vector_bytes == _VECTOR_BYTES and banks.partners and len(vectors) > 1:
        vectors = vectors[_in_phases(len(vectors), banks.partners)]
    phases = np.array_split(vectors, max(len(addresses) * words // banks.number, 1))
    return int(sum(np.bincount(np.unique(phase) % (banks.number // words)).max() for phase in phases)), len(phases)


@functools.cache
def _in_phases(wave: int, partners: tuple[int, ...]) -> list[int]:
    """The lanes, with those of each phase together."""
    differences = [0]
    for partner in partners:
        differences += [each ^ partner for each in differences]
    return sorted(range(wave), key=lambda lane: min(lane ^ each for each in differences))
