"""Sends the producer's waves one way, and the consumers' the other."""

from __future__ import annotations

from collections.abc import Callable

from flydsl.ir import Block
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.transfers.units import Producers
from flydsl.lowering.rewrite.ring_ops import Roles
from flydsl.lowering.thread import primitives


def emit(context: Context, op: Roles, unit: Producers, emit_block: Callable[[Block], None]) -> None:
    builder = context.builder
    plan = context.schedule.producer
    assert plan is not None
    context.note(f"has a producer wave, and leaves each consumer {plan.consumer_registers} registers")
    builder.barrier()  # after which all can use the rings' barriers
    is_in_cluster = context.schedule.cluster.blocks > 1
    if is_in_cluster:
        unit.cluster_barrier(builder, is_first=True)
    thread = builder.pure(primitives.THREAD_ID, [], "i32")
    wave = context.from_lane(thread.call("arith.divui", context.wave), Affine())  # which shows that its lanes agree
    first_producer = context.threads // context.wave
    control = context.ordering.control(is_loop=False)

    def copy() -> None:
        with context.ordering.arm(control), context.alone():
            emit_block(op.producer)

    def produce() -> None:
        unit.set_registers(builder, plan.launch_registers, plan.producer_registers)
        builder.branch(wave.compare("eq", first_producer), [], lambda: builder.branch(unit.elect(builder), [], copy))

    def consume() -> None:
        unit.set_registers(builder, plan.launch_registers, plan.consumer_registers)
        with context.ordering.arm(control), builder.barriers_as(lambda: unit.barrier(builder, context.threads)):
            emit_block(op.consumers)
        if is_in_cluster:  # whose other blocks may yet arrive at this one's barriers
            unit.cluster_barrier(builder, is_first=False)

    builder.branch(wave.compare("uge", first_producer), [], produce, consume)
