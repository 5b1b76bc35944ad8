"""Reads per-thread MLIR into plain instructions."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from flydsl.errors import Location
from flydsl.lowering.emit.builder import new_context

# A value for every thread: [blocks, threads], with size 1 along an axis where it is known not to vary.
Lanes = NDArray[Any]

_TYPES = {"i1": np.bool_, "i32": np.uint32, "i64": np.uint64, "f32": np.float32}


@dataclass
class Instruction:
    name: str
    operands: list[int]
    results: list[int]
    types: list[Any]  # of the results; None for a pointer
    attrs: dict[str, Any]
    location: Location
    regions: list[Region]
    last_uses: list[int] = field(default_factory=list)


@dataclass
class Region:
    arguments: list[int]
    instructions: list[Instruction]
    yields: list[int]

    def walk(self) -> list[Instruction]:
        return [i for outer in self.instructions for i in (outer, *(i for r in outer.regions for i in r.walk()))]

    def uses(self) -> set[int]:
        return {*self.yields, *(number for instruction in self.instructions for number in _uses(instruction))}


def _uses(instruction: Instruction) -> set[int]:
    return set(instruction.operands).union(*(region.uses() for region in instruction.regions))


def read(mlir: str) -> Region:
    """The kernel's body."""
    with new_context():
        module = ir.Module.parse(mlir)
        function = module.body.operations[0].regions[0].blocks[0].operations[0]
        return _region(function.regions[0].blocks[0], defaultdict(itertools.count().__next__))


def _region(block: Any, numbers: dict[Any, int]) -> Region:
    *body, terminator = (_instruction(op.operation, numbers) for op in block.operations)
    unseen = {number for instruction in body for number in instruction.results} - set(terminator.operands)
    for instruction in reversed(body):
        instruction.last_uses = list(unseen & {*_uses(instruction), *instruction.results})
        unseen.difference_update(instruction.last_uses)
    return Region([numbers[argument] for argument in block.arguments], body, terminator.operands)


def _instruction(op: Any, numbers: dict[Any, int]) -> Instruction:
    """The bindings end an iteration with a C++ exception, which is slow, so their lists are indexed instead."""
    name, where, results = op.name, op.location, _listed(op.results)
    attributes = {each.name: each.attr for each in _listed(op.attributes)}
    attrs = {key: attribute.value for key, attribute in attributes.items() if hasattr(attribute, "value")}
    types = [_TYPES.get(str(result.type)) for result in results]
    if name == "arith.constant":
        attrs["value"] = _constant(attributes["value"], types[0])
    return Instruction(
        name,
        [numbers[value] for value in _listed(op.operands)],
        [numbers[value] for value in results],
        types,
        attrs,
        Location(where.filename, where.start_line, where.start_col, where.end_col),
        [_region(region.blocks[0], numbers) for region in _listed(op.regions)],
    )


def _listed(items: Any) -> list[Any]:
    return [items[index] for index in range(len(items))]


def _constant(attribute: Any, kind: Any) -> Lanes:
    if kind is np.float32 and str(attribute).startswith("0x"):  # a NaN's payload survives only in the text
        return np.full((1, 1), int(str(attribute).split()[0], 16), np.uint32).view(np.float32)
    return np.full((1, 1), attribute.value).astype(kind)


def chosen(values: Lanes, enabled: Lanes) -> Lanes:
    found: Lanes = np.broadcast_to(values, enabled.shape)[enabled]
    return found


def scattered(values: Lanes, enabled: Lanes) -> Lanes:
    """The reverse of `chosen`, with zeros for the other threads."""
    if len(values) == enabled.size:
        return np.ascontiguousarray(values).reshape(enabled.shape)
    spread = np.zeros(enabled.shape, values.dtype)
    spread[enabled] = values
    return spread
