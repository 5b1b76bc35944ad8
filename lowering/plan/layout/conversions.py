"""Finds every place where a tile must move between threads or registers, and plans each move.

An operand is converted where it is first wanted in another layout, and that serves the rest of the block. What a loop
would convert in every iteration is converted before it.
"""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.layouts import Factor, Factors, Layout, extent, fit
from flydsl.lowering.analysis.lanes import lane_factors, wave_factors
from flydsl.lowering.plan.layout.layouts import Layouts, Placement
from flydsl.lowering.plan.layout.moves import Held, Move, Request, plan_move
from flydsl.lowering.plan.layout.scatter import plan_scatter
from flydsl.lowering.plan.layout.totals import gather_totals
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.target import Target

_MAX_GATHERED = 16  # partial results that one thread collects from the waves, if lanes can share the work

Site = Op | Block  # a block stands for its end, where it yields


class Conversion(NamedTuple):
    value: Value
    move: Move
    is_hoisted: bool  # out of the loop that is its site

    @property
    def layout(self) -> Layout:
        return self.move.request.result.layout


@dataclass(frozen=True)
class Conversions:
    before: Mapping[Site, Sequence[Conversion]]
    within: Mapping[Op, Mapping[Layout, Sequence[Move]]]  # the moves that are part of an op, for each of its runs

    def moves_before(self, site: Site) -> list[Move]:
        return [conversion.move for conversion in self.before.get(site, ())]

    def moves_within(self, op: Op) -> list[Move]:
        return [move for moves in self.within.get(op, {}).values() for move in moves]


def plan_conversions(program: Program, layouts: Layouts, threads: int, target: Target) -> Conversions:
    planner = _Planner(layouts, threads, target)
    planner.visit(program.body, results=[])
    return Conversions(MappingProxyType(dict(planner.before)), MappingProxyType(dict(planner.within)))


class _Planner:
    def __init__(self, layouts: Layouts, threads: int, target: Target) -> None:
        self._layouts = layouts
        self._threads = threads
        self._target = target
        self._wave = target.wave
        self._made: dict[Value, list[Layout]] = {}  # the layouts in which each tile so far is computed
        self._converted: ChainMap[tuple[Value, Layout], None] = ChainMap()  # in the enclosing blocks
        self.before: dict[Site, list[Conversion]] = defaultdict(list)
        self.within: dict[Op, dict[Layout, list[Move]]] = defaultdict(dict)

    def visit(self, block: Block, results: Sequence[Value]) -> None:
        self._converted = self._converted.new_child()
        self._define_carried(block.arguments)
        for op in block.ops:
            if isinstance(op, ops.Loop):
                self._hoist(op)
                self._carry(op, op.initial, op.results)
            if op.block_fields:
                for inner in op.blocks:
                    self.visit(inner, op.results)
                self._define_carried(op.results)
            elif self._layouts.rematerialised.isdisjoint(op.results) and not isinstance(op, ring_ops.Prefetch):
                self._run(op)
        self._carry(block, block.yields, results)
        self._converted = self._converted.parents

    def _define_carried(self, values: Sequence[Value]) -> None:
        self._made.update((value, [self._layouts.of_carried(value)]) for value in values if value.shape)

    def _carry(self, site: Site, values: Sequence[Value], results: Sequence[Value]) -> None:
        for value, result in zip(values, results):
            self._want(site, value, self._layouts.of_carried(result))

    def _hoist(self, loop: ops.Loop) -> None:
        for op in loop.body.walk():
            if not isinstance(op, ops.Rearrangement):
                for placement in self._layouts.placements.get(op, ()):
                    for value, layout in zip(op.operands, placement.operands):
                        self._want(loop, value, layout, is_hoisted=True)

    def _want(self, site: Site, value: Value, layout: Layout | None, is_hoisted: bool = False) -> None:
        made = self._made.get(value)
        if layout is None or made is None or layout in made or (value, layout) in self._converted:
            return
        request = Request(value.dtype, Held(value.shape, made[0]), Held(value.shape, layout))
        self.before[site].append(Conversion(value, plan_move(request, self._threads, self._target), is_hoisted))
        self._converted[value, layout] = None

    def _run(self, op: Op) -> None:
        placements = self._layouts.of(op)
        for placement in placements:
            if not isinstance(op, ops.Rearrangement):  # which moves its operand in any case
                for value, layout in zip(op.operands, placement.operands):
                    self._want(op, value, layout)
            if moves := [plan_move(request, self._threads, self._target) for request in self._requests(op, placement)]:
                self.within[op][placement.layout] = moves
        self._made.update((value, [each.result for each in placements]) for value in op.results if value.shape)

    def _requests(self, op: Op, placement: Placement) -> Iterator[Request]:
        layout = placement.layout
        match op:
            case ops.Rearrangement() if op.x in self._made:
                (wanted,) = placement.operands
                source = wanted if wanted and wanted in self._made[op.x] else self._made[op.x][0]
                yield Request(op.x.dtype, Held(op.x.shape, source), Held(op.result.shape, layout), op)
            case ops.Atomic(returns_old=True):  # only the first replica makes the update
                held = Held(op.shape, layout)
                yield Request(op.dtype, held, held, is_replicated=False)
            case ops.Reduce():
                yield from self._gather_partial_results(op, plan_scatter(op, layout, self._target).layout)
            case ops.Combining():
                yield from gather_totals(op, layout, self._threads, self._wave)

    def _gather_partial_results(self, op: ops.Reduce, layout: Layout) -> Iterator[Request]:
        """Each wave has reduced its part of a row. One wave must see all the parts."""
        waves = wave_factors(layout.axes[op.axis], self._wave)
        if not waves:
            return
        shape = (*op.x.shape[: op.axis], extent(waves), *op.x.shape[op.axis + 1 :])
        partial = layout.replace(op.axis, waves)
        helpers: Factors = ()  # lanes that hold replicas, and can each take some of the parts
        if extent(waves) * math.prod(partial.registers) > _MAX_GATHERED:
            helpers = lane_factors(partial.replicas(self._threads), self._wave)
        takes_one_instruction = helpers == (Factor(self._wave, 1),) and op.x.dtype.is_integer
        gathered = partial.replace(op.axis, helpers if takes_one_instruction else fit(helpers, extent(waves)))
        yield Request(op.x.dtype, Held(shape, partial), Held(shape, gathered))
