"""From tile IR to a schedule, from that to one thread's MLIR, and from that to LLVM IR."""

from __future__ import annotations

import dataclasses
from types import MappingProxyType

from flydsl.ir import Parameter, Program, ops
from flydsl.ir.verifier import verify
from flydsl.lowering.analysis.assembly import check_addressees
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.backend import Backend
from flydsl.lowering.binary import codegen
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.kernel import emit_kernel
from flydsl.lowering.emit.units import Units
from flydsl.lowering.plan import limits
from flydsl.lowering.plan.accesses import Coalescing
from flydsl.lowering.plan.conversions import plan_conversions
from flydsl.lowering.plan.dots import Setting, plan_dots
from flydsl.lowering.plan.layout_rules import Rules
from flydsl.lowering.plan.layouts import infer_layouts
from flydsl.lowering.plan.rings import plan_rings, with_overlaps
from flydsl.lowering.plan.schedule import Schedule
from flydsl.lowering.plan.shared_memory import plan_shared_memory
from flydsl.lowering.plan.storage import plan_storage
from flydsl.lowering.rewrite.dots import adapt_dots
from flydsl.lowering.rewrite.hoisting import hoist_loads
from flydsl.lowering.rewrite.pairs import pair_up
from flydsl.lowering.rewrite.partial_sums import expose_partial_sums
from flydsl.lowering.rewrite.pipelining import pipeline_loops
from flydsl.lowering.rewrite.simplify import simplify
from flydsl.lowering.rewrite.stageable import expose_stageable_tiles
from flydsl.lowering.target import Target
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.thread.builder import Builder, Signature
from flydsl.lowering.thread.dialects import context_for
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import vendor_and_target_names, vendor_of


def lower(program: Program, target: Target) -> ThreadProgram:
    check_addressees(program.body, vendor_and_target_names())
    backend = vendor_of(target).backend(target)
    build_time = BuildTime(program, target)
    schedule = plan(program, target, backend.units, build_time)
    return emit(schedule, backend, build_time)


def to_llvm(program: ThreadProgram, target: Target) -> str:
    return codegen.to_llvm(program, vendor_of(target).backend(target).llvm)


def plan(program: Program, target: Target, units: Units, build_time: BuildTime) -> Schedule:
    """Finds the deepest pipelines that fit shared memory.

    Rings get their stages before the layouts are known, and so before it is known what moving tiles will need. If that
    is more than the rings have left, the deepest of them give up a stage.
    """
    most_stages = None
    while True:
        build_time.add_planning(program)
        schedule = _plan(program.clone(), target, units, most_stages)
        if schedule.shared_memory.size <= target.shared_bytes:
            return schedule
        if not schedule.rings:
            raise limits.out_of_shared_memory(schedule.shared_memory, target)
        most_stages = max(ring.stages for ring in schedule.rings.values()) - 1


def _plan(program: Program, target: Target, units: Units, most_stages: int | None) -> Schedule:
    threads = limits.threads_in_block(program, target)

    simplify(program)  # first, so that nothing dead claims a layout
    pair_up(program, target)
    adapt_dots(program, target)
    stageable = expose_stageable_tiles(program)

    # Rings come before dots, as some matrix units read what is staged. Each then leaves its mark on the program.
    rings = plan_rings(program, stageable, target, most_stages)
    setting = Setting(target, threads, program.options.blocks_per_sm or 1, rings)
    dots = plan_dots(program, setting, units.matrix_unit.plan if units.matrix_unit else None)
    rings = with_overlaps(rings, [dot for dot, each in dots.items() if each.overlaps])
    expose_partial_sums(program, {dot: each.result for dot, each in dots.items()})
    pipeline_loops(program, rings)
    verify(program)

    # From here on the program keeps its ops. Dots and copies dictate some layouts, and the rest follow.
    coalescing = Coalescing(Probe("vector_atomics" in target.features), threads, target.wave)
    layouts = infer_layouts(program, Rules(threads, target, dots), coalescing)
    limits.check_work(program, layouts, dots, threads)
    hoist_loads(program, layouts.elements_held, limits.spare_registers(program, layouts, threads))
    accesses = {
        (op, placement.layout): coalescing.plan(op, placement.layout)
        for op in program.body.find(ops.Access)
        for placement in layouts.of(op)
    }

    # Now it is known which lanes read a staged tile together, and where a tile changes its layout.
    setting = dataclasses.replace(setting, rings=rings)
    storage = plan_storage(program, setting, dots, layouts, units.copy_engine.plan if units.copy_engine else None)
    conversions = plan_conversions(program, layouts, threads, target)
    shared_memory = plan_shared_memory(program, conversions, storage, target.shared_bytes)
    return Schedule(
        program,
        target,
        threads,
        rings=MappingProxyType({ring.loop: ring for ring in rings}),
        dots=MappingProxyType(dots),
        layouts=layouts,
        storage=MappingProxyType(storage),
        conversions=conversions,
        accesses=MappingProxyType(accesses),
        shared_memory=shared_memory,
    )


def emit(schedule: Schedule, backend: Backend, build_time: BuildTime) -> ThreadProgram:
    program = schedule.program
    symbol = f"fly_{program.name}"
    types = [*map(_register_type, program.parameters), *("tensor_map" for _ in schedule.tensor_maps)]
    with context_for((*primitives.PORTABLE, *backend.primitives)) as mlir_context:
        builder = Builder(mlir_context, Signature(symbol, types, program.location), build_time)
        if schedule.overlaps_neighbours and not program.options.dependent_launch:
            builder.create(primitives.WAIT_FOR_PRODUCER)  # so it keeps the stream's order, and its launch costs less
        context = Context(builder, schedule, backend.intrinsics(builder))
        emit_kernel(context, backend.units)
        mlir = builder.finish()
    return ThreadProgram(
        mlir,
        symbol,
        schedule.threads,
        schedule.shared_memory.size,
        program.options.blocks_per_sm,
        dependent_launch=schedule.overlaps_neighbours and not program.options.cooperative,
        cooperative=program.options.cooperative,
        tensor_maps=schedule.tensor_maps,
        max_registers=program.options.max_registers,
        notes=context.notes,
        slow=build_time.slow,
        schedule=str(schedule),
    )


def _register_type(parameter: Parameter) -> str:
    if parameter.part == "pointer":
        return "global"
    return parameter.dtype.name if parameter.dtype.is_float else f"i{max(parameter.dtype.bits, 32)}"
