"""From tile IR to a schedule, from that to one thread's MLIR, and from that to LLVM IR."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from flydsl.ir import Parameter, Program, ops
from flydsl.ir.verifier import verify
from flydsl.lowering.analysis import occupancy
from flydsl.lowering.analysis.assembly import check_addressees
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.backend import Backend
from flydsl.lowering.binary import codegen
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.kernel import emit_kernel
from flydsl.lowering.emit.transfers.units import Units
from flydsl.lowering.plan import limits
from flydsl.lowering.plan.accesses import Coalescing
from flydsl.lowering.plan.advice import advise
from flydsl.lowering.plan.dots import Setting, copied_operands, plan_dots
from flydsl.lowering.plan.layout.conversions import plan_conversions
from flydsl.lowering.plan.layout.held_loads import plan_held_loads
from flydsl.lowering.plan.layout.layout_rules import Rules
from flydsl.lowering.plan.layout.layouts import infer_layouts
from flydsl.lowering.plan.producers import gains_from_producer, is_small, overlap_iterations
from flydsl.lowering.plan.rings import plan_rings, with_overlaps
from flydsl.lowering.plan.schedule import Schedule
from flydsl.lowering.plan.shared.clusters import plan_cluster
from flydsl.lowering.plan.shared.engine_stores import EngineStores
from flydsl.lowering.plan.shared.overlaps import plan_overlaps
from flydsl.lowering.plan.shared.shared_memory import Needs, plan_shared_memory, shared_room
from flydsl.lowering.plan.shared.storage import plan_storage
from flydsl.lowering.rewrite.dots import adapt_dots
from flydsl.lowering.rewrite.hoisting import hoist_loads
from flydsl.lowering.rewrite.pairs import pair_up
from flydsl.lowering.rewrite.partial_sums import expose_partial_sums
from flydsl.lowering.rewrite.pipelining import pipeline_loops
from flydsl.lowering.rewrite.producer import producer_for, split_roles
from flydsl.lowering.rewrite.sharing import share_operands
from flydsl.lowering.rewrite.simplify import simplify
from flydsl.lowering.rewrite.stageable import expose_stageable_tiles
from flydsl.lowering.target import Target
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.thread.builder import Builder, Signature
from flydsl.lowering.thread.dialects import context_for
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import vendor_and_target_names, vendor_of

_MANY_SUMS = 32  # in a thread


def lower(program: Program, target: Target) -> ThreadProgram:
    check_addressees(program.body, vendor_and_target_names())
    backend = vendor_of(target).backend(target)
    build_time = BuildTime(program, target)
    schedule = plan(program, target, backend.units, build_time)
    return emit(schedule, backend, build_time)


def to_llvm(program: ThreadProgram, target: Target) -> str:
    return codegen.to_llvm(program, vendor_of(target).backend(target).llvm)


@dataclass(frozen=True)
class _Means:
    """What one attempt at a schedule may use."""

    most_stages: int | None = None
    operand_copies: bool = True
    producer: bool = True
    small_tiles: bool = True  # in rings


def plan(program: Program, target: Target, units: Units, build_time: BuildTime) -> Schedule:
    """Finds the best schedule that fits shared memory.

    Rings get their stages before the layouts are known, and so before it is known what else will need room. If that is
    more than they have left, the deepest give up a stage. Before any loses its second, dots give up their copies.

    A producer can fill a ring only through the copy engine. It is worth leaving small tiles out of the ring for that.
    """
    means = _Means()
    while True:
        build_time.add_planning(program)
        schedule = _plan(program.clone(), target, units, means)
        deepest = max((ring.stages for ring in schedule.rings.values()), default=0)
        has_copies = bool(copied_operands(schedule.dots))
        room = shared_room(program, target) if has_copies else target.shared_bytes
        by_threads = [tile for tile, storage in schedule.storage.items() if not storage.engine_copy]
        producer_cannot_fill = schedule.producer and by_threads
        left_out_in_vain = not schedule.producer and not means.small_tiles
        if producer_cannot_fill and means.small_tiles and all(map(is_small, by_threads)):
            means = dataclasses.replace(means, small_tiles=False)
        elif producer_cannot_fill or left_out_in_vain:
            means = dataclasses.replace(means, producer=False, small_tiles=True)
        elif schedule.shared_memory.size <= room:
            return schedule
        elif has_copies and deepest <= 2:
            means = dataclasses.replace(means, operand_copies=False, most_stages=None)
        elif deepest:
            means = dataclasses.replace(means, most_stages=deepest - 1)
        elif units.plan_dot and schedule.dots:  # whose layouts may need a conversion that the general ones do not
            units = dataclasses.replace(units, plan_dot=None)
            means = _Means()
        else:
            raise limits.out_of_shared_memory(schedule.shared_memory, target)


def _plan(program: Program, target: Target, units: Units, means: _Means) -> Schedule:
    threads = limits.threads_in_block(program, target)
    engine = units.copy_engine

    simplify(program)  # first, so that nothing dead claims a layout
    pair_up(program, target)
    adapt_dots(program, target)
    stageable = expose_stageable_tiles(program, target)
    if not means.small_tiles:
        stageable = {loop: [tile for tile in tiles if not is_small(tile)] for loop, tiles in stageable.items()}

    # Rings come before dots, as some matrix units read what is staged. Each then leaves its mark on the program.
    registers = limits.registers_per_thread(program.options, threads)
    held = _held_loads(program, stageable, Setting(target, threads, registers, (), may_copy=False), units)
    rings = plan_rings(program, stageable, target, means.most_stages, held)
    setting = Setting(target, threads, registers, rings, means.operand_copies)
    dots = plan_dots(program, setting, units.matrix_unit.plan if units.matrix_unit else units.plan_dot)
    rings = with_overlaps(rings, [dot for dot, each in dots.items() if each.overlaps])
    expose_partial_sums(program, {dot: each.result for dot, each in dots.items()})
    setting = dataclasses.replace(setting, rings=rings)
    share_operands(copied_operands(dots))
    producer = units.producers.plan(threads) if units.producers and means.producer else None
    if producer and gains_from_producer(program, setting, dots, producer) and (copies := producer_for(program, rings)):
        rings = tuple(dataclasses.replace(ring, has_producer=True, is_whole=False) for ring in rings)
        split_roles(program, rings, copies)
        dots = overlap_iterations(setting, dots, producer)
    else:
        producer = None
        pipeline_loops(program, rings)
    verify(program)

    # From here on the program keeps its ops. Dots and copies dictate some layouts, and the rest follow.
    candidates = EngineStores(program, engine.plan_store if engine else None)
    coalescing = Coalescing(Probe("vector_atomics" in target.features), threads, target, candidates.plan)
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
    storage = plan_storage(program, setting, dots, layouts, engine.plan if engine else None)
    conversions = plan_conversions(program, layouts, threads, target)
    overlaps = plan_overlaps(program, dots, layouts, conversions)

    # The copy engine's stores make do with the room that is left.
    for stores in candidates.with_fewer_slots(layouts):
        store_bytes = {op: each.bytes_for(threads // target.wave) for op, each in stores.items()}
        needs = Needs(conversions, storage, dots, overlaps, store_bytes)
        shared_memory = plan_shared_memory(program, needs, target.shared_bytes)
        if shared_memory.size <= shared_room(program, target):
            break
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
        overlaps=overlaps,
        engine_stores=MappingProxyType(stores),
        producer=producer,
        cluster=plan_cluster(program, storage),
        shared_memory=shared_memory,
    )


def _held_loads(
    program: Program, stageable: Mapping[ops.Loop, Sequence[StagedTile]], setting: Setting, units: Units
) -> frozenset[StagedTile]:
    """Only where dots take every operand from registers, so that their plans do not depend on the rings."""
    target = setting.target
    if "buffer_loads" not in target.instructions or not stageable:
        return frozenset()
    rules = Rules(setting.threads, target, plan_dots(program, setting, units.plan_dot))
    return plan_held_loads(stageable, rules, Coalescing(Probe(), setting.threads, target, lambda access, layout: None))


def emit(schedule: Schedule, backend: Backend, build_time: BuildTime) -> ThreadProgram:
    program = schedule.program
    symbol = f"fly_{program.name}"
    types = [*map(_parameter_type, program.parameters), *("tensor_map" for _ in schedule.tensor_maps)]
    with context_for((*primitives.PORTABLE, *backend.primitives)) as mlir_context:
        builder = Builder(mlir_context, Signature(symbol, types, program.location), build_time)
        if schedule.overlaps_neighbours and not program.options.dependent_launch:
            builder.create(primitives.WAIT_FOR_PRODUCER)  # so it keeps the stream's order, and its launch costs less
        context = Context(builder, schedule, backend.intrinsics(builder))
        emit_kernel(context, backend.units)
        mlir = builder.finish()
    producer = schedule.producer
    return ThreadProgram(
        mlir,
        symbol,
        producer.threads if producer else schedule.threads,
        schedule.shared_memory.size,
        1 if producer else _blocks_to_leave_room_for(schedule),
        dependent_launch=schedule.overlaps_neighbours and not program.options.cooperative,
        cooperative=program.options.cooperative,
        tensor_maps=schedule.tensor_maps,
        max_registers=producer.launch_registers if producer else program.options.max_registers,
        producer_threads=producer.threads - schedule.threads if producer else 0,
        cluster=schedule.cluster.blocks,
        wastes_registers=_wastes_registers(schedule),
        notes=[*context.notes, *advise(schedule)],
        slow=build_time.slow,
        schedule=str(schedule),
    )


def _wastes_registers(schedule: Schedule) -> bool:
    """A unit that keeps its own sums needs them in unbroken runs of registers, which leaves gaps between them."""
    sums = (math.prod(plan.result.registers) for plan in schedule.dots.values() if plan.bypasses_threads)
    return max(sums, default=0) >= _MANY_SUMS


def _parameter_type(parameter: Parameter) -> str:
    if parameter.part == "pointer":
        return "global"
    return parameter.dtype.name if parameter.dtype.is_float else f"i{max(parameter.dtype.bits, 32)}"


def _blocks_to_leave_room_for(schedule: Schedule) -> int | None:
    """Registers are not held back for blocks that a multiprocessor lacks the threads or the shared memory for."""
    asked = schedule.program.options.blocks_per_sm
    if asked is None:
        return None
    fitting = occupancy.blocks_per_sm(schedule.target, schedule.threads, schedule.shared_memory.size, registers=1)
    return max(min(asked, fitting), 1)
