"""Decides where to wait for the dots that run beside the threads, and where a consumer is done with a stage.

Such a dot is *finished* only when its result is first needed, so whatever the author writes in between overlaps it.
Dots finish in the order in which they began.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks, count_uses, uses
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layout.conversions import Conversions, Site
from flydsl.lowering.plan.layout.layouts import Layouts
from flydsl.lowering.plan.layout.staged_reads import StagedReads
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.ring_ops import ReadStaged


class Finish(NamedTuple):
    dots: tuple[ops.Dot, ...]
    pending: int  # how many later ones go on running
    follows_work: bool  # that is meant to overlap them


@dataclass(frozen=True)
class Overlaps:
    finishes: Mapping[Site, Finish]  # these come before their site, and then the releases
    releases: Mapping[Site, Sequence[ReadStaged]]
    continued: frozenset[ops.Dot]  # another dot adds to their sums while they are still in the unit
    released_late: frozenset[ReadStaged]  # in the next iteration, as a dot runs on into that


def plan_overlaps(
    program: Program, dots: Mapping[ops.Dot, DotPlan], layouts: Layouts, conversions: Conversions
) -> Overlaps:
    rings = [op.ring for op in program.body.find(ring_ops.OpenRing)]
    planner = _Planner(program, dots, conversions)
    for block in all_blocks(program.body):
        overlapped = [dot for ring in rings if ring.loop.body is block for dot in ring.overlapped]
        in_place = [dot for dot in overlapped if layouts.of_carried(dot.start) == dots[dot].result]
        planner.finish_dots(block, in_place)
        if any(ring.has_producer for ring in rings):
            planner.release_stages(block, layouts)
    return Overlaps(planner.finishes, dict(planner.releases), frozenset(planner.continued), frozenset(planner.late))


class _Planner:
    def __init__(self, program: Program, dots: Mapping[ops.Dot, DotPlan], conversions: Conversions) -> None:
        self._dots = dots
        self._conversions = conversions
        self._uses = count_uses(program.body)
        self._links: set[Value] = set()  # that take sums from one dot to the next
        self._finished_at: dict[ops.Dot, Site] = {}
        self.continued: set[ops.Dot] = set()
        self.finishes: dict[Site, Finish] = {}
        self.releases: dict[Site, list[ReadStaged]] = defaultdict(list)
        self.late: set[ReadStaged] = set()
        for dot in dots:
            self._link(dot)

    def _is_asynchronous(self, op: Op) -> bool:
        return isinstance(op, ops.Dot) and self._dots[op].accumulator is not None

    def _link(self, dot: ops.Dot) -> None:
        """Finds the dot whose sums this one starts from, with nothing in between but transposing them twice."""
        path = [dot.start]
        while isinstance(step := path[-1].op, ops.Permute) and self._moves_nothing(step):
            path.append(step.x)
        earlier = path[-1].op
        if not isinstance(earlier, ops.Dot) or not self._is_asynchronous(dot):
            return
        is_private = all(self._uses[value] == 1 and value.block is dot.result.block for value in path)
        is_converted = any(each.value is dot.start for each in self._conversions.before.get(dot, ()))
        if is_private and not is_converted and self._dots[earlier].accumulator == self._dots[dot].accumulator:
            self._links.update(path)
            self.continued.add(earlier)

    def _moves_nothing(self, op: Op) -> bool:
        return all(move.costs_nothing for move in self._conversions.moves_within(op))

    def finish_dots(self, block: Block, running_on: Sequence[ops.Dot]) -> None:
        """Those that are `running_on` are left to the end of the loop's next iteration."""
        running: list[ops.Dot] = []
        overlapping: set[ops.Dot] = set()  # some arithmetic

        def finish(site: Site, needed: Sequence[ops.Dot]) -> None:
            count = max((running.index(dot) + 1 for dot in needed if dot not in running_on), default=0)
            if count:
                finished = tuple(dot for dot in running[:count] if dot not in running_on)
                self.finishes[site] = Finish(finished, len(running) - count, running[count - 1] in overlapping)
                self._finished_at.update(dict.fromkeys(finished, site))
                del running[:count]

        for op in block.ops:
            wanted = set(_reads(op)) - self._links
            finish(op, running if self._needs_idle_unit(op) else [dot for dot in running if dot.result in wanted])
            if isinstance(op, ops.Dot) and self._is_asynchronous(op):
                running.append(op)
            elif isinstance(op, ops.Reduce | ops.Execute):
                overlapping.update(running)
        finish(block, running)

    def _needs_idle_unit(self, op: Op) -> bool:
        if isinstance(op, ops.Dot):
            return not self._is_asynchronous(op)
        inner = (each for block in op.blocks for each in block.walk())
        return isinstance(op, ops.Loop | ring_ops.Commit) or any(isinstance(each, ops.Dot | ops.Loop) for each in inner)

    def release_stages(self, block: Block, layouts: Layouts) -> None:
        staged = StagedReads(layouts.rematerialised)
        sites: list[Site] = [*block.ops, block]
        # For each tile that the block reads, the index of the first site that is after all its uses.
        free_from = {op: index + 1 for index, op in enumerate(block.ops) if isinstance(op, ReadStaged)}
        for index, op in enumerate(block.ops):
            if not layouts.rematerialised.isdisjoint(op.results):
                continue
            reads = {read for value in _reads(op) for read in staged.reads_of(value) if read in free_from}
            end = index + 1
            if isinstance(op, ops.Dot) and op in self._finished_at:
                end = sites.index(self._finished_at[op])
            elif self._is_asynchronous(op):
                self.late |= reads
            free_from.update((read, max(free_from[read], end)) for read in reads)
        yielded = {read for value in block.yields for read in staged.reads_of(value)}
        for read, index in free_from.items():
            self.releases[block if read in yielded or read in self.late else sites[index]].append(read)


def _reads(op: Op) -> Iterator[Value]:
    yield from op.operands
    for block in op.blocks:
        yield from uses(block)
