"""From tile IR to the per-thread MLIR that both the emulator and `codegen.py` take."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from mlir import ir

from flydsl.ir import Op, Program, Slot
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.kernel import KernelEmitter
from flydsl.lowering.plan.dots import Plan, compute_type, plan_dot
from flydsl.lowering.plan.layouts import Layouts
from flydsl.lowering.plan.limits import check_threads, check_work
from flydsl.lowering.plan.rings import Ring
from flydsl.lowering.plan.shared_layouts import arrange
from flydsl.lowering.rewrite.orientation import orient_dots
from flydsl.lowering.rewrite.pairs import pair_up
from flydsl.lowering.rewrite.partial_sums import plan_dots
from flydsl.lowering.rewrite.pipelining import find_rings, schedule
from flydsl.lowering.rewrite.simplify import simplify
from flydsl.lowering.target import Target
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.thread.builder import Builder, new_context
from flydsl.lowering.thread.ordering import OutOfSharedMemory
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.verifier import verify


def lower(program: Program, target: Target) -> ThreadProgram:
    """How much shared memory the rest needs is known only at the end, so stages that leave too little are cut then."""
    most_slots = max((op.attrs.get("stages", 1) for op in program.body.walk()), default=1)
    build_time = BuildTime(program, target)
    while most_slots > 1:
        attempt = copy.deepcopy(program)
        try:
            return _lower(attempt, target, most_slots, build_time)
        except OutOfSharedMemory:
            rings = [op.attrs["ring"] for op in attempt.body.walk() if op.attrs.get("ring")]
            most_slots = max((ring.slots for ring in rings), default=1) - 1  # any more would give the same rings
    return _lower(program, target, 1, build_time)


def _lower(program: Program, target: Target, most_slots: int, build_time: BuildTime) -> ThreadProgram:
    options = program.options
    threads = -(-options.threads // target.wave) * target.wave
    check_threads(program, target, threads)

    simplify(program)  # first, so that nothing dead claims a layout
    build_time.start(program)
    pair_up(program)
    orient_dots(program.body, target)
    rings = find_rings(program, target, most_slots)  # before the dots, as some matrix units can read what is staged
    dots = plan_dots(
        program, _dot_planner(target, threads, options.blocks_per_sm or 1, rings)
    )  # they dictate layouts, and the rest follows
    schedule(program, rings)
    verify(program)
    layouts = Layouts(program, target, threads, dots)
    check_work(program, layouts)
    tensor_maps = arrange(program, rings, layouts)  # now that it is known which lanes read a staged tile together

    symbol, overlaps = f"fly_{program.name}", "dependent_launch" in target.features
    with new_context() as mlir_context, ir.Location.file(*program.location[:3]):
        builder = Builder(mlir_context, build_time)
        builder.at(program.location)
        types = [*map(_parameter_type, program.slots), *["tensor_map"] * len(tensor_maps)]
        module, entry = _declare(builder, symbol, types)
        builder.begin(entry)
        if overlaps and not options.dependent_launch:  # so it keeps the stream's order, and its launch costs less
            builder.create("fly.wait_for_producer")
        context = Context(builder, target, threads, overlaps and options.dependent_launch)
        KernelEmitter(context, layouts, builder.wrap(entry.arguments, types)).emit_block(program.body)
        # Last, because changes of layout bring shared memory and accesses of their own.
        shared_bytes = context.ordering.finish(target.shared_bytes, target.name)
        builder.create("llvm.return")
        module.operation.verify()
        text = module.operation.get_asm(enable_debug_info=True, assume_verified=True)
    launch = symbol, threads, shared_bytes, options.blocks_per_sm, overlaps, tensor_maps
    return ThreadProgram(text, *launch, options.max_registers, context.notes, build_time.slow)


def _dot_planner(target: Target, threads: int, blocks: int, rings: Sequence[Ring]) -> Callable[[Op], Plan]:
    def plan(op: Op) -> Plan:
        op.attrs["compute"] = compute_type(op, target)
        own = target.has_own_dots and target.module("dots").plan(op, target, threads, blocks, rings)
        return own or plan_dot(op, target, threads)

    return plan


def _parameter_type(slot: Slot) -> str:
    return "global" if slot.part == "pointer" else "f32" if slot.dtype.is_float else f"i{max(slot.dtype.bits, 32)}"


def _declare(builder: Builder, symbol: str, types: list[str]) -> tuple[ir.Module, ir.Block]:
    module = ir.Module.create()
    name = {"sym_name": ir.StringAttr.get("kernels")}
    kernels = ir.Operation.create("gpu.module", attributes=name, regions=1, ip=ir.InsertionPoint(module.body))
    parameters = [builder.type(kind) for kind in types]
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, parameters))})>")
    attributes = {"sym_name": ir.StringAttr.get(symbol), "function_type": ir.TypeAttr.get(signature)}
    inside = ir.InsertionPoint(ir.Block.create_at_start(kernels.regions[0]))
    function = ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=inside)
    return module, ir.Block.create_at_start(function.regions[0], parameters)
