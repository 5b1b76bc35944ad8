"""Runs a kernel's blocks, many at a time and all their threads in step, and reports the faults that a GPU hides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.emulator import scheduler
from flydsl.runtime.emulator.accesses import Accesses, Launch
from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.choices import with_fixed_pointers
from flydsl.runtime.emulator.control import Threads, Wait
from flydsl.runtime.emulator.memory import HostTensor as HostTensor, Pointer
from flydsl.runtime.emulator.models import amd, arithmetic, nvidia, waves
from flydsl.runtime.emulator.ordering import polling
from flydsl.runtime.emulator.ordering.causality import Causality, guesses_in
from flydsl.runtime.emulator.ordering.dataflow import Dataflow
from flydsl.runtime.emulator.ordering.overlap import Flight, Overlap
from flydsl.runtime.emulator.program import READS, WRITES, Instruction, Lanes, expanded, read
from flydsl.runtime.emulator.races import RaceDetector
from flydsl.runtime.emulator.units.asynchronous import AsynchronousUnits
from flydsl.runtime.emulator.units.copy_engine import CopyEngine, MappedTensor

MODELS = arithmetic.MODELS | nvidia.MODELS | amd.MODELS
WAVE_MODELS = {"fly.ballot": waves.ballot} | nvidia.WAVE_MODELS | amd.WAVE_MODELS
_THREADS_AT_ONCE = 1 << 15
_WAITING_THREADS_AT_ONCE = 1 << 12  # fewer, as a block that runs alone costs as much as its whole batch
_SHARED_BYTES_AT_ONCE = 1 << 22


class Emulator:
    def __init__(self, program: ThreadProgram, target: Target) -> None:
        self.program = program
        self.wave = target.wave
        self.body = with_fixed_pointers(read(program.mlir))
        self.waits = any(poll.has_atomic for poll in polling.instrument(self.body))  # for other blocks
        self.accesses = [op for op in self.body.walk() if op.name in READS or op.name in WRITES]
        flow = Dataflow(self.body)
        self.shared_accesses = [op for op in self.accesses if flow.memory(op) is None]
        self.guesses = guesses_in(self.body)
        self.releases = any(op.name == "fly.release_dependents" for op in self.body.walk())
        self.is_asynchronous = any(op.name in AsynchronousUnits.STARTERS for op in self.body.walk())

    def launch(self, grid: Sequence[int], arguments: Sequence[HostTensor | Lanes]) -> None:
        flight = Flight(self.program.name, grid, self.releases)
        launch = Launch(Causality(grid, self.guesses), flight)
        values = self._bind(arguments, launch.causality)
        count = math.prod(grid)
        by_threads = (_WAITING_THREADS_AT_ONCE if self.waits else _THREADS_AT_ONCE) // self.program.threads
        at_once = min(by_threads, _SHARED_BYTES_AT_ONCE // (self.program.shared_bytes + 1))
        at_once += -at_once % self.program.cluster
        batches = (np.arange(first, min(first + at_once, count)) for first in range(0, count, at_once))
        with np.errstate(all="ignore"):
            scheduler.run(self._start(launch, Blocks(self.program, grid, numbers), values) for numbers in batches)
        flight.finish()

    def _start(self, launch: Launch, blocks: Blocks, values: dict[int, Any]) -> scheduler.Batch:
        polls = polling.Polling(blocks)
        threads = Threads(blocks, _Interpreter(self, launch, blocks).handlers | polls.handlers)
        threads.start(self.body, values)
        return scheduler.Batch(threads, polls)

    def _bind(self, arguments: Sequence[HostTensor | Lanes], causality: Causality) -> dict[int, Any]:
        """The value of each of the kernel's parameters. Tensors that start at one address share a race detector."""
        parameters = self.body.arguments
        values: dict[int, Any] = dict(zip(parameters, arguments))
        tensors = {number: value for number, value in values.items() if isinstance(value, HostTensor)}
        for address in {tensor.address for tensor in tensors.values()}:
            aliases = {number: tensor for number, tensor in tensors.items() if tensor.address == address}
            size = max(tensor.size for tensor in aliases.values()) + 16
            accesses = [op for op in self.accesses if op.operands[0] in aliases]
            races = _detector(size, accesses)
            causality.watch(address, size, accesses)
            values.update({number: Pointer.to_host(tensor, races) for number, tensor in aliases.items()})
        scalars = [0 if isinstance(argument, HostTensor) else argument.item() for argument in arguments]
        for number, layout in zip(parameters[len(arguments) :], self.program.tensor_maps):
            values[number] = MappedTensor.of(values[parameters[layout.parameter]], layout, scalars)
        return values


