"""Walks the scheduled program, and hands each op to its emitter."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl import dtypes
from flydsl.errors import CompileError
from flydsl.ir import Block, Op, ops
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.emit import dies, grid_barrier
from flydsl.lowering.emit.arithmetic import elementwise, products
from flydsl.lowering.emit.context import Context, Fragment, array
from flydsl.lowering.emit.control import ControlFlow
from flydsl.lowering.emit.reducing import ordered_reductions, reductions, scans
from flydsl.lowering.emit.staging import engine_stores, roles
from flydsl.lowering.emit.staging.rings import Rings
from flydsl.lowering.emit.staging.shared_operands import SharedOperands
from flydsl.lowering.emit.transfers import moves
from flydsl.lowering.emit.transfers.accesses import Accesses
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.emit.transfers.units import Units
from flydsl.lowering.plan.layout.layouts import Placement
from flydsl.lowering.plan.products import Product
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.scalars import Element, symbol


def emit_kernel(context: Context, units: Units) -> None:
    _Emitter(context, units).emit_body(context.schedule.program.body)
    context.ordering.finish()


class _Emitter:
    def __init__(self, context: Context, units: Units) -> None:
        self._context = context
        self._builder = context.builder
        self._schedule = context.schedule
        self._units = units
        self._stages = Stages(context, units.read_transposed)
        self._tiles = Tiles(context, self._stages, units.matrix_unit)
        self._accesses = Accesses(context, self._tiles)
        self._rings = Rings(context, units, self._stages, self._tiles, self._accesses)
        self._operands = SharedOperands(context, units, self._stages, self._tiles)
        self._control = ControlFlow(context, self._tiles, self._rings, self.emit_block)

    def emit_body(self, body: Block) -> None:
        self.emit_block(body)
        if self._schedule.engine_stores and self._units.copy_engine:
            self._units.copy_engine.finish_stores(self._builder, is_written=False)

    def emit_block(self, block: Block) -> None:
        for op in block.ops:
            self._builder.at(op.location)
            try:
                self._rings.hold_back_wait(op)
                self._operands.finish_dots(op)
                self._rings.release(op)
                self._emit(op)
            except CompileError as error:
                error.location = error.location or op.location
                raise
        self._rings.hold_back_wait(block)
        self._operands.finish_dots(block)

    def _emit(self, op: Op) -> None:
        match op:
            case ops.If():
                self._control.emit_if(op)
            case ops.Loop():
                self._control.emit_loop(op)
            case ops.Assume():
                self._control.assume(op.condition, True)
            case ops.ReleaseDependents():
                self._release_dependents(op)
            case ops.GridBarrier():
                grid_barrier.emit(self._context)
            case ops.View():
                self._accesses.define_view(op)
            case ops.Constant() | ops.ReadParameter() | ops.BlockId() | ops.NumBlocks():
                self._tiles.define_scalar(op.result, self._scalar(op))
            case ops.PrefetchRun():
                self._accesses.prefetch(op, self._units.copy_engine)
            case ring_ops.PrepareRing():
                self._rings.prepare(op.ring)
            case ring_ops.OpenRing():
                self._rings.open(op.ring)
            case ring_ops.NextStage():
                self._rings.next_stage(op.ring)
            case ring_ops.Commit():
                self._rings.commit(op)
            case ring_ops.Copy():
                self._rings.copy(op)
            case ring_ops.Prefetch():
                self._rings.prefetch(op)
            case ring_ops.ReadStaged():
                self._rings.await_tile(op)
            case ring_ops.AwaitRoom():
                self._rings.await_room(op)
            case ring_ops.Blank():
                self._operands.blank(op)
            case ring_ops.Share():
                self._operands.share(op)
            case ring_ops.Roles():
                assert self._units.producers is not None
                roles.emit(self._context, op, self._units.producers, self.emit_block)
            case ops.Store() if op in self._schedule.engine_stores:
                assert self._units.copy_engine is not None
                (placement,) = self._schedule.layouts.of(op)
                engine_stores.emit(self._context, self._units.copy_engine, self._accesses, op, placement.layout)
            case ops.Scan() | ops.ReduceWith():
                self._combine(op)
            case _ if self._schedule.layouts.rematerialised.isdisjoint(op.results):
                for placement in self._schedule.layouts.of(op):
                    if made := self._run(op, placement):
                        self._tiles.define(op.result, made)

    def _release_dependents(self, op: ops.ReleaseDependents) -> None:
        if not self._schedule.overlaps_neighbours:
            return
        if op.publish:
            self._builder.create(primitives.FENCE, scope="device", order="release")
            self._builder.barrier()
        self._context.ordering.release(op.before_wait)

    def _scalar(self, op: ops.Constant | ops.ReadParameter | ops.BlockId | ops.NumBlocks) -> Element:
        builder = self._builder
        target = self._schedule.target
        max_grid = min(target.max_grid[0], target.max_grid_threads // self._context.threads), *target.max_grid[1:]
        match op:
            case ops.Constant():
                return self._context.scalars.constant(op.value, op.dtype)
            case ops.BlockId():
                return symbol(dies.block_id(self._context, op.axis), 0, max_grid[op.axis] - 1)
            case ops.NumBlocks():
                return symbol(builder.pure(primitives.NUM_BLOCKS, [], "i32", axis=op.axis), 1, max_grid[op.axis])
        reg = builder.parameters[op.number]
        if op.dtype is dtypes.bool:
            return reg.compare("ne", 0)
        return reg.as_float(op.dtype.name) if op.dtype.is_float else symbol(reg, *op.limits, op.divisor)

    def _run(self, op: Op, placement: Placement) -> Fragment | None:
        if isinstance(op, ops.Addressing):
            return self._accesses.emit(op, placement.layout)
        if isinstance(op, ops.Rearrangement):
            return self._rearrange(op, placement)
        inputs = self._inputs(op, placement)
        match op:
            case ops.Elementwise():
                return elementwise.emit(self._context, op, placement.layout, inputs)
            case ops.Dot():
                return self._dot(op, inputs)
            case ops.Reduce():
                return reductions.emit(self._context, op, inputs[0])
            case ops.Pack() | ops.Unpack():
                return self._repack(op, placement, inputs[0])
            case ops.WithLayout():
                return inputs[0]
        raise AssertionError(f"nothing emits {op.name}")

    def _inputs(self, op: Op, placement: Placement) -> list[Fragment]:
        wanted = zip(op.operands, placement.operands, strict=True)
        return [self._tiles.fragment(op, value, layout) for value, layout in wanted if layout is not None]

    def _combine(self, op: ops.Scan | ops.ReduceWith) -> None:
        (placement,) = self._schedule.layouts.of(op)
        inputs = self._inputs(op, placement)
        if isinstance(op, ops.Scan):
            made = scans.emit(self._context, op, inputs)
        else:
            made = ordered_reductions.emit(self._context, op, inputs)
        for value, fragment in zip(op.results, made, strict=True):
            self._tiles.define(value, fragment)

    def _rearrange(self, op: ops.Rearrangement, placement: Placement) -> Fragment:
        layout = placement.layout
        if op.x in self._schedule.layouts.rematerialised:
            position = source_coordinates(op, op.x, self._context.coordinates(layout))
            return Fragment.filled(op.x.dtype, op.result.shape, layout, self._tiles.evaluate(op.x, position))
        (move,) = self._schedule.conversions.within[op][layout]
        return moves.move(self._context, self._tiles.fragment(op, op.x, move.request.source.layout), move)

    def _dot(self, op: ops.Dot, inputs: Sequence[Fragment]) -> Fragment:
        method = self._schedule.dots[op].method
        if isinstance(method, Product):
            return products.multiply(self._context, method, inputs)
        assert self._units.matrix_unit is not None
        self._operands.begin_dot(op)
        return self._units.matrix_unit.multiply(self._context, self._stages, op, inputs)

    def _repack(self, op: ops.Pack | ops.Unpack, placement: Placement, source: Fragment) -> Fragment:
        scalars = self._context.scalars
        shape = op.result.shape
        items = []
        for row in source.elements.reshape(-1, source.shape[-1]):
            items += scalars.unpack(scalars.pack(list(row), source.dtype), op.dtype, shape[-1])
        return Fragment(op.dtype, shape, placement.result, array(items, placement.result.registers))
