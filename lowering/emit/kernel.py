"""Walks the tile IR, and hands each op to its emitter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.errors import CompileError
from flydsl.ir import Block, Op, Value
from flydsl.layouts import Layout
from flydsl.lowering.analysis.accesses import indices_of, shape_of, view_parts
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.emit import control, elementwise, matrix, memory, moves, reductions
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.emit.rings import RingEmitter
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layouts import SCALAR, Layouts
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, symbol
from flydsl.verifier import ACCESSES, ELEMENTWISE, REARRANGEMENTS, STAGING


class KernelEmitter:
    def __init__(self, context: Context, layouts: Layouts, parameters: Sequence[Reg]) -> None:
        self.context, self.layouts, self.parameters = context, layouts, parameters
        self.builder = context.builder
        self.defined: dict[Value, list[Fragment]] = {}
        self.views: dict[Value, memory.View] = {}
        self.rings = RingEmitter(self)

    def define(self, value: Value, fragment: Fragment) -> None:
        self.defined.setdefault(value, []).append(fragment)

    def define_scalar(self, value: Value, element: Element) -> None:
        self.define(value, Fragment(value.dtype, (), SCALAR, array([element], ())))

    def scalar(self, value: Value) -> Any:
        return self.defined[value][0].elements[()]

    def fragment(self, value: Value, layout: Layout) -> Fragment:
        """A value in a given layout: as it was made, evaluated there if it is free, or else converted."""
        for made in self.defined.get(value, ()):
            if made.layout == layout:
                return made
        key = "fragment", value, layout
        if key not in self.builder.known:
            if value in self.layouts.free:
                elements = self.evaluate(value, self.context.coordinates(layout))
                made = Fragment(value.dtype, value.shape, layout, np.broadcast_to(elements, layout.registers))
            else:
                made = moves.convert(self.context, self.defined[value][0], layout)
            self.builder.known[key] = made
        found: Fragment = self.builder.known[key]
        return found

    def evaluate(self, value: Value, coordinates: Sequence[Any]) -> Elements:
        """A free tile's elements at symbolic coordinates."""
        if not value.shape:
            return self.defined[value][0].elements
        grid = [c if isinstance(c, np.ndarray) else array([Affine() + c], ()) for c in coordinates]
        key, op = ("free", value, *((c.shape, *c.flat) for c in grid)), value.op
        assert op is not None
        if key not in self.builder.known:
            operands = [self.evaluate(v, source_coordinates(op, v, grid)) for v in op.operands]
            if op.name == "staged":
                self.builder.known[key] = self.rings.read(op, grid)
            elif op.name in ELEMENTWISE:
                self.builder.known[key] = elementwise.apply(self.context, op, operands)
            else:
                self.builder.known[key] = grid[0] if op.name == "iota" else operands[0]
        found: Elements = self.builder.known[key]
        return found

    def convert_invariants(self, body: Block) -> None:
        """Converts, ahead of a loop, the tiles from outside that it wants in another layout."""
        for op in body.walk():
            if op in self.layouts.spaces and op.name not in REARRANGEMENTS:
                for layout in self.layouts.spaces[op]:
                    for value, wanted in zip(op.operands, self.layouts.wanted(op, layout)):
                        if value in self.defined and wanted is not None:
                            self.fragment(value, wanted)

    def emit_block(self, block: Block) -> None:
        for op in block.ops:
            self.builder.at(op.location)
            try:
                self._emit(op)
            except CompileError as error:
                error.location = error.location or op.location
                raise

    def _emit(self, op: Op) -> None:
        if op.name == "if":
            control.emit_if(self, op)
        elif op.name == "loop":
            control.emit_loop(self, op)
        elif op.name == "assume":
            control.assume(self, op.operands[0], True)
        elif op.name == "release_dependents":
            if "dependent_launch" in self.context.target.features:
                if op.attrs["publish"]:
                    self.builder.create("fly.fence", scope="device")
                    self.builder.create("gpu.barrier")
                self.context.ordering.release(op.attrs["before_wait"])
        elif op.name in STAGING or op.name == "staged":
            getattr(self.rings, op.name)(op)
        elif op.name == "view":
            self.views[op.result] = self._view(op)
        elif not op.operands and op.name != "iota":
            self.define_scalar(op.result, self._leaf(op))
        elif not op.results or op.result not in self.layouts.free:
            for layout in self.layouts.spaces.get(op, [SCALAR]):
                is_access = op.name in ACCESSES or op.name == "accessible"
                if made := self._access(op, layout) if is_access else self._compute(op, layout):
                    self.define(op.result, made)

    def _leaf(self, op: Op) -> Element:
        attrs = op.attrs
        if op.name == "constant":
            return self.context.scalars.constant(attrs["value"], op.result.dtype)
        if op.name == "parameter":
            reg: Reg = self.parameters[attrs["slot"]]
            if op.result.dtype is dtypes.bool:
                return reg.compare("ne", 0)
            return reg if reg.type == "f32" else symbol(reg, attrs["limits"][0], attrs["limits"][1], attrs["divisor"])
        least = int(op.name == "num_blocks")
        most = self.context.target.max_grid[attrs["axis"]] - 1 + least
        return symbol(self.builder.pure(f"fly.{op.name}", [], "i32", axis=attrs["axis"]), least, most)

    def _view(self, op: Op) -> memory.View:
        buffer = op.attrs["buffer"]
        if buffer not in self.builder.known:
            is_shared = buffer.space == "shared"
            pointer = self.context.ordering.allocate(buffer) if is_shared else self.parameters[buffer.number]
            self.builder.known[buffer] = pointer
        offset, limit, sizes, strides = view_parts(op)
        return memory.View(
            memory.Memory(buffer, self.builder.known[buffer], op.result.dtype),
            self.scalar(offset),
            self.scalar(limit) if op.attrs["limited"] else None,
            [self.scalar(size) for size in sizes],
            [self.scalar(stride) for stride in strides],
        )

    def _compute(self, op: Op, layout: Layout) -> Fragment:
        context, dtype, shape = self.context, op.result.dtype, op.result.shape
        wanted = self.layouts.wanted(op, layout)
        if op.name in REARRANGEMENTS:
            (value,) = op.operands
            if value in self.layouts.free:
                position = source_coordinates(op, value, context.coordinates(layout))
                return Fragment(dtype, shape, layout, np.broadcast_to(self.evaluate(value, position), layout.registers))
            source = min(self.defined[value], key=lambda made: made.layout != wanted[0])
            return moves.move(context, source, shape, layout, lambda position: source_coordinates(op, value, position))
        inputs = [self.fragment(value, own) for value, own in zip(op.operands, wanted) if own is not None]
        if op.name == "dot":
            if isinstance(plan := self.layouts.dots[op], DotPlan):
                return matrix.dot(context, plan, shape, inputs)
            made: Fragment = context.target.module("dots").emit(self, op, plan, inputs)
            return made
        first = inputs[0]
        if op.name == "with_layout":
            return first
        if op.name in ("reduce", "scan"):
            run, axis, kind = getattr(reductions, op.name), op.attrs["axis"], op.attrs["kind"]
            return reductions.with_known_range(run(context, first, axis, kind), first, axis, kind)
        if op.name in ("pack", "unpack"):
            rows, count = first.elements.reshape(-1, first.shape[-1]), shape[-1]
            parts = (context.scalars.unpack(context.scalars.pack(list(row), first.dtype), dtype, count) for row in rows)
            given = self.layouts.given(op, layout)
            return Fragment(dtype, shape, given, array((item for part in parts for item in part), given.registers))
        if op.name == "cast" or elementwise.is_paired(op):  # in the order in which the results are best packed
            whole = [Fragment(x.dtype, shape, layout, np.broadcast_to(x.elements, layout.registers)) for x in inputs]
            items = [array(x.in_packing_order(), [x.elements.size]) for x in whole]
            return whole[0].refilled(list(elementwise.apply(context, op, items)), dtype)
        elements = elementwise.apply(context, op, [fragment.elements for fragment in inputs])
        return Fragment(dtype, shape, layout, np.broadcast_to(elements, layout.registers))

    def locate(self, op: Op, layout: Layout, made: Reg | None = None) -> memory.Places:
        """Where an access goes. It is `made` always, or else under that condition."""
        context = self.context
        mask, *indices = (self.fragment(v, layout.project(v.shape)).elements for v in (op.operands[1], *indices_of(op)))
        mask = each(Reg.__and__, context.inside(context.coordinates(layout), shape_of(op)), mask)
        if op.name != "accessible":
            memory.check_overflow(context, indices, mask if made is None else each(Reg.__and__, mask, made))
        return self.views[op.operands[0]].locate(context, indices, mask, op.attrs["check"])

    def _access(self, op: Op, layout: Layout) -> Fragment | None:
        context, shape, given = self.context, shape_of(op), op.operands[2 + len(indices_of(op)) :]
        places = self.locate(op, layout)
        values = [np.broadcast_to(self.fragment(v, layout.project(v.shape)).elements, layout.registers) for v in given]
        if op.name == "accessible":
            return Fragment(dtypes.bool, shape, layout, np.broadcast_to(places.masks, layout.registers))
        if op.name == "atomic":
            return self._atomic(op, layout, places, values)
        site = self._note(op, layout, "read" if op.name == "load" else "write")
        if op.name == "store":
            memory.store(context, places, values[0], site, context.is_first_replica(layout))
            return None
        loaded = memory.load(context, places, layout.registers, site, memory.cache_of(op))
        if op.attrs["cache"] == "stream":  # it comes from far, so as much as possible should be under way
            context.primitives.issue_now()
        return Fragment(op.result.dtype, shape, layout, loaded)

    def _note(self, op: Op, layout: Layout, kind: str) -> int:
        every_replica = op.name == "load" and layout.replicas(self.context.threads)
        found = None if every_replica else self.layouts.probe.pattern(op)
        pattern, fragile = ((found[0], layout), found[1]) if found else (None, False)
        buffer = self.views[op.operands[0]].memory.buffer
        return self.context.ordering.access(buffer, kind, pattern, fragile, op.attrs.get("early", False))

    def _atomic(self, op: Op, layout: Layout, places: memory.Places, values: list[Elements]) -> Fragment | None:
        context, attrs, shape = self.context, op.attrs, shape_of(op)
        commutes = not attrs["used"] and attrs["kind"] not in ("exchange", "cas")
        site = self._note(op, layout, f"{attrs['kind']} {op.result.dtype}" if commutes else "write")
        # An ordering covers the whole block's accesses, so it takes a barrier as well as a fence.
        if attrs["order"] in ("release", "acq_rel"):
            context.primitives.release(attrs["scope"])
        once = memory.Places(
            places.memory, places.offsets, each(Reg.__and__, places.masks, context.is_first_replica(layout))
        )
        details = {name: attrs[name] for name in ("kind", "scope")}
        found = memory.atomic(context, once, values, self.layouts.probe.widest(op), attrs["used"], site=site, **details)
        if attrs["order"] in ("acquire", "acq_rel"):
            self.builder.create("fly.fence", scope=attrs["scope"], order="acquire")
            self.builder.create("gpu.barrier")
        if not attrs["used"]:
            return None
        held = Fragment(op.result.dtype, shape, layout, found)
        return moves.move(context, held, shape, layout, lambda position: position, replicated=False)
