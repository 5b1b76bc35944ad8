"""Arranges each staged tile so that its readers meet no bank conflicts, and gives it to the copy engine if it can."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flydsl.ir import Program, Value
from flydsl.lowering.analysis.accesses import buffer_of, indices_of, written_buffers
from flydsl.lowering.analysis.banks import cycles
from flydsl.lowering.analysis.coordinates import numeric_coordinates, source_coordinates
from flydsl.lowering.plan.layouts import Layouts
from flydsl.lowering.plan.rings import Arrangement, Ring, StagedTile
from flydsl.lowering.thread.program import TensorMap

_BANK_BITS = (6, 5, 4)  # of a byte's address; the lower ones must stay, or 16-byte vectors would come apart
_MAX_READERS = 8  # that are considered for one tile
_COPY_CYCLES = 8  # of bank conflicts, worth paying where the engine's copy spares the loop its barrier

Cost = Callable[[Arrangement], float]


def arrange(program: Program, rings: Sequence[Ring], layouts: Layouts) -> tuple[TensorMap, ...]:
    """Returns the tensor maps that the kernel takes."""
    if not rings:
        return ()
    target, readers, written = layouts.target, _readers(layouts), written_buffers(program.body)
    copies = [op for op in program.body.walk() if op.name == "copy"]
    maps: list[TensorMap] = []
    for tile in (tile for ring in rings for tile in ring.tiles):
        cost = functools.partial(_cost, readers[tile][:_MAX_READERS], target.wave)
        if not tile.fixed:
            tile.arrangement = _swizzled(tile, cost)
        indices = [index for op in copies if op.attrs["tile"] is tile for index in indices_of(op)]
        # The engine does not see this kernel's own stores in order, and one thread must know where the tile starts.
        steady = buffer_of(tile.load).aliases not in written and all(v in layouts.free for v in indices if v.shape)
        affordable = cost(tile.arrangement) + _COPY_CYCLES * tile.ring.is_whole
        for option in _hardware_arrangements(tile) if steady and "tma" in target.features else ():
            if cost(option) <= affordable and (plan := target.module("tensor_copies").plan(tile, option)):
                maps += [plan.map] * (plan.map not in maps)
                tile.arrangement, tile.tensor_copy = option, (plan, len(program.slots) + maps.index(plan.map))
                break
    return tuple(maps)


def _cost(readers: Sequence[Sequence[Any]], wave: int, arrangement: Arrangement) -> float:
    offsets = (arrangement.offset(np.broadcast_arrays(*coordinates)) for coordinates in readers)
    return sum(cycles(each, arrangement.bits, wave) for each in offsets)


def _swizzled(tile: StagedTile, cost: Cost) -> Arrangement:
    best = tile.arrangement
    for target in _BANK_BITS:
        pairs = [(source, target) for source in range(7, (tile.bytes - 1).bit_length())]
        best = min([best, *(dataclasses.replace(best, swizzle=(*best.swizzle, pair)) for pair in pairs)], key=cost)
    return best


def _hardware_arrangements(tile: StagedTile) -> list[Arrangement]:
    if tile.fixed:
        return [tile.arrangement]
    orders = [tile.arrangement, *(tile.in_panels() or ())[:1]]
    return [order.with_rows(width) for order in orders for width in (16, 128, 64, 32)]


def _readers(layouts: Layouts) -> dict[StagedTile, list[list[Any]]]:
    """For each tile and each time that it is read, the coordinates that the lanes of the first wave ask for."""

    @functools.cache
    def reads_staged(value: Value) -> bool:
        op = value.op
        return value in layouts.free and op is not None and (op.name == "staged" or any(map(reads_staged, op.operands)))

    def follow(value: Value, coordinates: list[Any], seen: set[Value]) -> Iterator[tuple[StagedTile, list[Any]]]:
        if value.op and value not in seen and reads_staged(value):
            seen.add(value)
            if value.op.name == "staged":
                yield value.op.attrs["tile"], coordinates
            for operand in value.op.operands:
                yield from follow(operand, source_coordinates(value.op, operand, coordinates), seen)

    found = defaultdict(list)
    for op, spaces in layouts.spaces.items():
        for value, layout in zip(op.operands, layouts.wanted(op, spaces[0])):
            if layout is not None and reads_staged(value):
                lanes = np.arange(layouts.target.wave).reshape(-1, *[1] * len(value.shape))
                for tile, coordinates in follow(value, numeric_coordinates(layout, lanes), set()):
                    found[tile].append([lanes * 0 + coordinate for coordinate in coordinates])
    return found
