"""Reads per-thread MLIR into plain instructions."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from flydsl.errors import Location
from flydsl.lowering.thread.dialects import context_for

# A value for every thread: [blocks, threads], with size 1 along an axis where it is known not to vary.
Lanes = NDArray[Any]

# The accesses, by what they do to the memory that their first operand names.
READS = ("fly.load", "fly.atomic_load", "nv.copy", "nv.ldmatrix", "amd.buffer_load_lds", "amd.ds_read_b64_tr_b16")
STORES = ("fly.store", "fly.atomic_store", "nv.stmatrix")
WRITES = (*STORES, "fly.atomic")
ATOMICS = ("fly.atomic", "fly.atomic_load", "fly.atomic_store")

_TYPES = {"i1": np.bool_, "i32": np.uint32, "i64": np.uint64, "f32": np.float32, "f64": np.float64}


@dataclass(eq=False)
class Instruction:
    name: str
    operands: list[int]
    results: list[int]
    types: list[Any]  # of the results; None for a pointer
    attrs: dict[str, Any]
    location: Location
    regions: list[Region]
    last_uses: list[int] = field(default_factory=list)
    region: Region = field(init=False, repr=False)  # that it is in

    def __post_init__(self) -> None:
        for region in self.regions:
            region.owner = self


@dataclass(eq=False)
class Region:
    arguments: list[int]
    instructions: list[Instruction]
    yields: list[int]
    owner: Instruction | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.fill(self.instructions)

    def fill(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions
        for instruction in instructions:
            instruction.region = self

    def insert(self, index: int, instruction: Instruction) -> None:
        self.fill([*self.instructions[:index], instruction, *self.instructions[index:]])

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for region in instruction.regions:
                yield from region.walk()


def _uses(instruction: Instruction) -> list[int]:
    inner = [number for region in instruction.regions for each in region.instructions for number in _uses(each)]
    return [*instruction.operands, *inner, *(number for region in instruction.regions for number in region.yields)]


def read(mlir: str) -> Region:
    """The kernel's body."""
    with context_for():
        module = ir.Module.parse(mlir)
        function = module.body.operations[0].regions[0].blocks[0].operations[0]
        return _Reader().region(function.regions[0].blocks[0])


class _Reader:
    """Each call into the bindings is slow, so types, attributes and locations are decoded once each."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
        self.type = functools.cache(lambda kind: _TYPES.get(str(kind)))
        self.value = functools.cache(lambda attribute: getattr(attribute, "value", None))
        self.where: Any = None
        self.location = Location("", 0)

    def region(self, block: Any) -> Region:
        *body, terminator = (self.instruction(op.operation) for op in block.operations)
        unseen = {number for instruction in body for number in instruction.results} - set(terminator.operands)
        for instruction in reversed(body):
            used = _uses(instruction) if instruction.regions else instruction.operands
            instruction.last_uses = list(unseen.intersection(used + instruction.results))
            unseen.difference_update(instruction.last_uses)
        return Region([self.numbers[argument] for argument in _listed(block.arguments)], body, terminator.operands)

    def instruction(self, op: Any) -> Instruction:
        name = op.name
        where = op.location
        results = _listed(op.results)
        numbers = self.numbers
        if self.where is None or where != self.where:
            self.where = where
            self.location = Location(where.filename, where.start_line, where.start_col, where.end_col)
        types = [self.type(result.type) for result in results]
        attrs: dict[str, Any] = {}
        if name == "arith.constant":
            attrs = {"value": _constant(op.attributes["value"], types[0])}
        elif name.startswith("arith.cmp") or not name.startswith("arith."):  # the others have only flags
            attrs = {each.name: self.value(each.attr) for each in _listed(op.attributes)}
        regions = [self.region(each.blocks[0]) for each in _listed(op.regions)] if name.startswith("scf.") else []
        operands = [numbers[value] for value in _listed(op.operands)]
        return Instruction(name, operands, [numbers[value] for value in results], types, attrs, self.location, regions)


def _listed(items: Any) -> list[Any]:
    """The bindings end an iteration with a C++ exception, which is slow, so their lists are indexed instead."""
    return [items[index] for index in range(len(items))]


def _constant(attribute: Any, kind: Any) -> Lanes:
    if np.issubdtype(kind, np.floating) and str(attribute).startswith("0x"):  # only the text keeps a NaN's payload
        bits = np.full((1, 1), int(str(attribute).split()[0], 16), f"u{np.dtype(kind).itemsize}")
        number: Lanes = bits.view(kind)
        return number
    return np.full((1, 1), attribute.value).astype(kind)


def expanded(values: Lanes, shape: tuple[int, ...]) -> Lanes:
    return values if values.shape == shape else np.broadcast_to(values, shape)  # which is slow even when it is idle


def chosen(values: Lanes, enabled: Lanes) -> Lanes:
    found: Lanes = expanded(values, enabled.shape)[enabled]
    return found


def scattered(values: Lanes, enabled: Lanes) -> Lanes:
    """The reverse of `chosen`, with zeros for the other threads."""
    if len(values) == enabled.size:
        return np.ascontiguousarray(values).reshape(enabled.shape)
    spread = np.zeros(enabled.shape, values.dtype)
    spread[enabled] = values
    return spread
