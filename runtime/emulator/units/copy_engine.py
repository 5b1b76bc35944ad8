"""TMA, and the barriers in shared memory that it reports to, as the PTX ISA describes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl.lowering.thread.program import SPARE_BYTES, TensorMap
from flydsl.runtime.emulator.control import Wait
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.models import wgmma
from flydsl.runtime.emulator.models.arithmetic import signed
from flydsl.runtime.emulator.program import Instruction, Lanes, chosen
from flydsl.runtime.emulator.units.asynchronous import CHUNK, AsynchronousUnits, Work, finish

# It is given a store, its tensor, the position there of each chunk, and the block that stores each.
StoreWatcher = Callable[[Instruction, Pointer, Lanes, Lanes], None]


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
class _Barrier:
    count: int
    arrivals: int = 0
    bytes: int = 0  # expected, less those of the copies that have been issued
    parity: int = 0  # of the phase that is under way
    completed_at: int = 0  # the time at which the last one ended

    def advance(self, time: int) -> None:
        if self.arrivals == self.count and not self.bytes:
            self.arrivals = 0
            self.parity ^= 1
            self.completed_at = time


class _Box(NamedTuple):
    """For each copy, and each of its bytes."""

    offsets: Lanes  # in the tensor's memory
    inside: Lanes


class CopyEngine:
    def __init__(self, units: AsynchronousUnits, watch_stores: StoreWatcher) -> None:
        self._watch_stores = watch_stores
        self._units = units
        self._blocks = units.blocks
        self._barriers: dict[tuple[int, int], _Barrier] = {}
        self._loads: list[Work] = []
        self._stores: list[Work] = []
        self._store_groups = np.zeros(self._blocks.shape, np.int64)
        self._released_at = np.zeros(self._blocks.shape[0], np.int64)  # the latest that each block's producer knows of
        self._meetings = np.zeros(self._blocks.shape[0], np.int64)  # the cluster's barriers that each block has come to
        self.handlers: dict[str, Callable[..., Any]] = {
            "nv.tensor_copy": self._load,
            "nv.tensor_store": self._store,
            "nv.bulk_commit": lambda op: units.commit(self._store_groups),
            "nv.bulk_wait": self._wait_for_stores,
            "nv.tensor_prefetch": lambda op, *operands: [],
            "nv.prefetch_map": lambda op, layout: [],
            "nv.mbarrier_init": self._initialise,
            "nv.mbarrier_invalidate": self._invalidate,
            "nv.mbarrier_expect": self._expect,
            "nv.mbarrier_arrive": self._arrive,
            "nv.mbarrier_arrive_at": self._arrive_at,
            "nv.cluster_barrier": self._cluster_barrier,
            "nv.mbarrier_wait": self._wait,
        }

    def _barriers_at(self, pointer: Pointer, offset: Lanes) -> list[tuple[int, int]]:
        blocks = np.flatnonzero(self._blocks.present)
        return list(zip(blocks.tolist(), (pointer.start + self._first(offset)).tolist()))

    def _first(self, values: Lanes) -> Lanes:
        """A value of the first active thread in each block that has one."""
        blocks = np.flatnonzero(self._blocks.present)
        threads = self._units.active.argmax(1)[blocks]
        found: Lanes = signed(np.broadcast_to(values, self._blocks.shape)[blocks, threads])
        return found.astype(np.int64)

    def _initialise(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            if key in self._barriers:
                self._blocks.fail(op, self._blocks.active, "this initialises a barrier that is still valid")
            self._barriers[key] = _Barrier(op.attrs["count"])
        return []

    def _invalidate(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            del self._barriers[key]
        return []

    def _expect(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Any]:
        for key in self._barriers_at(pointer, offset):
            self._barriers[key].arrivals += 1
            self._barriers[key].bytes += op.attrs["bytes"]
            self._barriers[key].advance(self._units.tick())  # if another block has already made the copy
        return []

    def _arrive(self, op: Instruction, pointer: Pointer, offset: Lanes, is_wanted: Lanes) -> list[Any]:
        counts = (self._units.active & is_wanted).sum(1)
        for key in self._barriers_at(pointer, offset):
            self._barriers[key].arrivals += counts[key[0]]
            self._barriers[key].advance(self._units.tick())
        return []

    def _arrive_at(self, op: Instruction, pointer: Pointer, offset: Lanes, is_wanted: Lanes, rank: Lanes) -> list[Any]:
        arriving = self._units.active & is_wanted
        size = self._blocks.cluster
        for block, place in self._barriers_at(pointer, offset):
            ranks = np.broadcast_to(rank, arriving.shape)[block, arriving[block]]
            for other, count in enumerate(np.bincount(ranks, minlength=size), block - block % size):
                self._barriers[other, place].arrivals += count
                self._barriers[other, place].advance(self._units.tick())
        return []

    def _cluster_barrier(self, op: Instruction) -> Wait | list[Any]:
        size = self._blocks.cluster
        self._meetings += self._blocks.present
        own = self._meetings.copy()

        def is_over() -> Lanes:
            return (np.repeat(self._meetings.reshape(-1, size).min(1), size) >= own)[:, None]

        is_met = is_over()[self._blocks.present].all()
        return [] if is_met else Wait("only some blocks of a cluster reach this barrier", is_over)

    def _wait(self, op: Instruction, pointer: Pointer, offset: Lanes, parity: Lanes) -> Wait | list[Any]:
        """Until the phase of this parity is over."""
        awaited = dict(zip(self._barriers_at(pointer, offset), self._first(parity)))
        is_producer = not np.any(self._blocks.active & self._blocks.consumers)

        def is_over() -> Lanes:
            flags = np.ones((self._blocks.shape[0], 1), bool)
            for key, wanted in awaited.items():
                flags[key[0]] = self._barriers[key].parity != wanted
            return flags

        def go_on() -> list[Any]:
            places = np.full(self._blocks.shape[0], -1)
            for block, place in self._barriers_at(pointer, offset):
                places[block] = place
                if is_producer:
                    self._released_at[block] = max(self._released_at[block], self._barriers[block, place].completed_at)
            for work in finish(self._loads, lambda work: work.tickets == places[work.blocks]):
                self._units.arrive(work)
            return []

        cause = "a stage that is never released" if is_producer else "a copy that was never made"
        return go_on() if is_over().all() else Wait(f"this waits for {cause}, and would hang", is_over, go_on)

    def _in_shared(self, op: Instruction, tensor: MappedTensor, starts: Lanes, blocks: Lanes) -> Lanes:
        """The position of each chunk of each box."""
        width = tensor.layout.swizzle
        if np.any(starts % max(128, 8 * width)):
            self._blocks.fail(op, self._blocks.active, "this copy is misaligned in shared memory")
        chunks = CHUNK * np.arange(np.prod(tensor.layout.box) // CHUNK)
        positions: Lanes = blocks[:, None] * self._blocks.shared_bytes + wgmma.swizzled(starts[:, None] + chunks, width)
        return positions

    def _box(self, op: Instruction, tensor: MappedTensor, starts: Sequence[Lanes]) -> _Box:
        pointer, layout, sizes, strides = tensor
        offsets = np.array(layout.offset)
        inside = np.array(True)
        for axis, (start, box, size, stride) in enumerate(zip(starts, layout.box, sizes, [1, *strides])):
            position = start.reshape(-1, *[1] * len(starts)) + np.arange(box).reshape(-1, *[1] * axis)
            offsets = offsets + position * stride
            inside = inside & (position >= 0) & (position < size)
        aligned = not np.any(starts[0] % CHUNK) and not any(n % CHUNK for n in (pointer.start, *strides))
        has_memory = 0 <= layout.offset < pointer.size  # even a copy that lies wholly outside the tensor needs that
        if not aligned or not has_memory or np.any(offsets[inside] >= pointer.size):
            self._blocks.fail(op, self._blocks.active, "this copy is misaligned, or its tensor map leaves the tensor")
        return _Box(np.where(inside, offsets, 0).reshape(-1, CHUNK), inside.reshape(-1, CHUNK))

    def _load(
        self, op: Instruction, tensor: MappedTensor, ring: Pointer, to: Lanes, barriers: Pointer, *rest: Lanes
    ) -> list[Any]:
        units = self._units
        served = op.attrs["blocks"]
        senders = np.repeat(np.flatnonzero(self._blocks.present), served)
        receivers = senders - senders % served + np.arange(len(senders)) % served
        start, place, *corner = (np.repeat(self._first(operand), served) for operand in (to, *rest))
        keys = list(zip(receivers.tolist(), (barriers.start + place).tolist()))
        box = self._box(op, tensor, corner)
        positions = self._in_shared(op, tensor, ring.start + start, receivers)
        blocks, tickets = (np.repeat(column, positions.shape[1]) for column in np.array(keys).T)
        work = Work(CHUNK, positions.reshape(-1), blocks, 0 * blocks, tickets)
        if not np.any(self._blocks.active & self._blocks.consumers):  # no barrier of theirs orders a producer
            if np.any(units.used_at[work.words] > np.repeat(self._released_at[senders], positions.shape[1])[:, None]):
                self._blocks.fail(op, self._blocks.active, "this refills a stage that was used after its release")
            units.races.forget(work.positions, CHUNK)
        units.start_writing(op, work, np.where(box.inside, tensor.pointer.data[box.offsets], np.uint8(0)))
        if units.touched[work.words].any():
            message = "this copy overwrites shared memory that threads used, with no fence"
            self._blocks.fail(op, self._blocks.active, message)
        self._loads.append(work)
        for key in keys:
            self._barriers[key].bytes -= positions.shape[1] * CHUNK
            self._barriers[key].advance(units.tick())
        return []

    def _store(self, op: Instruction, tensor: MappedTensor, slots: Pointer, *operands: Lanes) -> list[Any]:
        active = self._units.active
        start, *corner = (chosen(signed(operand), active).astype(np.int64) for operand in operands)
        if any(np.any(coordinate < 0) for coordinate in corner):
            self._blocks.fail(op, active, "this store's box starts before its tensor")
        box = self._box(op, tensor, corner)
        positions = self._in_shared(op, tensor, slots.start + start, np.nonzero(active)[0])
        blocks, threads = (np.repeat(each, positions.shape[1]) for each in np.nonzero(active))
        work = Work(CHUNK, positions.reshape(-1), blocks, threads, self._store_groups[blocks, threads])
        tensor.pointer.data[box.offsets[box.inside]] = self._units.start_reading(op, work)[box.inside]
        is_stored = box.inside[:, 0]
        self._watch_stores(op, tensor.pointer, box.offsets[is_stored, 0], blocks[is_stored])
        self._stores.append(work)
        return []

    def _wait_for_stores(self, op: Instruction) -> list[Any]:
        for work in self._units.older(self._stores, self._store_groups, op.attrs["pending"]):
            self._units.stop_reading(work)
        return []
