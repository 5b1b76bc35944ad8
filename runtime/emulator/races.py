"""Finds two threads of a block that touch one place, one of them writing, with no barrier in between."""

from __future__ import annotations

import numpy as np

from flydsl.lowering.sizes import cdiv
from flydsl.runtime.emulator.program import Lanes

_SEVERAL = -1


class _Last:
    """For each cell, the thread that last did something there, and in which phase."""

    def __init__(self, cells: int) -> None:
        self.phase = np.zeros(cells, np.int64)
        self.thread = np.zeros(cells, np.int16)

    def by_another(self, cells: Lanes, threads: Lanes, phases: Lanes) -> Lanes:
        found: Lanes = (self.phase[cells] == phases) & (self.thread[cells] != threads)
        return found

    def note(self, cells: Lanes, threads: Lanes, phases: Lanes) -> None:
        several = self.by_another(cells, threads, phases)
        self.phase[cells] = phases
        self.thread[cells] = threads
        self.thread[cells[several | self.by_another(cells, threads, phases)]] = _SEVERAL


class RaceDetector:
    """A phase is a number that stands for one block between two of its barriers."""

    def __init__(self, size: int, cell_bytes: int) -> None:
        self._cell_bytes = cell_bytes
        count = cdiv(size, cell_bytes)
        self._reads = _Last(count)
        self._writes = _Last(count)
        self._writer = np.zeros(count, np.int32)

    def _cells(self, offsets: Lanes, size: int) -> Lanes:
        cells: Lanes = offsets[:, None] // self._cell_bytes + np.arange(max(size // self._cell_bytes, 1))
        return cells

    def settle(self, offsets: Lanes, size: int) -> None:
        """Every thread has waited for the last writes here, so they race with nothing."""
        self._writes.phase[self._cells(offsets, size)] = 0

    def forget(self, offsets: Lanes, size: int) -> None:
        """Something other than a barrier has ordered all the accesses here before whatever follows."""
        cells = self._cells(offsets, size)
        self._reads.phase[cells] = self._writes.phase[cells] = 0

    def check(self, offsets: Lanes, size: int, threads: Lanes, phases: Lanes, writer: int | None) -> str | None:
        """Notes accesses, and says what they race with. Writes by one same `writer` may overlap; None is a read."""
        cells = self._cells(offsets, size)
        who = cells, threads[:, None], phases[:, None]
        if np.any(self._writes.by_another(*who) & (writer is None or self._writer[cells] != writer)):
            return "wrote"
        if writer is None:
            self._reads.note(*who)
            return None
        if np.any(self._reads.by_another(*who)):
            return "read"
        self._writes.note(*who)
        self._writer[cells] = writer
        return None
