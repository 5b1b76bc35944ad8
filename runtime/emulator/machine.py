"""Runs a kernel's blocks, many at a time and all their threads in step, and reports the faults that a GPU hides."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.emulator import amd, arithmetic, memory, nvidia, polling, scheduler, waves
from flydsl.runtime.emulator.asynchronous import AsynchronousUnits, MappedTensor
from flydsl.runtime.emulator.blocks import READS, Blocks
from flydsl.runtime.emulator.choices import with_fixed_pointers
from flydsl.runtime.emulator.control import Threads, Wait
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.program import Instruction, Lanes, chosen, expanded, read, scattered
from flydsl.runtime.emulator.races import RaceDetector

MODELS = arithmetic.MODELS | nvidia.MODELS | amd.MODELS
WAVE_MODELS = {"fly.ballot": waves.ballot} | nvidia.WAVE_MODELS | amd.WAVE_MODELS
_ACCESSES = ("fly.load", "fly.store", "fly.atomic", "nv.copy", "nv.ldmatrix")
_THREADS_AT_ONCE = 1 << 15
_WAITING_THREADS_AT_ONCE = 1 << 12  # fewer, as a block that runs alone costs as much as its whole batch
_SHARED_BYTES_AT_ONCE = 1 << 22


class HostTensor(NamedTuple):
    name: str
    address: int
    size: int  # in bytes, from its first element to its last


class Emulator:
    def __init__(self, program: ThreadProgram, target: Target) -> None:
        self.program = program
        self.wave = target.wave
        self.body = with_fixed_pointers(read(program.mlir))
        self.waits = any(poll.has_atomic for poll in polling.instrument(self.body))  # for other blocks
        self.accesses = [op for op in self.body.walk() if op.name in _ACCESSES]
        self.is_asynchronous = any(op.name in AsynchronousUnits.STARTERS for op in self.body.walk())

    def launch(self, grid: Sequence[int], arguments: Sequence[HostTensor | Lanes]) -> None:
        values = self._bind(arguments)
        count = math.prod(grid)
        by_threads = (_WAITING_THREADS_AT_ONCE if self.waits else _THREADS_AT_ONCE) // self.program.threads
        at_once = min(by_threads, _SHARED_BYTES_AT_ONCE // (self.program.shared_bytes + 1))
        batches = (np.arange(first, min(first + at_once, count)) for first in range(0, count, at_once))
        with np.errstate(all="ignore"):
            scheduler.run(self._start(Blocks(self.program, grid, numbers), values) for numbers in batches)

    def _start(self, blocks: Blocks, values: dict[int, Any]) -> scheduler.Batch:
        polls = polling.Polling(blocks)
        threads = Threads(blocks, _Interpreter(self, blocks, values).handlers | polls.handlers)
        threads.start(self.body, values)
        return scheduler.Batch(threads, polls)

    def _bind(self, arguments: Sequence[HostTensor | Lanes]) -> dict[int, Any]:
        """The value of each of the kernel's parameters. Tensors that start at one address share a race detector."""
        parameters = self.body.arguments
        values: dict[int, Any] = dict(zip(parameters, arguments))
        tensors = {number: value for number, value in values.items() if isinstance(value, HostTensor)}
        for address in {tensor.address for tensor in tensors.values()}:
            aliases = {number: tensor for number, tensor in tensors.items() if tensor.address == address}
            size = max(tensor.size for tensor in aliases.values()) + 16
            races = self.detector(size, [op for op in self.accesses if op.operands[0] in aliases])
            values.update({number: Pointer.to_host(*tensor, races) for number, tensor in aliases.items()})
        scalars = [0 if isinstance(argument, HostTensor) else argument.item() for argument in arguments]
        for number, layout in zip(parameters[len(arguments) :], self.program.tensor_maps):
            values[number] = MappedTensor.of(values[parameters[layout.parameter]], layout, scalars)
        return values

    @staticmethod
    def detector(size: int, accesses: Sequence[Instruction]) -> RaceDetector | None:
        if len({op.attrs["site"] for op in accesses}) < 2 or all(op.name in READS for op in accesses):
            return None
        return RaceDetector(size, min(op.attrs["bytes"] for op in accesses))


