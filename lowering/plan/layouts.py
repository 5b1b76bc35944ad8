"""Gives every op the layout in which it runs.

Tiles that are mere functions of coordinates and scalars, such as indices and masks, are *free*: they have no layout,
and are evaluated wherever they are wanted. So are staged tiles, which any thread can read from shared memory.
For the rest, a layout is seeded at the op with the strongest claim and
flooded through its neighbours, until every op has one. Where neighbours end up disagreeing, the emitter converts.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from flydsl.errors import CompileError
from flydsl.ir import Op, Program, Value
from flydsl.layouts import Factor, Layout, Shape, divide, fit
from flydsl.lowering.analysis.accesses import shape_of
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.plan.access_layouts import best_vector, plain_layout, preferred_layout, tolerates
from flydsl.lowering.plan.dots import Plan
from flydsl.lowering.target import Target
from flydsl.verifier import ACCESSES, ELEMENTWISE, REARRANGEMENTS

SCALAR = Layout(())
_MAX_FREE_DEPTH = 48  # free tiles are evaluated by recursion
_FEW_REGISTERS = 32  # a thread may hold this many replicated elements to save a conversion
_MAX_REGISTERS = 4096
_WIDE_ACCESS_CLAIM = 4


@dataclass(eq=False)
class _Node:
    """An op, or one of the values that an `if` or a loop carries."""

    op: Op
    shape: Shape  # of the space that its layout covers
    inputs: list[Value]
    outputs: list[Value]
    layout: Layout | None = None


class Layouts:
    def __init__(self, program: Program, target: Target, threads: int, dots: Mapping[Op, Plan]) -> None:
        self.target, self.threads, self.dots = target, threads, dots
        self.probe = Probe("vector_atomics" in target.features)
        self.free: dict[Value, int] = {}  # with the depth of each expression
        self.carried: dict[Value, Layout] = defaultdict(lambda: SCALAR)
        self.spaces: dict[Op, list[Layout]] = defaultdict(lambda: [SCALAR])  # an op runs once in each
        nodes = [node for op in program.body.walk() for node in self._nodes(op)]
        self._producers = {value: node for node in nodes for value in node.outputs}
        self._consumers: dict[Value, list[_Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self._consumers[value].append(node)
        self._repeatable = self._find_repeatable(nodes)
        self._assign(nodes)
        self._record(nodes)

    def wanted(self, op: Op, layout: Layout) -> list[Layout | None]:
        """The layout that an op wants for each operand. None if no layout would save it from moving the elements."""
        if op.name == "dot":
            return list(self.dots[op].inputs)
        if op.name in REARRANGEMENTS:
            return [self._rearranged(op, layout, forward=False)]
        if op.name == "pack":
            return [_whole_last_axis(layout, op.operands[0].shape)]
        if op.name in ("with_layout", "reduce", "scan"):
            return [layout]
        return [layout.project(value.shape) for value in op.operands]

    def given(self, op: Op, layout: Layout) -> Layout:
        """The layout of its result."""
        if op.name == "reduce":
            return layout.replace(op.attrs["axis"], ())
        return _whole_last_axis(layout, op.result.shape) if op.name == "unpack" else layout

    def _nodes(self, op: Op) -> list[_Node]:
        if op.name == "if":
            carried = zip(op.results, *(arm.yields for arm in op.blocks))
            return [_Node(op, result.shape, inputs, [result]) for result, *inputs in carried if result.shape]
        if op.name == "loop":
            slots = zip(op.results, op.blocks[0].arguments[1:], op.operands[1:], op.blocks[0].yields)
            return [_Node(op, out.shape, [first, last], [out, arg]) for out, arg, first, last in slots if out.shape]
        if op.name == "staged":
            self.free[op.result] = 1
            return []
        if op.name == "prefetch":  # it is made only for tiles whose indices are free
            return []
        tiles = [value for value in op.operands if value.shape]
        if op.name in ELEMENTWISE | REARRANGEMENTS | {"iota"} and op.result.shape:
            depth = 1 + max((self.free.get(value, _MAX_FREE_DEPTH) for value in tiles), default=0)
            if depth <= _MAX_FREE_DEPTH:
                self.free[op.result] = depth
                return []
        shape = op.operands[0].shape if op.name in ("reduce", "unpack") else shape_of(op)
        return [_Node(op, shape, op.operands, op.results)] if shape else []

    def _assign(self, nodes: list[_Node]) -> None:
        for node in nodes:
            if node.op.name == "dot":
                node.layout = self.dots[node.op].result
            elif node.op.name == "copy":
                node.layout = node.op.attrs["tile"].copy_layout(self.threads)
            elif node.op.name == "with_layout":
                node.layout = node.op.attrs["layout"]
                if not node.op.attrs["layout"].suits(self.threads, self.target.wave):
                    raise CompileError(
                        f"the layout {node.layout} does not suit {self.threads} threads in waves of "
                        f"{self.target.wave}: its thread factors must be distinct digits of a thread's number, and "
                        "powers of two within a wave",
                        node.op.location,
                    )
        for node in sorted((node for node in nodes if node.layout), key=lambda node: node.op.name == "dot"):
            self._flood(node)

        def claim(node: _Node) -> tuple[int, int]:
            width = best_vector(self.probe, node.op)[0] if node.op.name in ACCESSES else 0
            # What is stacked or joined from a few wide accesses follows them, although it is larger.
            return -math.prod(node.shape) * (_WIDE_ACCESS_CLAIM if width > 1 else 1), -width

        for node in sorted((node for node in nodes if not node.layout), key=claim):
            if node.layout is None:
                is_access = node.op.name in ACCESSES
                node.layout = (
                    preferred_layout(self.probe, node.op, self.threads)
                    if is_access
                    else plain_layout(node.shape, self.threads)
                )
                self._flood(node)

    def _flood(self, seed: _Node) -> None:
        queue = deque([seed])

        def offer(node: _Node, layout: Layout | None) -> None:
            if layout is not None and self._accepts(node, layout):
                node.layout = layout
                queue.append(node)

        while queue:
            node = queue.popleft()
            assert node.layout is not None
            held = self.given(node.op, node.layout)
            for value in node.outputs:
                for consumer in self._consumers[value]:
                    if consumer.layout is None and not self._defers(value, consumer):
                        offer(consumer, self._from_input(consumer, value, held))
            for value, layout in self._demands(node, node.layout):
                producer = self._producers.get(value)
                # Computing a large tile many times over in replicas is worse than converting it.
                fair = 2 * math.prod(value.shape) / self.threads
                if (
                    producer
                    and layout
                    and not producer.layout
                    and math.prod(layout.registers) <= max(_FEW_REGISTERS, fair)
                ):
                    offer(producer, self._from_output(producer, layout))

    def _defers(self, value: Value, consumer: _Node) -> bool:
        """A small tile that can be made again in any layout leaves the choice to one that cannot."""
        rivals = (
            v for v in consumer.inputs if v.shape == value.shape and v not in self.free and v not in self._repeatable
        )
        return value in self._repeatable and math.prod(value.shape) <= self.threads and any(True for _ in rivals)

    def _demands(self, node: _Node, layout: Layout) -> list[tuple[Value, Layout | None]]:
        return list(zip(node.inputs, [layout] * 2 if node.op.blocks else self.wanted(node.op, layout)))

    def _accepts(self, node: _Node, layout: Layout) -> bool:
        return node.op.name not in ACCESSES or tolerates(self.probe, node.op, layout, self.threads, self.target.wave)

    def _from_input(self, node: _Node, value: Value, layout: Layout) -> Layout | None:
        if node.op.name in REARRANGEMENTS:
            return self._rearranged(node.op, layout, forward=True)
        if node.op.name == "pack":
            return layout.replace(len(value.shape) - 1, ())
        return layout if value.shape == node.shape else None

    def _from_output(self, node: _Node, layout: Layout) -> Layout | None:
        if node.op.name == "unpack":
            return layout.replace(len(node.shape) - 1, ())
        return None if node.op.name == "reduce" else layout

    def _rearranged(self, op: Op, layout: Layout, forward: bool) -> Layout | None:
        old, new = (op.operands[0].shape, op.result.shape)[:: 1 if forward else -1]
        if op.name == "permute":
            order = op.attrs["order"]
            return layout.permute(order if forward else [order.index(axis) for axis in range(len(order))])
        if op.name == "reshape":
            reshaped = layout.reshape(old, new)
            return reshaped if reshaped and reshaped.suits(self.threads, self.target.wave) else None
        axis, step = op.attrs["axis"], abs(op.attrs["step"])
        factors = layout.axes[axis]
        if forward:
            factors = (divide(factors, step) or ((), factors))[1]
        elif new[axis] > step * old[axis]:  # a small part of a tile should not dictate the layout of the whole
            return None
        return layout.replace(axis, fit(factors if forward else (Factor(step), *factors), new[axis]))

    def _find_repeatable(self, nodes: list[_Node]) -> dict[Value, int]:
        """Loads, and what little is computed from them."""
        repeatable: dict[Value, int] = {}
        for node in nodes:
            if node.op.name in ELEMENTWISE | {"load", "accessible", "reshape", "permute"}:
                depths = [repeatable.get(v, math.inf) for v in node.inputs if v.shape and v not in self.free]
                if max(depths, default=0) < 8:
                    repeatable[node.op.result] = 1 + int(max(depths, default=0))
        return repeatable

    def _record(self, nodes: list[_Node]) -> None:
        """What is small and repeatable is made in each layout that its users want, instead of being converted."""
        demands: dict[Value, dict[Layout | None, None]] = defaultdict(dict)
        carried_last = sorted(nodes, key=lambda node: bool(node.op.blocks))
        for node in reversed(carried_last):
            assert node.layout is not None
            if (held := math.prod(self.given(node.op, node.layout).registers)) > _MAX_REGISTERS:
                raise CompileError(
                    f"a tile of shape {node.shape} needs {held} registers in each of {self.threads} threads, and the "
                    f"limit is {_MAX_REGISTERS}: use more threads, or loop over smaller tiles",
                    node.op.location,
                )
            layouts = [node.layout]
            if node.op.blocks:
                self.carried.update(dict.fromkeys(node.outputs, node.layout))
            else:
                asked = list(demands[node.outputs[0]]) if node.outputs and node.outputs[0] in self._repeatable else []
                small = [a for a in asked if a and math.prod(a.registers) <= _FEW_REGISTERS and self._accepts(node, a)]
                layouts = self.spaces[node.op] = small if small and small == asked else layouts
            for layout in layouts:
                for value, wanted in self._demands(node, layout):
                    demands[value][wanted] = None


def _whole_last_axis(layout: Layout, shape: Shape) -> Layout:
    return layout.replace(len(shape) - 1, [Factor(shape[-1])])
