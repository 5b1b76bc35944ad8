"""Chooses, by cost, which work on vectors is repeated in replicas and which is spread over the threads.

Flooding gives a vector the layout in which it broadcasts against a matrix without moving. Each thread then works out
every element that its part of the matrix meets: 16, say, where its fair share is one. That is right for a scale that is
merely loaded, and wrong for a long formula, which is better computed once in a *compact* layout, and then moved.

Each op of one shape may keep its layout or take the compact one, and neighbours that choose differently pay for a move.
The cheapest choice for all of them together is a minimum cut of a graph.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flydsl.ir import Value, ops
from flydsl.layouts import Layout, Shape
from flydsl.lowering.plan.accesses import Coalescing, plain_layout
from flydsl.lowering.plan.layout.layout_nodes import Graph, Node
from flydsl.lowering.plan.layout.layout_rules import Rules
from flydsl.lowering.plan.layout.moves import Held, Request, WithinWave, plan_move

# Costs, in the time that a thread takes for one simple instruction.
_ACCESS = 8
_SLOW_ARITHMETIC = 4
_SHUFFLE = 4
_THROUGH_SHARED = 48
_ITERATIONS = 8  # that a loop is taken to have

_KEPT = "kept"
_COMPACT = "compact"

_Choices = tuple[Layout, Layout]  # if the node keeps its layout, and if it takes the compact one


class _Edge(NamedTuple):
    value: Value
    producer: Node
    consumer: Node
    position: int  # among the consumer's inputs


def compact_vectors(graph: Graph, rules: Rules, coalescing: Coalescing) -> list[Node]:
    """Changes the layouts of some nodes, and returns those."""
    by_shape: dict[Shape, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if _is_free_to_choose(node):
            by_shape[_squeezed(node.shape)].append(node)
    chooser = _Chooser(graph, rules, coalescing)
    return [node for shape, nodes in by_shape.items() if shape for node in chooser.compact(shape, nodes)]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1)


def _is_free_to_choose(node: Node) -> bool:
    match op := node.op:
        case ops.Reshape():
            return _squeezed(op.x.shape) == _squeezed(op.shape)
        case ops.Reduce():
            return len(_squeezed(node.shape)) == 1
    return node.is_carried or isinstance(op, ops.Elementwise | ops.Access)


def _held(node: Node) -> Layout:
    assert node.layout is not None
    return node.layout


def _registers(layout: Layout) -> int:
    return math.prod(layout.registers)


class _Chooser:
    def __init__(self, graph: Graph, rules: Rules, coalescing: Coalescing) -> None:
        self._graph = graph
        self._rules = rules
        self._coalescing = coalescing
        self._move_costs: dict[tuple[Shape, Layout, Layout], int] = {}

    def compact(self, shape: Shape, nodes: list[Node]) -> Iterator[Node]:
        for layout in self._compact_layouts(shape):
            options = ((node, layout.reshape(shape, node.shape)) for node in nodes)
            choices = {node: (_held(node), each) for node, each in options if each and self._suits(node, each)}
            if self._most_saved(choices) > _THROUGH_SHARED:
                for node in self._cut(choices):
                    node.layout = choices[node][1]
                    yield node

    def _compact_layouts(self, shape: Shape) -> list[Layout]:
        """Those in which reductions leave their results, which saves a move, and then the plain one."""
        found = []
        for node in self._graph.nodes:
            if isinstance(node.op, ops.Reduce) and _squeezed(node.op.result.shape) == shape:
                found.append(self._rules.result(node.op, _held(node)).reshape(node.op.result.shape, shape))
        return [layout for layout in dict.fromkeys([*found, plain_layout(shape, self._rules.threads)]) if layout]

    def _suits(self, node: Node, layout: Layout) -> bool:
        return not isinstance(node.op, ops.Access) or self._coalescing.tolerates(node.op, layout)

    def _most_saved(self, choices: Mapping[Node, _Choices]) -> int:
        repeating = (node for node, (kept, compact) in choices.items() if _registers(kept) > _registers(compact))
        return sum(self._work(node, choices[node][0]) - self._work(node, choices[node][1]) for node in repeating)

    def _work(self, node: Node, layout: Layout) -> int:
        count = _registers(layout)
        match op := node.op:
            case ops.Access():
                count = self._coalescing.instructions(op, layout) * _ACCESS
            case ops.Reduce():
                threads = layout.axes[op.axis]
                count += sum(_SHUFFLE * (factor.size - 1).bit_length() for factor in threads if factor.stride)
                count += _THROUGH_SHARED * any(f.stride * f.size > self._rules.wave for f in threads)
            case ops.Execute() | ops.Unary(kind="sqrt") | ops.Binary(kind="div" | "floordiv" | "mod"):
                count *= _SLOW_ARITHMETIC
            case ops.Reshape():
                count = 0
        return int(count * _ITERATIONS**node.depth)

    def _move(self, edge: _Edge, producer_layout: Layout, consumer_layout: Layout) -> int:
        rules = self._rules
        held = rules.result(edge.producer.op, producer_layout)
        wanted = edge.consumer.demands(rules, consumer_layout)[edge.position]
        if wanted is None or wanted == held:
            return 0
        shape = edge.value.shape
        key = shape, held, wanted
        if key not in self._move_costs:
            request = Request(edge.value.dtype, Held(shape, held), Held(shape, wanted))
            route = plan_move(request, rules.threads, rules.target).route
            if isinstance(route, WithinWave):
                self._move_costs[key] = sum(map(len, route.choices)) * (_SHUFFLE if route.shuffles else 1)
            else:
                self._move_costs[key] = _THROUGH_SHARED + _registers(held) + _registers(wanted)
        return int(self._move_costs[key] * _ITERATIONS ** min(edge.producer.depth, edge.consumer.depth))

    def _edges(self, choices: Mapping[Node, _Choices]) -> Iterator[_Edge]:
        for consumer in self._graph.nodes:
            for position, value in enumerate(consumer.inputs):
                producer = self._graph.producers.get(value)
                if producer and producer is not consumer and (producer in choices or consumer in choices):
                    yield _Edge(value, producer, consumer, position)

    def _cut(self, choices: Mapping[Node, _Choices]) -> list[Node]:
        """The nodes that are better compact. An arc's capacity is paid if its tail is kept and its head is not."""
        import networkx  # which takes long to import, and few kernels get here

        surcharge = {node: self._work(node, both[1]) - self._work(node, both[0]) for node, both in choices.items()}
        arcs: dict[tuple[Node | str, Node | str], int] = defaultdict(int)
        for edge in self._edges(choices):
            sources, destinations = (choices.get(node) or [_held(node)] * 2 for node in (edge.producer, edge.consumer))
            (neither, consumer_only), (producer_only, both) = (
                [self._move(edge, source, destination) for destination in destinations] for source in sources
            )
            if edge.producer in choices:
                surcharge[edge.producer] += producer_only - neither
            if edge.consumer in choices:
                surcharge[edge.consumer] += both - producer_only
            arcs[edge.producer, edge.consumer] += max(consumer_only + producer_only - neither - both, 0)
        for node, cost in surcharge.items():
            arcs[(_KEPT, node) if cost > 0 else (node, _COMPACT)] += abs(cost)
        network = networkx.DiGraph()
        network.add_nodes_from([_KEPT, _COMPACT])
        network.add_edges_from((*ends, {"capacity": capacity}) for ends, capacity in arcs.items() if capacity)
        _, (_, compact) = networkx.minimum_cut(network, _KEPT, _COMPACT)  # this side is as small as can be
        return [node for node, (kept, layout) in choices.items() if node in compact and kept != layout]