def _detector(size: int, accesses: Sequence[Instruction]) -> RaceDetector | None:
    """For memory of this size. None if these accesses to it cannot race."""
    if len({op.attrs["site"] for op in accesses}) < 2 or all(op.name in READS for op in accesses):
        return None
    return RaceDetector(size, min(op.attrs["bytes"] for op in accesses))


class _Interpreter:
    """What each instruction does, for one batch of blocks."""

    def __init__(self, emulator: Emulator, launch: Launch, blocks: Blocks) -> None:
        self.wave = emulator.wave
        self.blocks = blocks
        self.shape = blocks.shape
        # How often each thread has come to a barrier without the rest of its block.
        self.arrivals: dict[Instruction, Lanes] = defaultdict(lambda: np.zeros(blocks.shape, np.int32))
        overlap = Overlap(launch.flight, blocks, emulator.program.dependent_launch)
        self.accesses = Accesses(launch, blocks, overlap)
        shared_accesses = emulator.shared_accesses
        units_handlers = {}
        if emulator.is_asynchronous:
            cell = min([4, *(op.attrs["bytes"] for op in shared_accesses if op.name not in READS)])
            races = RaceDetector(len(blocks.shared), cell)
            units = AsynchronousUnits(blocks, races)
            units_handlers = units.handlers | CopyEngine(units, overlap.note_box).handlers
            units_handlers["nv.tensor_copy"] = overlap.watching_boxes(units_handlers["nv.tensor_copy"])
            self.shared_races: RaceDetector | None = races
        else:
            self.shared_races = _detector(len(blocks.shared), shared_accesses)
        self.handlers: dict[str, Callable[..., Any]] = {
            **MODELS,
            **dict.fromkeys(WAVE_MODELS, self._across_wave),
            **overlap.handlers,
            **self.accesses.handlers,
            "gpu.barrier": self._barrier,
            "fly.thread_id": lambda op: np.arange(self.shape[1], dtype=np.uint32)[None],
            "fly.block_id": lambda op: blocks.ids[op.attrs["axis"]],
            "fly.num_blocks": lambda op: np.full((1, 1), blocks.grid[op.attrs["axis"]], np.uint32),
            "fly.check_overflow": self._check_overflow,
            "fly.shared": self._shared,
            "nv.ldmatrix": self._load_matrices,
            "amd.ds_read_b64_tr_b16": self._load_matrices,
            "nv.stmatrix": self._store_matrices,
            "nv.named_barrier": self._consumers_barrier,
            "nv.elect": lambda op: np.arange(self.shape[1])[None] % self.wave == 0,
            "nv.sync_wave": lambda op: [],  # its lanes run in step
            "nv.bulk_prefetch": self._prefetch,
            "nv.set_registers": lambda op: [],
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

    def _consumers_barrier(self, op: Instruction) -> list[Any]:
        """They run in step, as they wait for the same things."""
        blocks = self.blocks
        present = blocks.present[:, None]
        absent = present & (blocks.active != (np.arange(self.shape[1]) < op.attrs["threads"]))
        if np.any(absent):
            blocks.fail(op, absent, "only some of the threads that this barrier counts reach it")
        blocks.phases = blocks.phases + present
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

    def _prefetch(self, op: Instruction, pointer: Pointer, offset: Lanes, size: Lanes) -> list[Any]:
        start = (arithmetic.signed(offset) if op.attrs["signed"] else offset).astype(np.int64) + op.attrs["constant"]
        is_outside = self.blocks.active & ((start < 0) | (start + size > pointer.size))
        if np.any(is_outside):
            self.blocks.fail(op, is_outside, f"this prefetches what is outside {pointer.name}")
        return []

    def _load_matrices(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Lanes]:
        return self._across_wave(op, *self.accesses.load(op, pointer, offset, np.ones((1, 1), bool)))

    def _store_matrices(self, op: Instruction, pointer: Pointer, offset: Lanes, *words: Lanes) -> list[Any]:
        return self.accesses.store(op, pointer, offset, np.ones((1, 1), bool), *self._across_wave(op, *words))
