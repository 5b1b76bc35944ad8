"""`if` and `loop`. Their conditions are the same in every thread of a block."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from flydsl.ir import Op, Value
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Fragment
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import register_type, symbol

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter


def _is_packed(value: Value) -> bool:
    return value.dtype.bits < 32 and register_type(value.dtype) == "i32"


def _types(emitter: KernelEmitter, value: Value) -> list[str]:
    count = math.prod(emitter.layouts.carried[value].registers)
    return [register_type(value.dtype)] * (-(-count * value.dtype.bits // 32) if _is_packed(value) else count)


def _flatten(emitter: KernelEmitter, values: Sequence[Value], results: Sequence[Value]) -> list[Reg]:
    scalars, regs = emitter.context.scalars, []
    for value, result in zip(values, results, strict=True):
        items = emitter.fragment(value, emitter.layouts.carried[result]).in_packing_order()
        regs += (
            scalars.pack(items, value.dtype) if _is_packed(value) else [scalars.register(e, value.dtype) for e in items]
        )
    return regs


def _define(emitter: KernelEmitter, values: Sequence[Value], regs: Sequence[Reg]) -> None:
    scalars, remaining = emitter.context.scalars, iter(regs)
    for value in values:
        own, layout = [next(remaining) for _ in _types(emitter, value)], emitter.layouts.carried[value]
        blank = Fragment(value.dtype, value.shape, layout, np.empty(layout.registers, object))
        if _is_packed(value):
            items = scalars.unpack(own, value.dtype, blank.elements.size)
        else:
            items = [scalars.element(reg, value.dtype) for reg in own]
        emitter.define(value, blank.refilled(items, value.dtype))


def emit_if(emitter: KernelEmitter, op: Op) -> None:
    context, condition = emitter.context, op.operands[0]
    control = context.ordering.control(is_loop=False)

    def arm(index: int) -> list[Reg]:
        with context.ordering.arm(control):
            assume(emitter, condition, index == 0)
            emitter.emit_block(op.blocks[index])
            return _flatten(emitter, op.blocks[index].yields, op.results)

    types = [kind for result in op.results for kind in _types(emitter, result)]
    arms = functools.partial(arm, 0), functools.partial(arm, 1)
    taken = context.primitives.uniform(emitter.scalar(condition))
    _define(emitter, op.results, context.builder.branch(taken, types, *arms))


def emit_loop(emitter: KernelEmitter, op: Op) -> None:
    context, builder, (body,) = emitter.context, emitter.context.builder, op.blocks
    trips: Affine = emitter.scalar(op.operands[0])
    bits = 32 if trips.within(-(1 << 31), (1 << 31) - 1) else 64
    emitter.convert_invariants(body)
    limit = context.primitives.uniform(context.scalars.integer(trips, bits))
    initial = [builder.constant(0, f"i{bits}"), *_flatten(emitter, op.operands[1:], op.results)]
    types = [reg.type for reg in initial]
    control = context.ordering.control(is_loop=True)
    if ring := op.attrs.get("ring"):
        context.note(f"has {ring.slots} stages, and copies {ring.ahead} ahead")
    elif op.attrs["stages"] > 1:
        context.note("stages nothing: no load qualifies, or two stages would not fit shared memory")

    def run() -> list[Reg]:
        loop = builder.create("scf.while", initial, types, regions=2)
        with builder.region(loop, 0, types) as (iteration, go, *rest):
            continues = iteration.compare("slt", limit) & context.primitives.uniform(go)
            builder.create("scf.condition", [continues, iteration, go, *rest])
        with builder.region(loop, 1, types) as (iteration, *carried), context.ordering.arm(control):
            emitter.define_scalar(body.arguments[0], symbol(iteration, 0, max(trips.high - 1, 0)))
            _define(emitter, body.arguments[1:], carried)
            emitter.emit_block(body)
            builder.create("scf.yield", [iteration + 1, *_flatten(emitter, body.yields, op.results)])
        results = builder.wrap(loop.results, types)[1:]
        return emitter.rings.finish_lagging(results) if ring and ring.lagging else results

    # ptxas runs matrix instructions one at a time if a path that sets their sums by other means leads to their wait.
    entered = limit.compare("sgt", 0) if ring and ring.lagging else builder.truth(True)
    _define(emitter, op.results, builder.branch(entered, types[1:], run, lambda: initial[1:]))
    if ring:
        emitter.rings.close(ring)


def assume(emitter: KernelEmitter, condition: Value, truth: bool) -> None:
    """Lets bounds checks in the current block rely on a condition."""
    for fact in _implied(emitter, condition, truth, 0):
        emitter.context.scalars.assume(fact)


def _implied(emitter: KernelEmitter, condition: Value, truth: bool, depth: int) -> Iterator[Affine]:
    """Integers that are not negative when the condition has this truth."""
    op = condition.op
    if op is None or depth > 8:
        return
    if op.name in ("lt", "le") and op.operands[0].dtype.is_integer:
        a, b = (emitter.scalar(value) for value in op.operands)
        yield b - a - (op.name == "lt") if truth else a - b - (op.name == "le")
    follows: list[tuple[Value, bool]] = []
    if op.name == ("and" if truth else "or"):
        follows = [(value, truth) for value in op.operands]
    elif op.name == "xor" and emitter.scalar(op.operands[1]).constant == 1:
        follows = [(op.operands[0], not truth)]
    elif op.name == "select":  # `a and b`, or a flag that a branch sets: one arm may be ruled out
        test, then, otherwise = op.operands
        for taken, arm, other in ((True, then, otherwise), (False, otherwise, then)):
            if (taken if arm is test else emitter.scalar(arm).constant) == (not truth):
                follows = [(test, not taken), (other, truth)]
    for value, known in follows:
        yield from _implied(emitter, value, known, depth + 1)
