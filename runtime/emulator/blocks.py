"""The state of the blocks that run together, and the checks on each of their accesses to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from flydsl.errors import KernelError
from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.models.arithmetic import signed
from flydsl.runtime.emulator.program import ATOMICS, READS, STORES, Instruction, Lanes, chosen, expanded, scattered
from flydsl.runtime.emulator.races import RaceDetector

_ANY_ATOMIC = -1
_PHASE_BITS = 24

# It is given an instruction, the positions that it touches, and the threads that make it.
SharedWatcher = Callable[[Instruction, Lanes, Lanes], None]
TensorWatcher = Callable[[Instruction, Pointer, Lanes, Lanes], None]


def block_name(grid: Sequence[int], number: int) -> str:
    return f"block ({', '.join(map(str, np.unravel_index(number, grid, order='F')))})"


class Blocks:
    def __init__(self, program: ThreadProgram, grid: Sequence[int], numbers: Lanes) -> None:
        self.grid = grid
        self.numbers = numbers
        self.shape = len(numbers), program.threads
        self.ids = [axis.astype(np.uint32)[:, None] for axis in np.unravel_index(numbers, grid, order="F")]
        self.cluster = program.cluster  # a batch has whole ones
        self.active: Lanes = np.ones((1, 1), bool)
        self.consumers = np.arange(program.threads)[None] < program.threads - program.producer_threads
        self.waiting: Lanes = np.zeros((1, 1), bool)
        # A phase is the time between two barriers. No two blocks have one in common.
        self.phases = ((numbers.astype(np.int64) + 1) << _PHASE_BITS)[:, None]
        self.shared_bytes = next_multiple(program.shared_bytes, 16)  # of each block
        self.shared = np.zeros(len(numbers) * self.shared_bytes, np.uint8)
        self.written = np.zeros(len(self.shared), bool)
        self.watch_shared: SharedWatcher | None = None
        self.watch_tensors: TensorWatcher | None = None

    @property
    def present(self) -> Lanes:
        """For each block, whether any of its threads is active."""
        return self.with_any(self.active)

    def with_any(self, threads: Lanes) -> Lanes:
        return expanded(np.asarray(threads.any(1)), self.shape[:1])

    def rows(self, threads: Lanes) -> list[int]:
        """The blocks that have any of these threads, by their places in the batch."""
        return [int(row) for row in np.flatnonzero(self.with_any(threads))]

    def rows_of(self, enabled: Lanes) -> Lanes:
        """The block of each of these threads."""
        return np.repeat(np.arange(self.shape[0]), np.count_nonzero(enabled, 1))

    def name(self, row: int) -> str:
        return block_name(self.grid, self.numbers[row])

    def fail(self, op: Instruction, where: Lanes, message: str) -> NoReturn:
        block, thread = np.argwhere(np.broadcast_to(where, self.shape))[0]
        raise KernelError(f"{message} ({self.name(block)}, thread {thread})", op.location)

    def positions(self, op: Instruction, pointer: Pointer, offset: Lanes, enabled: Lanes) -> tuple[Lanes, Lanes]:
        """Checks an access. Returns the threads that make it, and where in the pointer's data each goes."""
        offset = (signed(offset) if op.attrs["signed"] else offset).astype(np.int64) + op.attrs["constant"]
        self._check_address(op, pointer, offset, enabled)
        positions = offset + pointer.start
        if pointer.block_stride:
            positions = positions + np.arange(self.shape[0])[:, None] * pointer.block_stride
        is_plain_read = op.name in READS and op.name not in ATOMICS
        may_stay_uniform = is_plain_read and not pointer.races and not pointer.block_stride
        shape = np.broadcast_shapes(enabled.shape, positions.shape) if may_stay_uniform else self.shape
        enabled = np.broadcast_to(enabled, shape)
        positions = chosen(positions, enabled)
        if self.watch_shared and pointer.block_stride:
            self.watch_shared(op, positions, enabled)
        if pointer.races:
            self._check_races(op, pointer.name, pointer.races, positions, enabled)
        if self.watch_tensors and not pointer.block_stride:
            self.watch_tensors(op, pointer, positions, enabled)
        if pointer.written is not None:
            self._check_written(op, pointer.written, positions, enabled)
        return enabled, positions

    def _check_address(self, op: Instruction, pointer: Pointer, offset: Lanes, enabled: Lanes) -> None:
        size = op.attrs["bytes"]
        is_misaligned = (offset + pointer.start) & (size - 1) != 0
        is_bad = enabled & ((offset < 0) | (offset > pointer.size - size) | is_misaligned)
        if np.any(is_bad):
            first = np.broadcast_to(offset, is_bad.shape)[is_bad][0]
            problem = "misaligned" if 0 <= first <= pointer.size - size else f"outside its {pointer.size} bytes"
            self.fail(
                op, is_bad, f"this {_verb(op)} {size} bytes at byte {first} of {pointer.name}, which is {problem}"
            )

    def _check_races(self, op: Instruction, name: str, races: RaceDetector, positions: Lanes, enabled: Lanes) -> None:
        writer = None if op.name in READS else _ANY_ATOMIC if op.name in ATOMICS else op.attrs["site"]
        threads = chosen(np.arange(self.shape[1])[None], enabled)
        if other := races.check(positions, op.attrs["bytes"], threads, chosen(self.phases, enabled), writer):
            self.fail(
                op, enabled, f"a race: this {_verb(op)} {name} that another thread {other} since the last barrier"
            )

    def _check_written(self, op: Instruction, written: Lanes, positions: Lanes, enabled: Lanes) -> None:
        size = op.attrs["bytes"]
        flags = written.reshape(-1, size)
        if op.name not in STORES:
            is_written = flags[positions // size].all(1)
            if not np.all(is_written):
                self.fail(op, scattered(~is_written, enabled), "this reads shared memory that nothing has written")
        flags[positions // size] = True


def _verb(op: Instruction) -> str:
    return "reads" if op.name in READS else "writes"
