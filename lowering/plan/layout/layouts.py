"""Gives every op the layout in which it runs.

Tiles that are mere functions of coordinates and scalars, such as indices and masks, have no layout. They are
*rematerialised*: evaluated wherever they are wanted. So are staged tiles, which any thread can read from shared memory.

For the rest, a layout is seeded at the op with the strongest claim and flooded through its neighbours, until every op
has one. `compaction` then weighs the work that replicas repeat. Where neighbours end up disagreeing, `conversions`
moves the tile.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from flydsl.errors import CompileError
from flydsl.ir import Op, Program, Value, ops
from flydsl.layouts import Layout
from flydsl.lowering.plan.accesses import Coalescing, plain_layout
from flydsl.lowering.plan.layout.compaction import compact_vectors
from flydsl.lowering.plan.layout.layout_nodes import Graph, Node
from flydsl.lowering.plan.layout.layout_rules import Rules
from flydsl.lowering.plan.layout.staged_reads import StagedReads
from flydsl.lowering.rewrite import ring_ops

SCALAR = Layout(())
_MAX_REMATERIALISED_DEPTH = 48  # such tiles are evaluated by recursion
_MAX_REPEATED_DEPTH = 8
_FEW_REGISTERS = 32  # a thread may hold this many replicated elements to save a conversion
_FEW_LOADS = 8  # and may make this many loads to save one
_MAX_HELD = 4096  # elements of one tile in a thread
_WIDE_ACCESS_CLAIM = 4  # how many times its size such an access counts for, in choosing a seed


class Placement(NamedTuple):
    """One run of an op."""

    layout: Layout
    operands: tuple[Layout | None, ...]  # None for one that it takes as it finds it
    result: Layout


@dataclass(frozen=True)
class Layouts:
    rematerialised: frozenset[Value]
    placements: Mapping[Op, tuple[Placement, ...]]  # of the ops on tiles. Most run once
    carried: Mapping[Value, Layout]  # the tiles that go into and out of the blocks of an `if` or a loop

    def of(self, op: Op) -> tuple[Placement, ...]:
        if op in self.placements:
            return self.placements[op]
        everywhere = tuple(Layout(((),) * len(value.shape)) for value in op.operands)
        return (Placement(SCALAR, everywhere, SCALAR),)

    def elements_held(self, op: Op) -> int:
        """By one thread, of the op's result in all its runs."""
        return sum(math.prod(placement.result.registers) for placement in self.of(op))

    def of_carried(self, value: Value) -> Layout:
        return self.carried.get(value, SCALAR)


def infer_layouts(program: Program, rules: Rules, coalescing: Coalescing) -> Layouts:
    rematerialised = _rematerialised(program)
    inference = _Inference(Graph(program, rematerialised), rematerialised, rules, coalescing)
    inference.assign()
    return inference.collect()


def _rematerialised(program: Program) -> frozenset[Value]:
    depths: dict[Value, int] = {}
    for op in program.body.walk():
        if isinstance(op, ring_ops.ReadStaged):
            depths[op.result] = 1
        elif isinstance(op, ops.Elementwise | ops.Rearrangement | ops.Iota) and op.result.shape:
            below = (depths.get(value, _MAX_REMATERIALISED_DEPTH) for value in op.operands if value.shape)
            depth = 1 + max(below, default=0)
            if depth <= _MAX_REMATERIALISED_DEPTH:
                depths[op.result] = depth
    return frozenset(depths)


