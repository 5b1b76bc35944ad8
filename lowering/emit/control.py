"""`if` and `loop`. Their conditions are the same in every thread of a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flydsl.ir import Block, Value, ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.staging.rings import Rings
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.plan.layout.conversions import Site
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.sizes import cdiv
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.primitives import register_type
from flydsl.lowering.thread.scalars import symbol

_MAX_INFERENCE_DEPTH = 8


def _is_packed(value: Value) -> bool:
    return value.dtype.bits < 32 and register_type(value.dtype) == "i32"


class ControlFlow:
    def __init__(self, context: Context, tiles: Tiles, rings: Rings, emit_block: Callable[[Block], None]) -> None:
        self._context = context
        self._builder = context.builder
        self._layouts = context.schedule.layouts
        self._tiles = tiles
        self._rings = rings
        self._emit_block = emit_block

    def _types(self, value: Value) -> list[str]:
        count = math.prod(self._layouts.of_carried(value).registers)
        if _is_packed(value):
            count = cdiv(count * value.dtype.bits, 32)
        return [register_type(value.dtype)] * count

    def _flatten(self, site: Site, values: Sequence[Value], results: Sequence[Value]) -> list[Reg]:
        """The registers that carry these values to those results."""
        scalars = self._context.scalars
        regs = []
        for value, result in zip(values, results, strict=True):
            items = self._tiles.fragment(site, value, self._layouts.of_carried(result)).in_packing_order()
            if _is_packed(value):
                regs += scalars.pack(items, value.dtype)
            else:
                regs += [scalars.register(item, value.dtype) for item in items]
        return regs

    def _define(self, values: Sequence[Value], regs: Sequence[Reg]) -> None:
        scalars = self._context.scalars
        remaining = iter(regs)
        for value in values:
            own = [next(remaining) for _ in self._types(value)]
            layout = self._layouts.of_carried(value)
            blank = Fragment(value.dtype, value.shape, layout, np.empty(layout.registers, object))
            if _is_packed(value):
                items = scalars.unpack(own, value.dtype, blank.elements.size)
            else:
                items = [scalars.element(reg, value.dtype) for reg in own]
            self._tiles.define(value, blank.refilled(items, value.dtype))

    def emit_if(self, op: ops.If) -> None:
        ordering = self._context.ordering
        control = ordering.control(is_loop=False)

        def arm(block: Block) -> list[Reg]:
            with ordering.arm(control):
                self.assume(op.condition, block is op.then)
                self._emit_block(block)
                results = self._flatten(block, block.yields, op.results)
                self._rings.release(block)
                return results

        types = [kind for result in op.results for kind in self._types(result)]
        is_taken = self._context.intrinsics.uniform(self._tiles.scalar(op.condition))
        self._define(op.results, self._builder.branch(is_taken, types, lambda: arm(op.then), lambda: arm(op.otherwise)))

    def emit_loop(self, op: ops.Loop) -> None:
        context = self._context
        builder = self._builder
        ring = context.schedule.rings.get(op)
        trips: Affine = self._tiles.scalar(op.trips)
        bits = 32 if trips.within(-(1 << 31), (1 << 31) - 1) else 64
        self._tiles.convert(op, only_hoisted=True)
        limit = context.intrinsics.uniform(context.scalars.integer(trips, bits))
        first_iteration = builder.constant(0, f"i{bits}")
        initial = self._flatten(op, op.initial, op.results)
        carried_types = [reg.type for reg in initial]
        types = [first_iteration.type, *carried_types]
        control = context.ordering.control(is_loop=True)
        if ring:
            context.note(ring.summary)
            for tile in ring.held:
                context.note(f"loads {tile.bytes:,} bytes of {tile} 1 ahead, into the registers of its dot")
        elif op.stages > 1 and not op.body.find(ring_ops.Copy):  # as a producer's does
            context.note("stages nothing: no load qualifies, or two stages would not fit shared memory")

        within = trips
        if ring and ring.always_copies and trips.terms and bits == 32:  # its copies work out their iterations from this
            within = symbol(context.intrinsics.pinned(limit), 1, max(trips.high, 1))

        def run() -> list[Reg]:
            loop = builder.create("scf.while", [first_iteration, *initial], types, regions=2)
            with builder.region(loop, 0, types) as (iteration, flag, *rest):
                continues = iteration.compare("slt", limit) & context.intrinsics.uniform(flag)
                builder.create("scf.condition", [continues, iteration, flag, *rest])
            with builder.region(loop, 1, types) as (iteration, *carried), context.ordering.arm(control):
                self._tiles.define_scalar(op.iteration, symbol(iteration, 0, max(trips.high - 1, 0)))
                self._define(op.body.arguments[1:], carried)
                with self._tiles.known_as(op.trips, within):
                    self._emit_block(op.body)
                passed = self._flatten(op.body, op.body.yields, op.results)
                if ring and ring.has_producer:
                    self._rings.release(op.body, is_first_iteration=iteration.compare("eq", 0))
                builder.create("scf.yield", [iteration + 1, *passed])
            return builder.wrap(loop.results, types)[1:]

        is_entered = builder.truth(True)
        if ring and ring.overlapped:
            # Products may be made one at a time if a path that sets their sums by other means leads to their wait.
            is_entered = limit.compare("sgt", 0) & context.intrinsics.uniform(initial[0])
            results = builder.branch(
                is_entered, carried_types, lambda: self._rings.finish_products(run()), lambda: initial
            )
        else:
            results = run()
        self._define(op.results, results)
        if ring:
            self._rings.close(ring, has_run=is_entered)

    def assume(self, condition: Value, truth: bool) -> None:
        """Lets bounds checks in the current block rely on a condition."""
        for fact in self._implied(condition, truth, 0):
            self._context.scalars.assume(fact)

    def _implied(self, condition: Value, truth: bool, depth: int) -> Iterator[Affine]:
        """Integers that are not negative when the condition has this truth."""
        if depth > _MAX_INFERENCE_DEPTH:
            return
        op = condition.op
        if isinstance(op, ops.Compare) and op.kind in ("lt", "le") and op.a.dtype.is_integer:
            gap = self._tiles.scalar(op.b) - self._tiles.scalar(op.a)
            least = 1 if op.kind == "lt" else 0
            yield gap - least if truth else (least - 1) - gap
        for value, known in self._consequences(condition, truth):
            yield from self._implied(value, known, depth + 1)

    def _consequences(self, condition: Value, truth: bool) -> list[tuple[Value, bool]]:
        match op := condition.op:
            case ops.Binary(kind="and") if truth:
                return [(op.a, True), (op.b, True)]
            case ops.Binary(kind="or") if not truth:
                return [(op.a, False), (op.b, False)]
            case ops.Binary(kind="xor") if self._tiles.scalar(op.b).constant == 1:
                return [(op.a, not truth)]
            case ops.Select():  # `a and b`, or a flag that a branch sets: one arm may be ruled out
                for taken, arm, other in ((False, op.otherwise, op.then), (True, op.then, op.otherwise)):
                    would_give = taken if arm is op.condition else self._tiles.scalar(arm).constant
                    if would_give == (not truth):
                        return [(op.condition, not taken), (other, truth)]
        return []
