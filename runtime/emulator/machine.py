"""Runs a kernel's blocks, many at a time and all their threads in step, and reports the faults that a GPU hides."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flydsl.errors import KernelError
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.emulator import amd, arithmetic, memory, nvidia, waves
from flydsl.runtime.emulator.asynchronous import AsynchronousUnits, MappedTensor
from flydsl.runtime.emulator.memory import Pointer
from flydsl.runtime.emulator.program import Instruction, Lanes, Region, chosen, expanded, read, scattered
from flydsl.runtime.emulator.races import RaceDetector

_MODELS = arithmetic.MODELS | nvidia.MODELS | amd.MODELS
_WAVE_MODELS = {"fly.ballot": waves.ballot} | nvidia.WAVE_MODELS | amd.WAVE_MODELS
_ACCESSES = ("fly.load", "fly.store", "fly.atomic", "nv.copy", "nv.ldmatrix")
_READS = ("fly.load", "nv.copy", "nv.ldmatrix")  # of the memory that their first operand names
_THREADS_AT_ONCE = 1 << 15
_SHARED_BYTES_AT_ONCE = 1 << 22
_ANY_ATOMIC = -1


class HostTensor(NamedTuple):
    name: str
    address: int
    size: int  # in bytes, from its first element to its last


class Emulator:
    def __init__(self, program: ThreadProgram, target: Target) -> None:
        self.program = program
        self.wave = target.wave
        self.body = read(program.mlir)
        self.accesses = [op for op in self.body.walk() if op.name in _ACCESSES]
        self.is_asynchronous = any(op.name in AsynchronousUnits.STARTERS for op in self.body.walk())

    def launch(self, grid: Sequence[int], arguments: Sequence[HostTensor | Lanes]) -> None:
        tensors = {n: a for n, a in zip(self.body.arguments, arguments) if isinstance(a, HostTensor)}
        values: dict[int, Any] = dict(zip(self.body.arguments, arguments))
        for address in {tensor.address for tensor in tensors.values()}:
            aliases = {number: tensor for number, tensor in tensors.items() if tensor.address == address}
            size = max(tensor.size for tensor in aliases.values()) + 16
            races = self.detector(size, [op for op in self.accesses if op.operands[0] in aliases])
            values.update({number: Pointer.to_host(*tensor, races) for number, tensor in aliases.items()})
        parameters = [0 if isinstance(argument, HostTensor) else argument.item() for argument in arguments]
        for number, layout in zip(self.body.arguments[len(arguments) :], self.program.tensor_maps):
            values[number] = MappedTensor.of(values[self.body.arguments[layout.parameter]], layout, parameters)
        at_once = min(
            _THREADS_AT_ONCE // self.program.threads, _SHARED_BYTES_AT_ONCE // (self.program.shared_bytes + 1)
        )
        with np.errstate(all="ignore"):
            for first in range(0, math.prod(grid), at_once):
                blocks = np.arange(first, min(first + at_once, math.prod(grid)))
                Blocks(self, grid, blocks, dict(values)).run(self.body, [values[n] for n in self.body.arguments])

    @staticmethod
    def detector(size: int, accesses: Sequence[Instruction]) -> RaceDetector | None:
        if len({op.attrs["site"] for op in accesses}) < 2 or all(op.name in _READS for op in accesses):
            return None
        return RaceDetector(size, min(op.attrs["bytes"] for op in accesses))


class Blocks:
    def __init__(self, emulator: Emulator, grid: Sequence[int], blocks: Lanes, values: dict[int, Any]) -> None:
        self.wave = emulator.wave
        self.grid = grid
        self.values = values
        self.shape = len(blocks), emulator.program.threads
        self.block_ids = [axis.astype(np.uint32)[:, None] for axis in np.unravel_index(blocks, grid, order="F")]
        self.active: Lanes = np.ones((1, 1), bool)
        self.has_waited: Lanes = np.zeros((1, 1), bool)  # for the previous kernel
        self.phases = (blocks.astype(np.int64) + 1 << 24)[:, None]
        self.shared_bytes = -(-emulator.program.shared_bytes // 16) * 16
        self.shared = np.zeros(len(blocks) * self.shared_bytes, np.uint8)
        self.written = np.zeros(len(self.shared), bool)
        shared_accesses = [op for op in emulator.accesses if op.operands[0] not in values]
        self.shared_races = emulator.detector(len(self.shared), shared_accesses)
        self.units = None
        if emulator.is_asynchronous:
            cell = min([4, *(op.attrs["bytes"] for op in shared_accesses if op.name not in _READS)])
            self.shared_races = RaceDetector(len(self.shared), cell)
            self.units = AsynchronousUnits(self, self.shared_races)
        self.handlers: dict[str, Callable[..., Any]] = {
            **_MODELS,
            **dict.fromkeys(_WAVE_MODELS, self._across_wave),
            "fly.fence": lambda op: [],  # threads run in step
            "fly.wait_for_producer": self._wait_for_producer,
            "fly.release_dependents": self._release_dependents,
            "scf.if": self._if,
            "scf.while": self._while,
            "gpu.barrier": self._barrier,
            "fly.thread_id": lambda op: np.arange(self.shape[1], dtype=np.uint32)[None],
            "fly.block_id": lambda op: self.block_ids[op.attrs["axis"]],
            "fly.num_blocks": lambda op: np.full((1, 1), grid[op.attrs["axis"]], np.uint32),
            "fly.check_overflow": self._check_overflow,
            "fly.shared": self._shared,
            "fly.load": self._load,
            "nv.ldmatrix": self._load_matrices,
            "fly.store": self._store,
            "fly.atomic": self._atomic,
            **(self.units.handlers if self.units else {}),
        }

    def run(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        values = self.values
        handlers = self.handlers
        values.update(zip(region.arguments, arguments))
        for op in region.instructions:
            made = handlers[op.name](op, *[values[number] for number in op.operands])
            if isinstance(made, list):
                values.update(zip(op.results, made))
            elif op.results:
                values[op.results[0]] = made
            for number in op.last_uses:
                del values[number]
        return [values[number] for number in region.yields]

    def fail(self, op: Instruction, where: Lanes, message: str) -> NoReturn:
        block, thread = np.argwhere(np.broadcast_to(where, self.shape))[0]
        position = ", ".join(str(ids[block, 0]) for ids in self.block_ids)
        raise KernelError(f"{message} (block ({position}), thread {thread})", op.location)

    def _if(self, op: Instruction, condition: Lanes) -> list[Any]:
        outer = self.active
        arms = []
        for region, taken in zip(op.regions, (condition, ~condition)):
            self.active = outer if np.all(taken) else outer & taken
            if np.any(self.active):
                arms.append(self.run(region))
        self.active = outer
        return arms[0] if len(arms) == 1 else [np.where(condition, a, b) for a, b in zip(*arms)]

    def _while(self, op: Instruction, *carried: Lanes) -> list[Any]:
        outer = self.active
        state = list(carried)
        while True:
            go, *state = self.run(op.regions[0], state)
            if not np.all(go):
                self.active = self.active & go
            if not np.any(self.active):
                self.active = outer
                return state
            after = self.run(op.regions[1], state)
            state = (
                after if self.active is outer else [np.where(self.active, new, old) for new, old in zip(after, state)]
            )

    def _barrier(self, op: Instruction) -> list[Any]:
        arrived = self.active.any(1, keepdims=True)
        if np.any(arrived & ~self.active):
            self.fail(op, arrived & ~self.active, "only some threads of a block reach this barrier")
        self.phases = self.phases + arrived
        return []

    def _wait_for_producer(self, op: Instruction) -> list[Any]:
        self.has_waited = self.has_waited | self.active
        return []

    def _release_dependents(self, op: Instruction) -> list[Any]:
        too_soon = self.active & ~self.has_waited
        if np.any(too_soon) and not op.attrs["before_wait"]:
            self.fail(op, too_soon, "this releases the next kernel while the previous one may still be running")
        return []

    def _across_wave(self, op: Instruction, *operands: Lanes) -> list[Lanes]:
        if self.active.shape[1] > 1:
            lanes = self.active.reshape(-1, self.wave)
            if np.any(lanes.any(1) != lanes.all(1)):
                self.fail(op, ~self.active, f"only some lanes of a wave reach {op.name}")
        shape = max(len(operand) for operand in operands), self.shape[1]
        spread = [expanded(operand, shape).reshape(-1, self.wave) for operand in operands]
        made = _WAVE_MODELS[op.name](op, *spread)
        results = made if isinstance(made, list) else [made]
        return [expanded(result, spread[0].shape).reshape(shape) for result in results]

    def _check_overflow(self, op: Instruction, overflowed: Lanes) -> list[Any]:
        if np.any(overflowed & self.active):
            message = (
                f"this index overflowed {op.attrs['dtype']} while it was computed: widen it first with .to(fly.i64)"
            )
            self.fail(op, overflowed & self.active, message)
        return []

    def _shared(self, op: Instruction) -> Pointer:
        start = op.attrs["offset"]
        size = op.attrs["bytes"]
        blocks = np.broadcast_to(self.active.any(1), self.shape[0])
        self.written.reshape(self.shape[0], -1)[blocks, start : start + size] = False
        return Pointer("shared memory", self.shared, start, size, self.shared_races, self.shared_bytes, self.written)

    def positions(self, op: Instruction, pointer: Pointer, offset: Lanes, enabled: Lanes) -> tuple[Lanes, Lanes]:
        """Checks an access. Returns the threads that make it, and where in the pointer's data each goes."""
        size = op.attrs["bytes"]
        is_load = op.name in _READS
        verb = "reads" if is_load else "writes"
        offset = (arithmetic.signed(offset) if op.attrs["signed"] else offset).astype(np.int64) + op.attrs["constant"]
        bad = enabled & ((offset < 0) | (offset > pointer.size - size) | ((offset + pointer.start) & size - 1 != 0))
        if np.any(bad):
            first = np.broadcast_to(offset, bad.shape)[bad][0]
            problem = "misaligned" if 0 <= first <= pointer.size - size else f"outside its {pointer.size} bytes"
            self.fail(op, bad, f"this {verb} {size} bytes at byte {first} of {pointer.name}, which is {problem}")
        positions = offset + pointer.start
        if pointer.block_stride:
            positions = positions + np.arange(self.shape[0])[:, None] * pointer.block_stride
        uniform = is_load and not pointer.races and not pointer.block_stride
        enabled = np.broadcast_to(
            enabled, np.broadcast_shapes(enabled.shape, positions.shape) if uniform else self.shape
        )
        positions = chosen(positions, enabled)
        if self.units and pointer.block_stride:
            self.units.check_access(op, positions, size, is_load, enabled)
            self.units.note_threads_access(positions, size)
        if pointer.races:
            writer = None if is_load else op.attrs["site"] if op.name == "fly.store" else _ANY_ATOMIC
            threads = chosen(np.arange(self.shape[1])[None], enabled)
            phases = chosen(self.phases, enabled)
            if other := pointer.races.check(positions, size, threads, phases, writer):
                self.fail(
                    op,
                    enabled,
                    f"a race: this {verb} {pointer.name} that another thread {other} since the last barrier",
                )
        if pointer.written is not None:
            flags = pointer.written.reshape(-1, size)
            if op.name != "fly.store" and not np.all(known := flags[positions // size].all(1)):
                self.fail(op, scattered(~known, enabled), "this reads shared memory that nothing has written")
            flags[positions // size] = True
        return enabled, positions

    def _load(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes) -> list[Lanes]:
        enabled, positions = self.positions(op, pointer, offset, self.active & mask)
        return [scattered(word, enabled) for word in pointer.read(positions, op.attrs["bytes"]).T]

    def _load_matrices(self, op: Instruction, pointer: Pointer, offset: Lanes) -> list[Lanes]:
        return self._across_wave(op, *self._load(op, pointer, offset, np.ones((1, 1), bool)))

    def _store(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *words: Lanes) -> list[Any]:
        enabled, positions = self.positions(op, pointer, offset, self.active & mask)
        pointer.write(positions, op.attrs["bytes"], np.stack([chosen(word, enabled) for word in words], 1))
        return []

    def _atomic(self, op: Instruction, pointer: Pointer, offset: Lanes, mask: Lanes, *operands: Lanes) -> list[Lanes]:
        enabled, positions = self.positions(op, pointer, offset, self.active & mask)
        values = list(map(functools.partial(chosen, enabled=enabled), operands))
        if op.attrs["bytes"] > values[0].itemsize:  # a vector, each word of which is updated on its own
            positions = np.concatenate([positions + 4 * n for n in range(len(values))])
            values = [np.concatenate(values)]
        found = memory.update(op, pointer, positions, values)
        return [scattered(found, enabled) for _ in op.results]
