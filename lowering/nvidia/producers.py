"""A producer is a fourth of a warpgroup, but takes a whole one, as only warpgroups can give up their registers."""

from __future__ import annotations

from typing import Any

from flydsl.lowering.nvidia import primitives
from flydsl.lowering.plan.producers import ProducerPlan
from flydsl.lowering.target import MAX_REGISTERS, REGISTER_FILE, REGISTER_STEP
from flydsl.lowering.thread.builder import Builder, Reg

_THREADS = 128
_PRODUCER_REGISTERS = (40, 32, 24)  # it takes the most that costs the consumers nothing that they need
_ROOMY = 232
_CONSUMERS_BARRIER = 1  # the whole block's is 0


class ProducerWarpgroup:
    def plan(self, consumers: int) -> ProducerPlan:
        threads = consumers + _THREADS
        at_launch = REGISTER_FILE // threads // REGISTER_STEP * REGISTER_STEP
        if at_launch >= MAX_REGISTERS:
            return ProducerPlan(threads, MAX_REGISTERS, MAX_REGISTERS, MAX_REGISTERS)

        def left_by(producer: int) -> int:
            left = at_launch * threads - producer * _THREADS
            return min(left // consumers // REGISTER_STEP * REGISTER_STEP, _ROOMY)

        producer = max(_PRODUCER_REGISTERS, key=left_by)
        return ProducerPlan(threads, at_launch, producer, left_by(producer))

    def set_registers(self, builder: Builder, held: int, wanted: int) -> None:
        if wanted != held:
            builder.create(primitives.SET_REGISTERS, count=wanted, change="inc" if wanted > held else "dec")

    def elect(self, builder: Builder) -> Reg:
        return builder.pure(primitives.ELECT, [], "i1")

    def barrier(self, builder: Builder, threads: int) -> Any:
        return builder.create(primitives.NAMED_BARRIER, number=_CONSUMERS_BARRIER, threads=threads)

    def cluster_barrier(self, builder: Builder, is_first: bool) -> None:
        builder.create(primitives.CLUSTER_BARRIER, is_first=is_first)