class _Inference:
    def __init__(self, graph: Graph, rematerialised: frozenset[Value], rules: Rules, coalescing: Coalescing):
        self._graph = graph
        self._nodes = graph.nodes
        self._rematerialised = rematerialised
        self._rules = rules
        self._coalescing = coalescing
        self._threads = rules.threads
        self._staged = StagedReads(rematerialised)
        self._repeatable = self._find_repeatable()

    def _find_repeatable(self) -> set[Value]:
        """Loads, and what little is computed from them, can be made again in another layout."""
        depths: dict[Value, int] = {}
        for node in self._nodes:
            if isinstance(node.op, ops.Elementwise | ops.Load | ops.Accessible | ops.Reshape | ops.Permute):
                held = (value for value in node.inputs if value.shape and value not in self._rematerialised)
                depth = max((depths.get(value, _MAX_REPEATED_DEPTH) for value in held), default=0)
                if depth < _MAX_REPEATED_DEPTH:
                    depths[node.op.result] = depth + 1
        return set(depths)

    def assign(self) -> None:
        for node in self._nodes:
            node.layout = self._dictated(node.op)
        dictated = [node for node in self._nodes if node.layout]
        for node in sorted(dictated, key=lambda node: isinstance(node.op, ops.Dot)):
            self._flood(node)
        for node in sorted((node for node in self._nodes if not node.layout), key=self._claim, reverse=True):
            if node.layout:
                continue
            if isinstance(node.op, ops.Access):
                node.layout = self._coalescing.preferred_layout(node.op)
            elif self._reads_stage(node):
                node.layout = self._staged.layout_for(node.op, node.inputs, node.shape, self._threads)
            else:
                node.layout = plain_layout(node.shape, self._threads)
            self._flood(node)
        for node in compact_vectors(self._graph, self._rules, self._coalescing):
            self._repeatable.difference_update(node.outputs)

    def _reads_stage(self, node: Node) -> bool:
        return any(value.shape == node.shape and self._staged.tiles_of(value) for value in node.inputs)

    def _dictated(self, op: Op) -> Layout | None:
        match op:
            case ops.Dot():
                return self._rules.dots[op].result
            case ring_ops.Copy():
                return op.tile.copy_layout(self._threads)
            case ops.WithLayout() if op.layout.suits(self._threads, self._rules.wave):
                return op.layout
            case ops.WithLayout():
                raise CompileError(
                    f"the layout {op.layout} does not suit {self._threads} threads in waves of {self._rules.wave}: "
                    "its thread factors must be distinct digits of a thread's number, and powers of two within a wave",
                    op.location,
                )
        return None

    def _claim(self, node: Node) -> tuple[int, int]:
        """What is stacked or joined from a few wide accesses follows them, although it is larger."""
        width = self._coalescing.best_vector(node.op).width if isinstance(node.op, ops.Access) else 0
        weight = _WIDE_ACCESS_CLAIM if width > 1 or self._reads_stage(node) else 1
        return math.prod(node.shape) * weight, width

    def _flood(self, seed: Node) -> None:
        queue = deque([seed])
        while queue:
            for neighbour, layout in self._offers(queue.popleft()):
                if layout is not None and self._accepts(neighbour, layout):
                    neighbour.layout = layout
                    queue.append(neighbour)

    def _offers(self, node: Node) -> Iterator[tuple[Node, Layout | None]]:
        """For each neighbour that has no layout yet, the one that would need no conversion."""
        assert node.layout is not None
        held = self._rules.result(node.op, node.layout)
        for value in node.outputs:
            for consumer in self._graph.consumers[value]:
                if consumer.layout is None and not self._defers(value, consumer):
                    yield consumer, held if consumer.is_carried else self._rules.from_operand(consumer.op, value, held)
        for value, layout in zip(node.inputs, node.demands(self._rules, node.layout)):
            producer = self._graph.producers.get(value)
            if producer and not producer.layout and layout and self._is_economical(value, layout):
                yield producer, self._rules.from_result(producer.op, layout)

    def _is_economical(self, value: Value, layout: Layout) -> bool:
        """Computing a large tile many times over in replicas is worse than converting it.

        Reading it from shared memory is not, as a conversion would end by doing just that.
        """
        op = value.op
        while isinstance(op, ops.Reshape | ops.Permute):
            op = op.x.op
        if isinstance(op, ops.Load) and op.buffer.space == "shared":
            return True
        fair_share = math.prod(value.shape) / self._threads
        return math.prod(layout.registers) <= max(_FEW_REGISTERS, 2 * fair_share)

    def _defers(self, value: Value, consumer: Node) -> bool:
        """A small tile that can be made again in any layout leaves the choice to one that cannot."""
        if value not in self._repeatable or math.prod(value.shape) > self._threads:
            return False
        peers = (other for other in consumer.inputs if other.shape == value.shape)
        return any(other not in self._rematerialised and other not in self._repeatable for other in peers)

    def _accepts(self, node: Node, layout: Layout) -> bool:
        return not isinstance(node.op, ops.Access) or self._coalescing.tolerates(node.op, layout)

    def collect(self) -> Layouts:
        """Goes from users to what they use, so that each op knows in which layouts its result is wanted."""
        wanted: dict[Value, dict[Layout | None, None]] = defaultdict(dict)  # ordered sets
        placements = {}
        carried = {}
        carried_last = sorted(self._nodes, key=lambda node: node.is_carried)
        for node in reversed(carried_last):
            assert node.layout is not None
            self._check_registers(node, node.layout)
            runs = tuple(
                Placement(layout, node.demands(self._rules, layout), self._rules.result(node.op, layout))
                for layout in self._repeats(node, wanted) or [node.layout]
            )
            if node.is_carried:
                carried.update(dict.fromkeys(node.outputs, node.layout))
            else:
                placements[node.op] = runs
            for run in runs:
                for value, layout in zip(node.inputs, run.operands):
                    wanted[value][layout] = None
        return Layouts(self._rematerialised, MappingProxyType(placements), MappingProxyType(carried))

    def _repeats(self, node: Node, wanted: Mapping[Value, Mapping[Layout | None, None]]) -> list[Layout]:
        """What is small and repeatable is made in each layout that its users want, instead of being converted."""
        if not node.outputs or node.outputs[0] not in self._repeatable:
            return []
        asked = list(wanted[node.outputs[0]])
        small = [each for each in asked if each and math.prod(each.registers) <= _FEW_REGISTERS]
        if small != asked or not all(self._accepts(node, each) for each in small):
            return []
        return [each for each in small if not self._takes_many_loads(node.op, each)] or small

    def _takes_many_loads(self, op: Op, layout: Layout) -> bool:
        """As a strided vector does. Each has an address and a check of its own, so a conversion costs less."""
        if not isinstance(op, ops.Load) or op.buffer.space != "global":
            return False
        return self._coalescing.instructions(op, layout) > _FEW_LOADS

    def _check_registers(self, node: Node, layout: Layout) -> None:
        held = math.prod(self._rules.result(node.op, layout).registers)
        if held > _MAX_HELD:
            raise CompileError(
                f"a tile of shape {node.shape} needs {held} registers in each of {self._threads} threads, and the "
                f"limit is {_MAX_HELD}: use more threads, or loop over smaller tiles",
                node.op.location,
            )
