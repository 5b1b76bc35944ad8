"""The schedule: every decision that the planning passes make about one kernel. The emitter only reads it."""

from __future__ import annotations

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from flydsl.errors import Location
from flydsl.ir import Buffer, Op, Program, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.staged_tiles import CopiedTile, StagedTile
from flydsl.lowering.plan.accesses import AccessPlan
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layout.conversions import Conversions
from flydsl.lowering.plan.layout.layouts import Layouts
from flydsl.lowering.plan.producers import ProducerPlan
from flydsl.lowering.plan.shared.clusters import Cluster
from flydsl.lowering.plan.shared.engine_stores import EngineStore
from flydsl.lowering.plan.shared.overlaps import Overlaps
from flydsl.lowering.plan.shared.shared_memory import Barriers, Owner, SharedMemory
from flydsl.lowering.plan.shared.storage import Storage
from flydsl.lowering.rewrite.ring_ops import Ring, Share
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import TensorMap


@dataclass(frozen=True)
class Schedule:
    program: Program  # as rewritten
    target: Target
    threads: int  # the author's, without a producer's
    rings: Mapping[ops.Loop, Ring]
    dots: Mapping[ops.Dot, DotPlan]
    layouts: Layouts
    storage: Mapping[StagedTile, Storage]
    conversions: Conversions
    accesses: Mapping[tuple[ops.Access, Layout], AccessPlan]
    overlaps: Overlaps
    engine_stores: Mapping[ops.Store, EngineStore]
    producer: ProducerPlan | None
    cluster: Cluster
    shared_memory: SharedMemory

    @property
    def overlaps_neighbours(self) -> bool:
        """Whether it may be launched before the previous kernel has finished, and the next one before it has."""
        return "dependent_launch" in self.target.features

    @property
    def tensor_maps(self) -> tuple[TensorMap, ...]:
        """They are the kernel's last parameters."""
        loads = (each.engine_copy.map for each in self.storage.values() if each.engine_copy)
        stores = (each.copy.map for each in self.engine_stores.values())
        return tuple(dict.fromkeys([*loads, *stores]))

    def ring_of(self, tile: StagedTile) -> Ring:
        return next(ring for ring in self.rings.values() if tile in ring.tiles)

    def __str__(self) -> str:
        """By line of source. It leaves out the layouts that merely follow from those shown."""
        by_line: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for location, decision in self._decisions():
            by_line[location.file, location.line][decision] += 1
        heading = f"{self.threads} threads, {self.shared_memory.size:,} bytes shared"
        lines = [f"{self.program.name} for {self.target.name}: {heading}"]
        for (file, line), decisions in by_line.items():
            lines.append(f"  {os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}")
            lines += [f"    {count:4} × {decision}" for decision, count in decisions.items()]
        if self.shared_memory.allocations:
            lines.append("  shared memory")
        places = (
            f"    bytes {each.offset:,} to {each.end:,}: {_purpose(owner)}, line {each.location.line}"
            for owner, each in self.shared_memory.allocations.items()
        )
        return "\n".join([*lines, *dict.fromkeys(places), ""])

    def _decisions(self) -> Iterator[tuple[Location, str]]:
        for op in self.program.body.walk():
            moves = [*self.conversions.moves_before(op), *self.conversions.moves_within(op)]
            moves += [move for block in op.blocks for move in self.conversions.moves_before(block)]
            yield from ((op.location, decision) for decision in self._about(op))
            yield from ((op.location, str(move)) for move in moves if not move.costs_nothing)
            if isinstance(op, ops.Loop) and op in self.rings:
                yield from ((tile.load.location, self._about_staged(tile)) for tile in self.rings[op].tiles)

    def _about(self, op: Op) -> Iterator[str]:
        if isinstance(op, ops.Loop) and op in self.rings:
            ring = self.rings[op]
            overlap = ", and its products run on into the next iteration" if ring.overlapped else ""
            yield f"{ring.summary}{overlap}"
        if isinstance(op, Share):
            yield f"copies {op.tile} to shared memory"
        if op.block_fields:
            tiles = (value for value in op.results if value.shape)
            yield from (f"carries {value.type} in '{self.layouts.of_carried(value)}'" for value in tiles)
        for placement in self.layouts.placements.get(op, ()):
            if isinstance(op, ops.Dot):
                yield f"dot by {self.dots[op].description}, into {op.result.type} in '{placement.layout}'"
            elif isinstance(op, ops.Access):
                engine = ", by the copy engine" if op in self.engine_stores else ""
                yield f"{op.name} {op.dtype}{list(op.shape)} of {op.buffer.name} in '{placement.layout}'{engine}"
            elif isinstance(op, ops.Reduce | ops.Combining):
                types = ", ".join(str(value.type) for value in op.operands if value.shape)
                yield f"{op.name} axis {op.axis} of {types} in '{placement.layout}'"

    def _about_staged(self, tile: StagedTile) -> str:
        storage = self.storage[tile]
        copier = "the copy engine" if storage.engine_copy else "the threads"
        if tile in self.cluster.tiles:
            copier += f", for {self.cluster.blocks} blocks at once"
        return f"stages {tile.dtype}{list(tile.shape)} of {tile} by {copier}, as {storage.layout}"


def _purpose(owner: Owner) -> str:
    if isinstance(owner, Buffer):
        return owner.name
    if isinstance(owner, Barriers):
        return "a ring's barriers"
    if isinstance(owner, CopiedTile):
        return "a dot's operand"
    if isinstance(owner, ops.Store):
        return "a store"
    return "a ring" if isinstance(owner, Ring) else "a change of layout"
