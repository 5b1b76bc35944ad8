"""Lays out each staged tile so that its readers meet no bank conflicts, and gives it to the copy engine if it can."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flydsl.ir import Program, ops
from flydsl.lowering.analysis import banks
from flydsl.lowering.analysis.coordinates import first_threads, numeric_coordinates
from flydsl.lowering.analysis.dataflow import all_blocks, written_buffers
from flydsl.lowering.analysis.masks import small_parts
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.layout.layouts import Layouts
from flydsl.lowering.plan.layout.staged_reads import Coordinates, StagedReads
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import TensorMap

_BANK_BITS = (6, 5, 4)  # of a byte's address; the lower ones must stay, or 16-byte vectors would come apart
_HALF_VECTOR_BIT = 3
_ROUNDS = 2
_MAX_READERS = 8  # that are considered for one tile
_LARGE_BYTES = 4096  # the threads copy a smaller tile about as well as the engine
_BARRIER_CYCLES = 8  # of bank conflicts, worth paying where the engine's copy spares the loop its barrier


@dataclass(frozen=True)
class EngineCopy:
    map: TensorMap
    method: object  # whatever else the vendor's copy engine needs in order to emit it


CopyPlanner = Callable[[StagedTile, SharedLayout], EngineCopy | None]


@dataclass(frozen=True)
class Storage:
    layout: SharedLayout
    engine_copy: EngineCopy | None  # None if the threads copy it
    is_read_by_threads: bool
    is_read_by_matrix_unit: bool
    advice: str  # on why the copy engine cannot take it
    conflicts: float  # the cycles of its slowest access by threads, over those that the access would take with none


def plan_storage(
    program: Program, setting: Setting, dots: Mapping[ops.Dot, DotPlan], layouts: Layouts, engine: CopyPlanner | None
) -> dict[StagedTile, Storage]:
    if not setting.rings:
        return {}
    sources = _Sources(layouts)
    readers = sources.readers(setting.target.wave)
    read_by_threads = sources.read_by_threads(program, dots)
    read_by_unit = {tile for plan in dots.values() if plan.bypasses_threads for tile in plan.shared}
    dictated = {tile: layout for plan in dots.values() for tile, layout in plan.shared.items()}
    unsuitable = _not_for_engine(program, layouts)
    storage = {}
    for ring in setting.rings:
        for tile in ring.tiles:
            traffic = _traffic(tile, readers[tile], setting)
            cost = traffic.cost
            layout = dictated.get(tile) or _swizzled(tile, traffic)
            copy = None
            advice = ""
            if engine and tile not in unsuitable:
                affordable = cost(layout) + (_BARRIER_CYCLES if ring.is_whole or ring.has_producer else 0)
                options = [layout] if tile in dictated else _engine_layouts(tile)
                for option in options:
                    if cost(option) <= affordable and (copy := engine(tile, option)):
                        layout = option
                        break
                if not copy and tile.bytes >= _LARGE_BYTES and not any(engine(tile, each) for each in options):
                    advice = _advice(tile)
            conflicts = traffic.conflicts(layout)
            storage[tile] = Storage(layout, copy, tile in read_by_threads, tile in read_by_unit, advice, conflicts)
    return storage


def _advice(tile: StagedTile) -> str:
    if small_parts(tile.load.mask) is None:
        remedy = "make it of comparisons on the rows alone and on the columns alone, or apply it after the load"
        return f"its mask keeps the copy engine from this load: {remedy}"
    return "the copy engine cannot make this load: it takes a few boxes, each with ranges of up to 256 and aligned rows"


def _not_for_engine(program: Program, layouts: Layouts) -> set[StagedTile]:
    """The engine does not see this kernel's own stores in order, and one thread must know where the tile starts."""
    written = written_buffers(program.body)
    found = set()
    for copy in program.body.find(ring_ops.Copy):
        is_gathered = any(index.shape and index not in layouts.rematerialised for index in copy.indices)
        if is_gathered or copy.buffer.aliases in written or copy.memory.choice:  # a map is of one tensor
            found.add(copy.tile)
    return found