class _Interpreter:
    """What each instruction does, for one batch of blocks."""

    def __init__(self, emulator: Emulator, blocks: Blocks, values: dict[int, Any]) -> None:
        self.wave = emulator.wave
        self.blocks = blocks
        self.shape = blocks.shape
        # How often each thread has come to a barrier without the rest of its block.
        self.arrivals: dict[Instruction, Lanes] = defaultdict(lambda: np.zeros(blocks.shape, np.int32))
        self.has_waited: Lanes = np.full((1, 1), not emulator.program.dependent_launch)  # for the previous kernel
        shared_accesses = [op for op in emulator.accesses if op.operands[0] not in values]
        units_handlers = {}
        if emulator.is_asynchronous:
            cell = min([4, *(op.attrs["bytes"] for op in shared_accesses if op.name not in READS)])
            races = RaceDetector(len(blocks.shared), cell)
            units_handlers = AsynchronousUnits(blocks, races).handlers
            self.shared_races: RaceDetector | None = races
        else:
            self.shared_races = emulator.detector(len(blocks.shared), shared_accesses)
        self.handlers: dict[str, Callable[..., Any]] = {
            **MODELS,
            **dict.fromkeys(WAVE_MODELS, self._across_wave),
            "fly.fence": lambda op: [],  # threads run in step
            "fly.wait_for_producer": self._wait_for_producer,
            "fly.release_dependents": self._release_dependents,
            "gpu.barrier": self._barrier,
            "fly.thread_id": lambda op: np.arange(self.shape[1], dtype=np.uint32)[None],
            "fly.block_id": lambda op: blocks.ids[op.attrs["axis"]],
            "fly.num_blocks": lambda op: np.full((1, 1), blocks.grid[op.attrs["axis"]], np.uint32),
            "fly.check_overflow": self._check_overflow,
            "fly.shared": self._shared,
            "fly.load": self._load,
            "nv.ldmatrix": self._load_matrices,
            "fly.store": self._store,
            "fly.atomic": self._atomic,
            **units_handlers,
        }

    def _barrier(self, op: Instruction) -> Wait | list[Any]:
        blocks = self.blocks
        whole = blocks.active.all(1, keepdims=True)
        if np.all(whole == blocks.active):
            blocks.phases = blocks.phases + whole
            return []
        complaint = "only some threads of a block reach this barrier"
        absent = blocks.present[:, None] & ~blocks.active & ~blocks.waiting
        if np.any(absent):
            blocks.fail(op, absent, complaint)
        arrivals = self.arrivals[op]
        own = arrivals.max(1, keepdims=True, where=blocks.active, initial=0) + 1
        before = arrivals.min(1, keepdims=True)
        arrivals += blocks.active
        blocks.phases = blocks.phases + (arrivals.min(1, keepdims=True) > before)
        return Wait(complaint, lambda: arrivals.min(1, keepdims=True) >= own)

    def _wait_for_producer(self, op: Instruction) -> list[Any]:
        self.has_waited = self.has_waited | self.blocks.active
        return []

    def _release_dependents(self, op: Instruction) -> list[Any]:
        too_soon = self.blocks.active & ~self.has_waited
        if np.any(too_soon) and not op.attrs["before_wait"]:
            self.blocks.fail(op, too_soon, "this releases the next kernel while the previous one may still be running")
        return []

    def _across_wave(self, op: Instruction, *operands: Lanes) -> list[Lanes]:
        if self.blocks.active.shape[1] > 1:
            lanes = self.blocks.active.reshape(-1, self.wave)
            if np.any(lanes.any(1) != lanes.all(1)):
                self.blocks.fail(op, ~self.blocks.active, f"only some lanes of a wave reach {op.name}")
        shape = max(len(operand) for operand in operands), self.shape[1]
        spread = [expanded(operand, shape).reshape(-1, self.wave) for operand in operands]
        made = WAVE_MODELS[op.name](op, *spread)
        results = made if isinstance(made, list) else [made]
        return [expanded(result, spread[0].shape).reshape(shape) for result in results]

    def _check_overflow(self, op: Instruction, overflowed: Lanes) -> list[Any]:
        if np.any(overflowed & self.blocks.active):
            message = (
                f"this index overflowed {op.attrs['dtype']} while it was computed: widen it first with .to(fly.i64)"
            )
            self.blocks.fail(op, overflowed & self.blocks.active, message)
        return []

    def _shared(self, op: Instruction) -> Pointer:
        start = op.attrs["offset"]
        size = op.attrs["bytes"]
        blocks = self.blocks
        blocks.written.reshape(self.shape[0], -1)[blocks.present, start : start + size] = False
        stride = blocks.shared_bytes
        return Pointer("shared memory", blocks.shared, start, size, self.shared_races, stride, blocks.written)

    def _positions(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        enabled = self.blocks.active & mask
        if not (pointer.block_stride or op.attrs.get("early") or self.has_waited.all()):
            too_soon = enabled & ~self.has_waited
            if np.any(too_soon):
                self.blocks.fail(op, too_soon, f"this touches {pointer.name} before waiting for the previous kernel")
        return self.blocks.positions(op, pointer, offset, enabled)

    def _load(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes) -> list[Lanes]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        return [scattered(word, enabled) for word in pointer.read(positions, op.attrs["bytes"]).T]

    def _load_matrices(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Lanes]:
        return self._across_wave(op, *self._load(op, pointer, offset, np.ones((1, 1), bool)))

    def _store(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *words: Lanes) -> list[Any]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        pointer.write(positions, op.attrs["bytes"], np.stack([chosen(word, enabled) for word in words], 1))
        return []

    def _atomic(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *operands: Lanes) -> list[Lanes]:
        enabled, positions = self._positions(op, pointer, offset, mask)
        values = list(map(functools.partial(chosen, enabled=enabled), operands))
        if op.attrs["bytes"] > values[0].itemsize:  # a vector, each word of which is updated on its own
            positions = np.concatenate([positions + 4 * n for n in range(len(values))])
            values = [np.concatenate(values)]
        found = memory.update(op, pointer, positions, values)
        return [scattered(found, enabled) for _ in op.results]
