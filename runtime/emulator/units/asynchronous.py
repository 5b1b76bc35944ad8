"""The units that run beside the threads: `cp.async`, `wgmma`, loads to LDS, and what `copy_engine` shares with them.

Each does its work as it is issued, but counts as busy with that shared memory until it is waited for. Touching the
memory before then is a fault, however early a GPU might have finished.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.models import wgmma
from flydsl.runtime.emulator.models.arithmetic import signed
from flydsl.runtime.emulator.program import READS, Instruction, Lanes, chosen
from flydsl.runtime.emulator.races import RaceDetector

_WORD = 4
CHUNK = 16
_AMD_WAVE = 64
_MATRIX_UNIT = 2048  # it races like threads with numbers from here up, one for each warpgroup


def _words(positions: Lanes, size: int) -> Any:
    """For each access of this size, the words of shared memory that it touches."""
    return positions[:, None] // _WORD + np.arange(max(size // _WORD, 1))


@dataclass
class Work:
    """Pieces of shared memory that a unit is busy with."""

    size: int
    positions: Lanes
    blocks: Lanes
    threads: Lanes
    tickets: Lanes  # the group that it was committed in, or the barrier that it reports to

    @property
    def words(self) -> Any:
        return _words(self.positions, self.size)

    def part(self, which: Lanes) -> Work:
        return Work(self.size, self.positions[which], self.blocks[which], self.threads[which], self.tickets[which])


def finish(queue: list[Work], is_done: Callable[[Work], Lanes]) -> list[Work]:
    verdicts = [(work, is_done(work)) for work in queue]
    queue[:] = [work.part(~done) if done.any() else work for work, done in verdicts if not done.all()]
    return [work.part(done) for work, done in verdicts if done.any()]


class AsynchronousUnits:
    STARTERS = (
        "nv.copy_commit",
        "nv.tensor_copy",
        "nv.tensor_store",
        "nv.wgmma",
        "nv.wgmma_registers",
        "amd.buffer_load_lds",
    )

    def __init__(self, blocks: Blocks, races: RaceDetector) -> None:
        self.blocks = blocks
        self.races = races
        words = len(blocks.shared) // _WORD
        self.arriving = np.zeros(words, bool)
        self.being_read = np.zeros(words, np.int16)
        self.unfenced = np.zeros(words, bool)  # written by threads, which the matrix unit does not see until a fence
        self.touched = np.zeros(words, np.int64)  # the phase of a thread's last access, until a fence covers it
        self.used_at = np.zeros(words, np.int64)  # the time of the last access by a thread or the matrix unit
        self._clock = itertools.count(1)
        self.copies: list[Work] = []
        self.products: list[Work] = []
        self.copy_groups, self.product_groups = np.zeros((2, *blocks.shape), np.int64)
        blocks.watch_shared = self._watch_threads
        self.handlers: dict[str, Callable[..., Any]] = {
            "amd.buffer_load_lds": self._load_to_lds,
            "amd.wait_for_loads": self._wait_for_copies,
            "nv.copy": self._copy,
            "nv.copy_commit": lambda op: self.commit(self.copy_groups),
            "nv.copy_wait": self._wait_for_copies,
            "nv.fence_proxy": self._fence,
            "nv.shared_address": lambda op, pointer: np.full((1, 1), pointer.start, np.uint32),
            "nv.wgmma": self._multiply,
            "nv.wgmma_registers": self._multiply,
            "nv.wgmma_fence": lambda op: [],
            "nv.wgmma_commit": lambda op: self.commit(self.product_groups),
            "nv.wgmma_wait": self._wait_for_products,
        }

    @property
    def active(self) -> Lanes:
        return np.broadcast_to(self.blocks.active, self.blocks.shape)

    def tick(self) -> int:
        return next(self._clock)

    def _check_access(self, op: Instruction, positions: Lanes, size: int, is_load: bool, where: Lanes) -> None:
        words = _words(positions, size)
        if self.arriving[words].any():
            verb = "reads" if is_load else "overwrites"
            self.blocks.fail(op, where, f"this {verb} shared memory whose copy has not been waited for")
        if not is_load:
            if self.being_read[words].any():
                self.blocks.fail(op, where, "this overwrites shared memory that a matrix instruction may be reading")
            self.unfenced[words] = True

    def _watch_threads(self, op: Instruction, positions: Lanes, enabled: Lanes) -> None:
        size = op.attrs["bytes"]
        self._check_access(op, positions, size, op.name in READS, enabled)
        words = _words(positions, size)
        self.touched[words] = self.blocks.phases[positions // self.blocks.shared_bytes]
        self.used_at[words] = self.tick()

    def _race(self, op: Instruction, work: Work, writer: int | None, first_thread: int = 0) -> None:
        threads = work.threads + first_thread
        phases = self.blocks.phases[work.blocks, 0]
        if other := self.races.check(work.positions, work.size, threads, phases, writer):
            verb = "reads" if writer is None else "writes"
            message = f"a race: this {verb} shared memory that another thread {other} since the last barrier"
            self.blocks.fail(op, self.active, message)

    def start_writing(self, op: Instruction, work: Work, data: Lanes) -> None:
        self._check_access(op, work.positions, work.size, False, self.active)
        self._race(op, work, 0)
        for flags, values in ((self.blocks.shared, data), (self.blocks.written, True)):
            flags.reshape(-1, work.size)[work.positions // work.size] = values
        self.arriving[work.words] = True

    def arrive(self, work: Work) -> None:
        """Every thread has waited for these writes."""
        self.arriving[work.words] = self.unfenced[work.words] = False
        self.races.settle(work.positions, work.size)

    def start_reading(self, op: Instruction, work: Work) -> Lanes:
        self._check_access(op, work.positions, work.size, True, self.active)
        if self.unfenced[work.words].any() or not self.blocks.written[work.positions].all():
            self.blocks.fail(op, self.active, "this reads shared memory that is unwritten, or was not fenced")
        self.being_read[np.unique(work.words)] += 1
        return np.take(self.blocks.shared.reshape(-1, work.size), work.positions // work.size, 0)

    def stop_reading(self, work: Work) -> None:
        self.being_read[np.unique(work.words)] -= 1
        self.used_at[work.words] = self.tick()

    def commit(self, groups: Lanes) -> list[Any]:
        groups += self.active
        return []

    def older(self, queue: list[Work], groups: Lanes, pending: int) -> list[Work]:
        limits = np.where(self.active, groups - pending, 0)
        return finish(queue, lambda work: work.tickets < limits[work.blocks, work.threads])

    def _copy(
        self, op: Instruction, source: Pointer, offset: Lanes, mask: Lanes, ring: Pointer, to: Lanes
    ) -> list[Any]:
        size = op.attrs["bytes"]
        active = self.active
        enabled, positions = self.blocks.positions(op, source, offset, active & mask)
        data = np.zeros((*self.blocks.shape, size), np.uint8)
        data[enabled] = source.read(positions, size).view(np.uint8)
        blocks, threads = np.nonzero(active)
        inside = chosen(signed(to), active).astype(np.int64) + op.attrs["to"]
        if np.any((inside < 0) | (inside > ring.size - size) | (inside % size != 0)):
            self.blocks.fail(op, active, "this copy is misaligned, or outside its shared memory")
        work = Work(size, blocks * ring.block_stride + ring.start + inside, blocks, threads, self.copy_groups[active])
        self.start_writing(op, work, data[active])
        self.copies.append(work)
        return []

    def _load_to_lds(
        self, op: Instruction, source: Pointer, offset: Lanes, mask: Lanes, ring: Pointer, to: Lanes, *common: Lanes
    ) -> list[Any]:
        """The address in M0 is the first lane's, and the others follow it. `vmcnt` counts each instruction."""
        threads = np.arange(self.blocks.shape[1])
        lane = (threads % _AMD_WAVE).astype(np.uint32)
        first = np.broadcast_to(to, self.blocks.shape)[:, threads - lane]
        self._copy(op, source, sum(common, offset), mask, ring, first + lane * op.attrs["bytes"])
        return self.commit(self.copy_groups)

    def _wait_for_copies(self, op: Instruction) -> list[Any]:
        for work in self.older(self.copies, self.copy_groups, op.attrs["pending"]):
            self.arriving[work.words] = False
            self._race(op, work, 0)  # only its own thread knows that it has arrived
        return []

    def _fence(self, op: Instruction) -> list[Any]:
        blocks = np.asarray((self.active | ~self.blocks.consumers).all(1))
        count = self.blocks.shape[0]
        self.unfenced.reshape(count, -1)[blocks] = self.arriving.reshape(count, -1)[blocks]
        # One thread's fence covers the others' accesses if a barrier lies in between.
        touched = self.touched.reshape(count, -1)
        has_fenced = self.active.any(1, keepdims=True)
        touched[blocks[:, None] | (has_fenced & (touched < self.blocks.phases))] = 0
        return []

    def _multiply(self, op: Instruction, *operands: Lanes) -> list[Lanes]:
        active = self.active.reshape(-1, wgmma.THREADS)
        if np.any(active.any(1) != active.all(1)):
            self.blocks.fail(op, ~self.active, "only some threads of a warpgroup reach wgmma")
        groups = np.flatnonzero(active[:, 0])
        blocks, threads = np.divmod(groups * wgmma.THREADS, self.blocks.shape[1])

        def read(offsets: Lanes) -> Any:
            """The 16-byte chunks at these offsets, which are [warpgroups, ...]."""
            count = offsets[0].size
            whose = np.repeat(blocks, count), np.repeat(threads, count)
            positions = whose[0] * self.blocks.shared_bytes + offsets.reshape(-1)
            work = Work(CHUNK, positions, *whose, self.product_groups[whose])
            chunks = self.start_reading(op, work)
            self._race(op, work, None, _MATRIX_UNIT)
            self.products.append(work)
            return chunks.reshape(*offsets.shape, CHUNK)

        spread = [np.broadcast_to(operand, self.blocks.shape).reshape(active.shape)[groups] for operand in operands]
        results = np.zeros((len(op.results), *active.shape), op.types[0])
        results[:, groups] = wgmma.multiply(op, spread, read)
        return list(results.reshape(-1, *self.blocks.shape))

    def _wait_for_products(self, op: Instruction) -> list[Any]:
        for work in self.older(self.products, self.product_groups, op.attrs["pending"]):
            self.stop_reading(work)
            self._race(op, work, None, _MATRIX_UNIT)  # only its own warpgroup knows that it is over
        return []