class _Traffic(NamedTuple):
    """What the lanes of the first wave ask of a tile."""

    target: Target
    reads: Sequence[Coordinates]
    writes: Sequence[Coordinates]  # only of a turned tile: others are written in order, which suits any swizzle

    def costs(self, layout: SharedLayout) -> Iterator[banks.Cost]:
        for model, accesses in ((banks.reading_stage, self.reads), (banks.writing, self.writes)):
            for coordinates in accesses:
                yield model(layout.offset(np.broadcast_arrays(*coordinates)), layout.bits, self.target)

    def cost(self, layout: SharedLayout) -> float:
        return sum(each.total for each in self.costs(layout))

    def conflicts(self, layout: SharedLayout) -> float:
        return max((each.cycles / each.ideal_cycles for each in self.costs(layout)), default=1)


def _traffic(tile: StagedTile, readers: Sequence[Coordinates], setting: Setting) -> _Traffic:
    lanes = first_threads(setting.target.wave, len(tile.shape))
    writes = [] if tile.turned_axis is None else [numeric_coordinates(tile.copy_layout(setting.threads), lanes)]
    return _Traffic(setting.target, readers[:_MAX_READERS], [[lanes * 0 + along for along in each] for each in writes])


def _swizzled(tile: StagedTile, traffic: _Traffic) -> SharedLayout:
    row_bit = (4 * traffic.target.read_banks.number).bit_length() - 1  # the first that does not choose the bank
    targets = [*_BANK_BITS, *range(_BANK_BITS[0] + 1, row_bit), *([_HALF_VECTOR_BIT] if traffic.writes else [])]
    sources = range(row_bit, (tile.bytes - 1).bit_length())
    # Where a phase's lanes are not neighbours, the best flip of one bit depends on those of the others.
    rounds = _ROUNDS if traffic.target.read_banks.partners else 1
    return min((_descend(order, targets * rounds, sources, traffic) for order in tile.orders()), key=traffic.cost)


def _descend(best: SharedLayout, targets: Sequence[int], sources: range, traffic: _Traffic) -> SharedLayout:
    """Chooses, for one bit of the bank after another, the bit of the row that should flip it."""
    for turn, target in enumerate(targets):
        if target in targets[:turn] and traffic.conflicts(best) == 1:
            break
        others = [flip for flip in best.swizzle if flip[1] != target]
        swizzles = [tuple(others), *((*others, (source, target)) for source in sources)]
        options = [dataclasses.replace(best, swizzle=swizzle) for swizzle in swizzles]
        best = min([best, *options], key=traffic.cost)
    return best


def _engine_layouts(tile: StagedTile) -> list[SharedLayout]:
    orders = [tile.as_in_memory()]
    if panels := tile.in_panels():
        orders.append(panels.layout)
    return [order.with_rows(width) for order in orders for width in (16, 128, 64, 32)]


class _Sources:
    """Who reads each staged tile."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._reads = StagedReads(layouts.rematerialised)

    def read_by_threads(self, program: Program, dots: Mapping[ops.Dot, DotPlan]) -> frozenset[StagedTile]:
        held = [value for block in all_blocks(program.body) for value in block.yields]
        for op in program.body.walk():
            if isinstance(op, ops.Dot) and dots[op].bypasses_threads:
                held += [value for value, layout in zip(op.operands, dots[op].inputs) if layout is not None]
            elif self._layouts.rematerialised.isdisjoint(op.results) and not isinstance(op, ring_ops.Blank):
                held += op.operands
        return frozenset().union(*map(self._reads.tiles_of, held))

    def readers(self, wave: int) -> dict[StagedTile, list[Coordinates]]:
        """For each tile and each time that it is read, the coordinates that the lanes of the first wave ask for."""
        found: dict[StagedTile, list[Coordinates]] = defaultdict(list)
        for op, (first, *_) in self._layouts.placements.items():
            for value, layout in zip(op.operands, first.operands):
                if layout is not None and self._reads.tiles_of(value):
                    lanes = first_threads(wave, len(value.shape))
                    for tile, coordinates in self._reads.follow(value, numeric_coordinates(layout, lanes), set()):
                        found[tile].append([lanes * 0 + coordinate for coordinate in coordinates])
        return found
