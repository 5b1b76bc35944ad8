"""NVIDIA's units that run beside the threads: `cp.async`, TMA and `wgmma`, as the PTX ISA describes them.

Each does its work as it is issued, but counts as busy with that shared memory until it is waited for. Touching the
memory before then is a fault, however early a GPU might have finished.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl.lowering.thread.program import SPARE_BYTES, TensorMap
from flydsl.runtime.emulator import wgmma
from flydsl.runtime.emulator.arithmetic import signed
from flydsl.runtime.emulator.blocks import READS, Blocks
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.program import Instruction, Lanes, chosen
from flydsl.runtime.emulator.races import RaceDetector

_WORD = 4
_CHUNK = 16
_MATRIX_UNIT = 2048  # it races like threads with numbers from here up, one for each warpgroup


class MappedTensor(NamedTuple):
    pointer: Pointer
    layout: TensorMap
    sizes: list[int]
    strides: list[int]

    @staticmethod
    def of(pointer: Pointer, layout: TensorMap, parameters: Sequence[int]) -> MappedTensor:
        if layout.is_empty(parameters):  # a launch maps spare memory in its place
            pointer = Pointer("spare memory", np.full(SPARE_BYTES, 0xFF, np.uint8), 0, SPARE_BYTES, None)
            layout = layout._replace(offset=0)
        return MappedTensor(pointer, layout, *layout.geometry(parameters))


@dataclass
class _Work:
    """Pieces of shared memory that a unit is busy with."""

    size: int
    positions: Lanes
    blocks: Lanes
    threads: Lanes
    tickets: Lanes  # the group that it was committed in, or the barrier that it reports to

    @property
    def words(self) -> Any:
        return self.positions[:, None] // _WORD + np.arange(self.size // _WORD)

    def part(self, which: Lanes) -> _Work:
        return _Work(self.size, self.positions[which], self.blocks[which], self.threads[which], self.tickets[which])


def _finish(queue: list[_Work], is_done: Callable[[_Work], Lanes]) -> list[_Work]:
    verdicts = [(work, is_done(work)) for work in queue]
    queue[:] = [work.part(~done) if done.any() else work for work, done in verdicts if not done.all()]
    return [work.part(done) for work, done in verdicts if done.any()]


class AsynchronousUnits:
    STARTERS = ("nv.copy_commit", "nv.tensor_copy", "nv.wgmma", "nv.wgmma_registers")

    def __init__(self, blocks: Blocks, races: RaceDetector) -> None:
        self.blocks = blocks
        self.races = races
        words = len(blocks.shared) // _WORD
        self.arriving = np.zeros(words, bool)
        self.being_read = np.zeros(words, np.int16)
        self.unfenced = np.zeros(words, bool)  # written by threads, which the matrix unit does not see until a fence
        self.touched = np.zeros(words, np.int64)  # the phase of a thread's last access, until a fence covers it
        self.copies: list[_Work] = []
        self.tensor_copies: list[_Work] = []
        self.products: list[_Work] = []
        self.copy_groups, self.product_groups = np.zeros((2, *blocks.shape), np.int64)
        self.barriers: dict[tuple[int, int], _Barrier] = {}
        blocks.watch_shared = self._watch_threads
        self.handlers: dict[str, Callable[..., Any]] = {
            "nv.copy": self._copy,
            "nv.copy_commit": lambda op: self._commit(self.copy_groups),
            "nv.copy_wait": self._wait_for_copies,
            "nv.tensor_copy": self._tensor_copy,
            "nv.tensor_prefetch": lambda op, *operands: [],
            "nv.prefetch_map": lambda op, layout: [],
            "nv.mbarrier_init": self._initialise,
            "nv.mbarrier_invalidate": self._invalidate,
            "nv.mbarrier_expect": self._expect,
            "nv.mbarrier_wait": self._wait_on_barrier,
            "nv.fence_proxy": self._fence,
            "nv.shared_address": lambda op, pointer: np.full((1, 1), pointer.start, np.uint32),
            "nv.pin": lambda op, *values: list(values),
            "nv.wgmma": self._multiply,
            "nv.wgmma_registers": self._multiply,
            "nv.wgmma_fence": lambda op: [],
            "nv.wgmma_commit": lambda op: self._commit(self.product_groups),
            "nv.wgmma_wait": self._wait_for_products,
        }

    @property
    def _active(self) -> Lanes:
        return np.broadcast_to(self.blocks.active, self.blocks.shape)

    def _check_access(self, op: Instruction, positions: Lanes, size: int, is_load: bool, where: Lanes) -> None:
        words = positions[:, None] // _WORD + np.arange(max(size // _WORD, 1))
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
        words = positions[:, None] // _WORD + np.arange(max(size // _WORD, 1))
        self.touched[words] = self.blocks.phases[positions // self.blocks.shared_bytes]

    def _race(self, op: Instruction, work: _Work, writer: int | None, first_thread: int = 0) -> None:
        threads = work.threads + first_thread
        phases = self.blocks.phases[work.blocks, 0]
        if other := self.races.check(work.positions, work.size, threads, phases, writer):
            verb = "reads" if writer is None else "writes"
            message = f"a race: this {verb} shared memory that another thread {other} since the last barrier"
            self.blocks.fail(op, self._active, message)

    def _start_writing(self, op: Instruction, work: _Work, data: Lanes) -> None:
        self._check_access(op, work.positions, work.size, False, self._active)
        self._race(op, work, 0)
        for flags, values in ((self.blocks.shared, data), (self.blocks.written, True)):
            flags.reshape(-1, work.size)[work.positions // work.size] = values
        self.arriving[work.words] = True

    def _commit(self, groups: Lanes) -> list[Any]:
        groups += self._active
        return []

    def _older(self, queue: list[_Work], groups: Lanes, pending: int) -> list[_Work]:
        limits = np.where(self._active, groups - pending, 0)
        return _finish(queue, lambda work: work.tickets < limits[work.blocks, work.threads])

    def _copy(
        self, op: Instruction, source: Pointer, offset: Lanes, mask: Lanes, ring: Pointer, to: Lanes
    ) -> list[Any]:
        size = op.attrs["bytes"]
        active = self._active
        machine = self.blocks
        enabled, positions = machine.positions(op, source, offset, active & mask)
        data = np.zeros((*machine.shape, size), np.uint8)
        data[enabled] = source.read(positions, size).view(np.uint8)
        blocks, threads = np.nonzero(active)
        inside = chosen(signed(to), active).astype(np.int64) + op.attrs["to"]
        if np.any((inside < 0) | (inside > ring.size - size) | (inside % size != 0)):
            machine.fail(op, active, "this copy is misaligned, or outside its shared memory")
        work = _Work(size, blocks * ring.block_stride + ring.start + inside, blocks, threads, self.copy_groups[active])
        self._start_writing(op, work, data[active])
        self.copies.append(work)
        return []

    def _wait_for_copies(self, op: Instruction) -> list[Any]:
        for work in self._older(self.copies, self.copy_groups, op.attrs["pending"]):
            self.arriving[work.words] = False
            self._race(op, work, 0)  # only its own thread knows that it has arrived
        return []

    def _fence(self, op: Instruction) -> list[Any]:
        blocks = np.asarray(self._active.all(1))
        count = self.blocks.shape[0]
        self.unfenced.reshape(count, -1)[blocks] = self.arriving.reshape(count, -1)[blocks]
        # One thread's fence covers the others' accesses if a barrier lies in between.
        touched = self.touched.reshape(count, -1)
        has_fenced = self._active.any(1, keepdims=True)
        touched[blocks[:, None] | (has_fenced & (touched < self.blocks.phases))] = 0
        return []

    def _barriers_at(self, pointer: Pointer, offset: Lanes) -> list[tuple[int, int]]:
        blocks = np.flatnonzero(self._active.any(1))
        return list(zip(blocks.tolist(), (pointer.start + self._first(offset)).tolist()))

    def _first(self, values: Lanes) -> Lanes:
        """A value of the first active thread in each block that has one."""
        blocks = np.flatnonzero(self._active.any(1))
        found: Lanes = signed(np.broadcast_to(values, self.blocks.shape)[blocks, self._active.argmax(1)[blocks]])
        return found.astype(np.int64)

    def _initialise(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            if key in self.barriers:
                self.blocks.fail(op, self._active, "this initialises a barrier that is still valid")
            self.barriers[key] = _Barrier(op.attrs["count"])
        return []

    def _invalidate(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            del self.barriers[key]
        return []

    def _expect(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            self.barriers[key].arrivals += 1
            self.barriers[key].bytes += op.attrs["bytes"]
        return []

    def _wait_on_barrier(self, op: Instruction, pointer: Pointer, offset: Lanes, parity: Lanes) -> list[Any]:
        completed = np.full(self.blocks.shape[0], -1)
        for key, wanted in zip(self._barriers_at(pointer, offset), self._first(parity)):
            barrier = self.barriers[key]
            if barrier.phase == wanted:  # otherwise the phase of this parity is over, and the wait returns at once
                if barrier.arrivals != barrier.count or barrier.bytes:
                    self.blocks.fail(op, self._active, "this waits for a copy that was never made, and would hang")
                self.barriers[key] = dataclasses.replace(barrier, arrivals=0, phase=1 - barrier.phase)
                completed[key[0]] = key[1]
        for work in _finish(self.tensor_copies, lambda work: work.tickets == completed[work.blocks]):
            self.arriving[work.words] = self.unfenced[work.words] = False
            self.races.settle(work.positions, work.size)
        return []

    def _tensor_copy(
        self, op: Instruction, tensor: MappedTensor, ring: Pointer, to: Lanes, barriers: Pointer, *rest: Lanes
    ) -> list[Any]:
        keys = self._barriers_at(barriers, rest[0])
        box = _read_box(tensor, [self._first(start) for start in rest[1:]])
        starts = ring.start + self._first(to)
        width = tensor.layout.swizzle
        if box is None or np.any(starts % max(128, 8 * width)):
            self.blocks.fail(op, self._active, "this copy is misaligned, or its tensor map leaves the tensor")
        count = box.shape[1]
        blocks, tickets = (np.repeat(column, count) for column in np.array(keys).T)
        inside = wgmma.swizzled(starts[:, None] + _CHUNK * np.arange(count), width).reshape(-1)
        work = _Work(_CHUNK, blocks * ring.block_stride + inside, blocks, 0 * blocks, tickets)
        self._start_writing(op, work, box.reshape(-1, _CHUNK))
        if self.touched[work.words].any():
            self.blocks.fail(op, self._active, "this copy overwrites shared memory that threads used, with no fence")
        self.tensor_copies.append(work)
        for key in keys:
            self.barriers[key].bytes -= count * _CHUNK
        return []

    def _multiply(self, op: Instruction, *operands: Lanes) -> list[Lanes]:
        machine = self.blocks
        active = self._active.reshape(-1, wgmma.THREADS)
        if np.any(active.any(1) != active.all(1)):
            machine.fail(op, ~self._active, "only some threads of a warpgroup reach wgmma")
        groups = np.flatnonzero(active[:, 0])
        blocks, threads = np.divmod(groups * wgmma.THREADS, machine.shape[1])

        def read(offsets: Lanes) -> Any:
            """The 16-byte chunks at these offsets, which are [warpgroups, ...]."""
            count = offsets[0].size
            whose = np.repeat(blocks, count), np.repeat(threads, count)
            positions = whose[0] * machine.shared_bytes + offsets.reshape(-1)
            work = _Work(_CHUNK, positions, *whose, self.product_groups[whose])
            self._check_access(op, positions, _CHUNK, True, self._active)
            self._race(op, work, None, _MATRIX_UNIT)
            if self.unfenced[work.words].any() or not machine.written[positions].all():
                machine.fail(op, self._active, "this reads shared memory that is unwritten, or was not fenced")
            self.being_read[np.unique(work.words)] += 1
            self.products.append(work)
            return machine.shared.reshape(-1, _CHUNK)[positions // _CHUNK].reshape(*offsets.shape, _CHUNK)

        spread = [np.broadcast_to(operand, machine.shape).reshape(active.shape)[groups] for operand in operands]
        results = np.zeros((len(op.results), *active.shape), op.types[0])
        results[:, groups] = wgmma.multiply(op, spread, read)
        return list(results.reshape(-1, *machine.shape))

    def _wait_for_products(self, op: Instruction) -> list[Any]:
        for work in self._older(self.products, self.product_groups, op.attrs["pending"]):
            self.being_read[np.unique(work.words)] -= 1
            self._race(op, work, None, _MATRIX_UNIT)  # only its own warpgroup knows that it is over
        return []


@dataclass
class _Barrier:
    count: int
    arrivals: int = 0
    bytes: int = 0  # expected, less those of the copies that have been issued
    phase: int = 0


def _read_box(tensor: MappedTensor, starts: Sequence[Lanes]) -> Lanes | None:
    """[copies, chunks, 16 bytes], with zeros outside the tensor. None if the hardware would fault."""
    pointer = tensor.pointer
    layout = tensor.layout
    rank = len(starts)
    offsets = np.array(layout.offset)
    inside = np.array(True)
    for axis, (start, box, size, stride) in enumerate(zip(starts, layout.box, tensor.sizes, [1, *tensor.strides])):
        position = start.reshape(-1, *[1] * rank) + np.arange(box).reshape(-1, *[1] * axis)
        offsets = offsets + position * stride
        inside = inside & (position >= 0) & (position < size)
    offsets = np.where(inside, offsets, 0)
    aligned = not np.any(starts[0] % _CHUNK) and not any(n % _CHUNK for n in (pointer.start, *tensor.strides))
    has_memory = 0 <= layout.offset < pointer.size  # even a copy that lies wholly outside the tensor needs that
    if not aligned or not has_memory or np.any(offsets[inside] >= pointer.size):
        return None
    data = np.where(inside, pointer.data[offsets] if inside.any() else 0, 0).astype(np.uint8)
    return data.reshape(len(data), -1, _CHUNK)
