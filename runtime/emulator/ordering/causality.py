"""Finds a read of a tensor that nothing orders before or after another block's write.

A *span* is what one block does between two of its releases. A block *knows* the spans that came before it, by way of
a release and an acquire of one place, or of a chain of those. Sets of spans are the bits of Python's integers.
Each cell of a tensor is marked with the spans that last read and wrote it, which whoever comes next must know.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np

from flydsl.errors import KernelError
from flydsl.lowering.sizes import cdiv
from flydsl.runtime.emulator.blocks import Blocks, block_name
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.ordering.dataflow import Dataflow, inputs
from flydsl.runtime.emulator.program import ATOMICS, WRITES, Instruction, Lanes, Region

_ACCESS_BITS = 24  # a mark is a span, and below that the number of an instruction
_CHECKED_UPDATES = ("cas", "min", "max", "and", "or", "exchange")


def guesses_in(body: Region) -> set[Instruction]:
    """The plain loads that may be stale, as an atomic checks them: the one before a loop of `atomic_cas` is such."""
    updates = [op for op in body.walk() if op.name == "fly.atomic" and op.attrs["kind"] in _CHECKED_UPDATES]
    updated = {op.operands[0] for op in updates}
    loads = [op for op in body.walk() if op.name == "fly.load" and op.operands[0] in updated]
    if not loads:
        return set()
    flow = Dataflow(body)
    checked = {at: flow.behind(n for op in updates if op.operands[0] == at for n in inputs(op)) for at in updated}
    return {load for load in loads if not checked[load.operands[0]].isdisjoint(load.results)}


class _Marks:
    """Of one tensor. Zero marks nothing."""

    def __init__(self, size: int, cell_bytes: int) -> None:
        self._cell_bytes = cell_bytes
        self.writer, self.reader, self.other_reader = (np.zeros(cdiv(size, cell_bytes), np.int64) for _ in range(3))

    def cells(self, op: Instruction, positions: Lanes) -> Lanes:
        cells: Lanes = positions[:, None] // self._cell_bytes + np.arange(op.attrs["bytes"] // self._cell_bytes)
        return cells


class Causality:
    """What all the blocks of a launch share."""

    def __init__(self, grid: Sequence[int], guesses: set[Instruction]) -> None:
        self.grid = grid
        self.marks: dict[int, _Marks] = {}  # by a tensor's address
        self.accesses: list[Instruction] = []
        self.numbers: dict[Instruction, int] = {}
        self.is_atomic: Lanes = np.zeros(0, bool)  # for each of the accesses
        self.owners = [-1]  # the block of each span
        self.released: dict[int, int] = defaultdict(int)  # what an acquire of an address comes to know
        self._guesses = guesses

    def watch(self, address: int, size: int, accesses: Sequence[Instruction]) -> None:
        """Checks this tensor, if these accesses to it could race."""
        names = {op.name for op in accesses}
        could_race = not names.isdisjoint(WRITES) and not names <= set(ATOMICS) and names != {"fly.store"}
        if not could_race or not address or max(self.grid) == 1:  # an empty tensor has no address
            return
        self.marks[address] = _Marks(size, min(op.attrs["bytes"] for op in accesses))
        self.accesses += accesses
        self.numbers = {op: number for number, op in enumerate(self.accesses)}
        self.is_atomic = np.array([op.name in ATOMICS or op in self._guesses for op in self.accesses])

    def new_spans(self, blocks: Lanes) -> Lanes:
        self.owners += blocks.tolist()
        return np.arange(len(self.owners) - len(blocks), len(self.owners))


class Knowledge:
    """That of each block of a batch."""

    def __init__(self, causality: Causality, blocks: Blocks) -> None:
        self._shared = causality
        self._blocks = blocks
        self._spans = causality.new_spans(blocks.numbers)
        self._known = [0] * len(blocks.numbers)

    def watches(self, pointer: Pointer) -> bool:
        return pointer.address in self._shared.marks

    def synchronise(self, op: Instruction, addresses: Lanes, rows: Lanes) -> None:
        """The addresses of an atomic that is not relaxed, and their blocks, in the order in which it reached them."""
        order = op.attrs["order"]
        if op.attrs["scope"] == "block" or not self._shared.marks:
            return
        released = self._shared.released
        for address, row in dict.fromkeys(zip(addresses.tolist(), rows.tolist())):
            if order != "release":
                self._known[row] |= released[address]
            if order != "acquire":
                self._known[row] |= 1 << int(self._spans[row])
                released[address] |= self._known[row]
        if order != "acquire":
            ended = np.unique(rows)
            self._spans[ended] = self._shared.new_spans(self._blocks.numbers[ended])

    def read(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> None:
        marks = self._shared.marks[pointer.address]
        cells = marks.cells(op, positions)
        rows, own = self._own_marks(op, enabled, cells)
        writes = marks.writer[cells]
        is_atomic = self._shared.is_atomic[self._shared.numbers[op]]
        if is_atomic:
            writes = np.where(self._shared.is_atomic[writes & (1 << _ACCESS_BITS) - 1], 0, writes)
        for write, read in self._unknown(writes, rows, own):
            self._fail(pointer, read, write)
        if is_atomic:  # the last block to count itself may reset the counter with a plain store
            return
        earlier = marks.reader[cells]
        marks.reader[cells] = own
        latest = marks.reader[cells]
        for displaced in (earlier, own):
            is_other = _differ(displaced, latest)
            marks.other_reader[cells[is_other]] = displaced[is_other]

    def changed(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> None:
        """Notes the writes that have changed what was there. No reader can tell whether the others took place."""
        marks = self._shared.marks[pointer.address]
        cells = marks.cells(op, positions)
        rows, own = self._own_marks(op, enabled, cells)
        for readers in (marks.reader, marks.other_reader):
            for read, write in self._unknown(readers[cells], rows, own):
                self._fail(pointer, read, write)
        marks.writer[cells] = own

    def agreed(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> None:
        """Notes the stores whose values are now there. Blocks that store one same value may each read it back."""
        marks = self._shared.marks[pointer.address]
        cells = marks.cells(op, positions)
        _, own = self._own_marks(op, enabled, cells)
        marks.writer[cells[_differ(marks.writer[cells], own)]] = 0

    def _own_marks(self, op: Instruction, enabled: Lanes, cells: Lanes) -> tuple[Lanes, Lanes]:
        """For each access, its block; and for each of its cells, its mark."""
        rows = self._blocks.rows_of(enabled)
        marks = self._spans[rows] << _ACCESS_BITS | self._shared.numbers[op]
        return rows, np.broadcast_to(marks[:, None], cells.shape)

    def _unknown(self, marks: Lanes, rows: Lanes, own: Lanes) -> Iterable[tuple[int, int]]:
        """Those of the marks that the block that meets them does not know, each with that block's own."""
        accesses, cells = np.nonzero(_differ(marks, own))
        met = marks[accesses, cells]
        blocks, starts = np.unique(rows[accesses], return_index=True)  # the accesses are in the order of their blocks
        for row, start, part in zip(blocks, starts, np.split(met, starts[1:])):
            bits = np.frombuffer(self._known[row].to_bytes(len(self._shared.owners) // 8 + 1, "little"), np.uint8)
            spans = part >> _ACCESS_BITS
            for mark in part[bits[spans >> 3] >> (spans & 7) & 1 == 0][:1]:
                yield int(mark), int(own[accesses[start], 0])

    def _fail(self, pointer: Pointer, read: int, write: int) -> NoReturn:
        shared = self._shared
        reader, writer = (block_name(shared.grid, shared.owners[mark >> _ACCESS_BITS]) for mark in (read, write))
        reading, writing = (shared.accesses[mark & (1 << _ACCESS_BITS) - 1].location for mark in (read, write))
        raise KernelError(
            f"a race between blocks: {reader} reads {pointer.name} here, and nothing orders that with {writer}'s "
            "write. Put fly.grid_barrier() between them, or an atomic that releases and then one that acquires",
            reading,
            [KernelError(f"{writer} writes it here", writing)],
        )


def _differ(marks: Lanes, others: Lanes) -> Lanes:
    """Where there is a mark, and it is of another span."""
    found: Lanes = (marks != 0) & ((marks ^ others) >> _ACCESS_BITS != 0)
    return found
