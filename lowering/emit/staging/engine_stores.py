"""Emits the stores that `plan.shared.engine_stores` gave to the copy engine."""

from __future__ import annotations

from flydsl.ir import ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.probe import Pattern
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.accesses import Accesses
from flydsl.lowering.emit.transfers.stages import Place
from flydsl.lowering.emit.transfers.units import CopyEngine


def emit(context: Context, engine: CopyEngine, accesses: Accesses, op: ops.Store, layout: Layout) -> None:
    plan = context.schedule.engine_stores[op]
    value = Fragment(op.dtype, op.shape, layout, accesses.operand(op, op.value, layout))
    if context.ordering.in_loop:  # the last round may have gone to the same places, from the same slots
        engine.finish_stores(context.builder, is_written=True)
    context.ordering.access(op.buffer, "write", context.schedule.accesses[op, layout].pattern)
    buffer, pointer = context.open_shared(op)
    context.ordering.access(buffer, "write", Pattern(op, is_fragile=False))  # each wave has slots of its own
    context.note(f"stores {plan.tile.bytes:,} bytes of {op.buffer.name} by {engine.name}")
    slots = Place(pointer, context.first_of_wave() // context.wave * (plan.slots * plan.box_bytes))
    engine.store(context, plan, accesses.transfer(op, plan.tile, plan.copy), value, slots)
