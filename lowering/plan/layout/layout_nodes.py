"""The things that get a layout, and the tiles that pass between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.layouts import Layout, Shape
from flydsl.lowering.plan.layout.layout_rules import Rules, space
from flydsl.lowering.rewrite import ring_ops


@dataclass(eq=False)
class Node:
    """An op, or one of the tiles that an `if` or a loop carries."""

    op: Op
    shape: Shape  # of the space that its layout covers
    inputs: list[Value]
    outputs: list[Value]
    depth: int  # of the loops around it
    layout: Layout | None = None

    @property
    def is_carried(self) -> bool:
        return bool(self.op.block_fields)

    def demands(self, rules: Rules, layout: Layout) -> tuple[Layout | None, ...]:
        """What it would want of each input."""
        return (layout, layout) if self.is_carried else rules.operands(self.op, layout)


class Graph:
    def __init__(self, program: Program, rematerialised: frozenset[Value]) -> None:
        self.nodes = [node for node in _nodes(program.body, 0) if rematerialised.isdisjoint(node.outputs)]
        self.producers = {value: node for node in self.nodes for value in node.outputs}
        self.consumers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                self.consumers[value].append(node)


def _nodes(block: Block, depth: int) -> Iterator[Node]:
    for op in block.ops:
        if isinstance(op, ops.If):
            for result, then, otherwise in zip(op.results, op.then.yields, op.otherwise.yields):
                if result.shape:
                    yield Node(op, result.shape, [then, otherwise], [result], depth)
        elif isinstance(op, ops.Loop):
            for initial, argument, passed, result in op.carried:
                if result.shape:
                    yield Node(op, result.shape, [initial, passed], [result, argument], depth + 1)
        elif space(op) and not isinstance(op, ring_ops.Prefetch):  # whose indices are rematerialised, if it is made
            yield Node(op, space(op), op.operands, op.results, depth)
        for inner in op.blocks:
            yield from _nodes(inner, depth + isinstance(op, ops.Loop))
