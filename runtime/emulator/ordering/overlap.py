"""Dependent launch: checks what a kernel does before it waits against what the kernels still in flight write.

An emulated kernel has ended before the next one starts. But if it has released that one, its writes count as
unfinished for the next one's early loads.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flydsl.errors import KernelError, Location
from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.control import Handler
from flydsl.runtime.emulator.memory import Contents, Pointer
from flydsl.runtime.emulator.models.arithmetic import signed
from flydsl.runtime.emulator.program import Instruction, Lanes, chosen, expanded
from flydsl.runtime.emulator.units.asynchronous import CHUNK
from flydsl.runtime.emulator.units.copy_engine import MappedTensor

_MAX_LINES = 255  # that the marks of one tensor tell apart


class _Write(NamedTuple):
    kernel: str
    op: Instruction
    contents: Contents
    addresses: Lanes
    blocks: Lanes


class _Stream(threading.local):
    in_flight: Sequence[_Write] = ()


_stream = _Stream()


@dataclass
class _Unfinished:
    """Of one tensor."""

    marks: Lanes  # for each byte, zero or the number of its writer
    writers: dict[tuple[str, Location], int]


class Flight:
    """One launch, among those before and after it."""

    def __init__(self, kernel: str, grid: Sequence[int], releases: bool) -> None:
        self._kernel = kernel
        self.releases = releases  # whether its program ever does
        self._earlier = _stream.in_flight
        _stream.in_flight = ()
        self._unfinished: dict[int, _Unfinished | None] = {}
        self.writes: list[_Write] = []
        count = math.prod(grid) if releases else 0
        self.has_released, self.released_before_waiting = np.zeros((2, count), bool)
        self.published = np.zeros(count, np.int64)  # how many of the writes had been made at each block's last fence

    def note_write(self, op: Instruction, pointer: Pointer, positions: Lanes, blocks: Lanes) -> None:
        assert pointer.contents
        self.writes.append(_Write(self._kernel, op, pointer.contents, pointer.origin + positions, blocks))

    def unfinished(self, pointer: Pointer) -> _Unfinished | None:
        if id(pointer) not in self._unfinished:
            writes = [write for write in self._earlier if pointer.contents and write.contents.are(pointer.contents)]
            self._unfinished[id(pointer)] = _marked(pointer, writes) if writes else None
        return self._unfinished[id(pointer)]

    def finish(self) -> None:
        if not self.has_released.any():  # then the next kernel starts once every block of this one has ended
            return
        in_flight = list(self._earlier) if self.released_before_waiting.all() else []
        for number, write in enumerate(self.writes):
            is_unpublished = self.published[write.blocks] <= number
            in_flight.append(write._replace(addresses=write.addresses[is_unpublished]))
        _stream.in_flight = in_flight


def _marked(pointer: Pointer, writes: Sequence[_Write]) -> _Unfinished:
    found = _Unfinished(np.zeros(len(pointer.data), np.uint8), {})
    for write in writes:
        mark = found.writers.setdefault((write.kernel, write.op.location), min(len(found.writers) + 1, _MAX_LINES))
        positions = write.addresses[:, None] - pointer.origin + np.arange(write.op.attrs.get("bytes", CHUNK))
        found.marks[positions[(positions >= 0) & (positions < len(found.marks))]] = mark
    return found


class Overlap:
    """How far the threads of a batch have got with their waits and releases."""

    def __init__(self, flight: Flight, blocks: Blocks, starts_early: bool) -> None:
        self._flight = flight
        self._blocks = blocks
        self._has_waited: Lanes = np.full((1, 1), not starts_early)
        self.handlers: dict[str, Handler] = {
            "fly.wait_for_producer": self._wait,
            "fly.release_dependents": self._release,
            "fly.fence": self._fence,
        }

    def _wait(self, op: Instruction) -> list[Any]:
        self._has_waited = self._has_waited | self._blocks.active
        return []

    def _release(self, op: Instruction) -> list[Any]:
        blocks = self._blocks
        too_soon = blocks.active & ~self._has_waited
        if np.any(too_soon) and not op.attrs["before_wait"]:
            blocks.fail(op, too_soon, "this releases the next kernel while the previous one may still be running")
        self._flight.has_released[blocks.numbers[blocks.present]] = True
        self._flight.released_before_waiting[blocks.numbers[blocks.with_any(too_soon)]] = True
        return []

    def _fence(self, op: Instruction) -> list[Any]:
        """The next kernel sees what a block stores before it fences, if it fences before it releases."""
        flight = self._flight
        if flight.writes and op.attrs["order"] == "release" and op.attrs["scope"] != "block":
            here = self._blocks.numbers[self._blocks.present]
            flight.published[here[~flight.has_released[here]]] = len(flight.writes)
        return []

    def check_has_waited(self, op: Instruction, pointer: Pointer, enabled: Lanes) -> None:
        if not (pointer.block_stride or op.attrs.get("early") or self._has_waited.all()):
            too_soon = enabled & ~self._has_waited
            if np.any(too_soon):
                self._blocks.fail(op, too_soon, f"this touches {pointer.name} before waiting for the previous kernel")

    def check_read(self, op: Instruction, pointer: Pointer, positions: Lanes, enabled: Lanes) -> None:
        if self._has_waited.all() or not (unfinished := self._flight.unfinished(pointer)):
            return
        shape = self._blocks.shape
        each = np.zeros(enabled.shape, np.uint8)
        each[enabled] = unfinished.marks[positions[:, None] + np.arange(op.attrs["bytes"])].max(1)
        marks = expanded(each * ~self._has_waited, shape)
        for row, thread in np.argwhere(marks)[:1]:
            self._fail(op, pointer, row, unfinished, marks[row, thread])

    def watching_boxes(self, copy: Handler) -> Handler:
        """The same check, around the model of a copy engine."""

        def watched(op: Instruction, tensor: MappedTensor, *operands: Any) -> Any:
            made = copy(op, tensor, *operands)
            if not self._has_waited.all():
                self._check_box(op, tensor, operands[-len(tensor.sizes) :])
            return made

        return watched

    def note_box(self, op: Instruction, pointer: Pointer, positions: Lanes, rows: Lanes) -> None:
        """What a copy engine stores, for the next kernel's early loads."""
        if self._flight.releases and pointer.contents:
            self._flight.note_write(op, pointer, positions, self._blocks.numbers[rows])

    def _check_box(self, op: Instruction, tensor: MappedTensor, corner: Sequence[Lanes]) -> None:
        pointer, layout, sizes, strides = tensor
        if not (unfinished := self._flight.unfinished(pointer)):
            return
        marks = np.lib.stride_tricks.as_strided(unfinished.marks[layout.offset :], sizes, [1, *strides])
        early = expanded(self._blocks.active & ~self._has_waited, self._blocks.shape)
        starts = np.stack([chosen(signed(start), early) for start in corner], 1).tolist()
        for row, start in zip(self._blocks.rows_of(early), starts):
            box = tuple(slice(max(at, 0), max(at + size, 0)) for at, size in zip(start, layout.box))
            if mark := marks[box].max(initial=0):
                self._fail(op, pointer, row, unfinished, mark)

    def _fail(self, op: Instruction, pointer: Pointer, row: int, unfinished: _Unfinished, mark: int) -> NoReturn:
        kernel, location = next(writer for writer, number in unfinished.writers.items() if number == mark)
        raise KernelError(
            f"this early load reads a part of {pointer.name} that {kernel}, which may still be running, writes "
            f"({self._blocks.name(row)}): leave out early=True, or have {kernel} write it before it calls "
            "fly.release_dependents(publish=True)",
            op.location,
            [KernelError(f"{kernel} writes it here", location)],
        )
