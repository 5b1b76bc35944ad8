"""The models of loads, stores and atomics."""

from __future__ import annotations

from typing import Any

import numpy as np

from flydsl.runtime.emulator import memory
from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.control import Handler
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.ordering.causality import Causality, Knowledge
from flydsl.runtime.emulator.ordering.overlap import Flight, Overlap
from flydsl.runtime.emulator.program import STORES, Instruction, Lanes, chosen, scattered


class Launch:
    """What a launch's batches have in common, besides its tensors."""

    def __init__(self, causality: Causality, flight: Flight) -> None:
        self.causality = causality
        self.flight = flight
        self.counter = Pointer("the grid's counter", np.zeros(16, np.uint8), 0, 4, None)


class Accesses:
    """Those of one batch of blocks."""

    def __init__(self, launch: Launch, blocks: Blocks, overlap: Overlap) -> None:
        self._launch = launch
        self._blocks = blocks
        self._overlap = overlap
        self._knowledge = Knowledge(launch.causality, blocks)
        blocks.watch_tensors = self._check_read
        self.handlers: dict[str, Handler] = {
            "fly.load": self.load,
            "fly.store": self.store,
            "fly.atomic": self._update,
            "fly.atomic_load": self._atomic_load,
            "fly.atomic_store": self._atomic_store,
            "fly.grid_counter": lambda op: launch.counter,
        }

    def _positions(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        enabled = self._blocks.active & mask
        self._overlap.check_has_waited(op, pointer, enabled)
        return self._blocks.positions(op, pointer, offset, enabled)

    def _check_read(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> None:
        if op.name in STORES or op.attrs.get("hint"):
            return
        self._overlap.check_read(op, pointer, positions, enabled)
        if self._knowledge.watches(pointer):
            self._knowledge.read(op, pointer, positions, enabled)

    def load(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *common: Lanes) -> list[Lanes]:
        enabled, positions = self._positions(op, pointer, sum(common, offset), mask)
        return [scattered(word, enabled) for word in pointer.read(positions, op.attrs["bytes"]).T]

    def store(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *words: Lanes) -> list[Any]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        size = op.attrs["bytes"]
        stored = np.stack([chosen(word, enabled) for word in words], 1)
        before = self._before_writing(op, pointer, positions, enabled)
        pointer.write(positions, size, stored)
        if before is not None:
            after = self._after_writing(op, pointer, positions, enabled, before)
            has_won = np.all(after == stored & np.uint32((1 << min(8 * size, 32)) - 1), 1)
            self._knowledge.agreed(op, pointer, positions[has_won], scattered(has_won, enabled))
        return []

    def _update(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *operands: Lanes) -> list[Lanes]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        values = [chosen(operand, enabled) for operand in operands]
        before = self._before_writing(op, pointer, positions, enabled)
        found, order = memory.update(op, pointer, positions, values)
        if before is not None:
            self._after_writing(op, pointer, positions, enabled, before)
        # A grid's barriers count as two places by turns, or a block that is slow to leave one would hear of the next.
        places = found >> 31 if pointer is self._launch.counter else positions
        self._synchronise(op, pointer, places, enabled, order)
        return [scattered(found, enabled) for _ in op.results]

    def _atomic_load(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes) -> Lanes:
        enabled, positions = self._positions(op, pointer, offset, mask)
        found = pointer.read(positions, op.attrs["bytes"]).view(op.types[0])[:, 0]
        places = ~found >> 31 if pointer is self._launch.counter else positions  # the last barrier to have ended
        self._synchronise(op, pointer, places, enabled)
        return scattered(found, enabled)

    def _atomic_store(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, value: Lanes) -> list[Any]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        before = self._before_writing(op, pointer, positions, enabled)
        pointer.write(positions, op.attrs["bytes"], chosen(value, enabled)[:, None].view(np.uint32))
        if before is not None:
            self._after_writing(op, pointer, positions, enabled, before)
        self._synchronise(op, pointer, positions, enabled)
        return []

    def _before_writing(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> Lanes | None:
        """What is there, if other blocks may be reading the tensor."""
        if self._launch.flight.releases and pointer.contents:
            self._launch.flight.note_write(op, pointer, positions, self._blocks.numbers[self._blocks.rows_of(enabled)])
        return pointer.read(positions, op.attrs["bytes"]) if self._knowledge.watches(pointer) else None

    def _after_writing(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes, old: Lanes) -> Lanes:
        new = pointer.read(positions, op.attrs["bytes"])
        differs = np.any(new != old, 1)
        self._knowledge.changed(op, pointer, positions[differs], scattered(differs, enabled))
        return new

    def _synchronise(
        self, op: Instruction, pointer: Pointer, places: Lanes, enabled: Lanes, order: Lanes | slice = slice(None)
    ) -> None:
        if op.attrs["order"] != "relaxed" and not pointer.block_stride:
            addresses = pointer.origin + places.astype(np.int64)
            self._knowledge.synchronise(op, addresses[order], self._blocks.rows_of(enabled)[order])
