"""The two ways in which a staged tile reaches shared memory without passing through registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from flydsl.layouts import Layout
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import AccessedTile, StagedTile
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.stages import Place
from flydsl.lowering.emit.transfers.units import Barrier, Transfer
from flydsl.lowering.nvidia import primitives, tensor_maps, tensor_stores
from flydsl.lowering.plan.shared.engine_stores import EngineStore
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.thread.builder import Builder, Reg


class CpAsync:
    name = "cp.async"

    def copy(self, builder: Builder, source: Address, destination: Address, mask: Reg, size: int, site: int) -> None:
        operands = source.operands(mask, *destination.operands())
        builder.create(primitives.COPY, operands, to=destination.constant, **source.attributes(size, site))

    def commit(self, builder: Builder) -> None:
        builder.create(primitives.COPY_COMMIT)

    def wait(self, builder: Builder, pending: int) -> None:
        builder.create(primitives.COPY_WAIT, pending=pending)


class Tma:
    name = "TMA"

    def __init__(self, can_store: bool) -> None:
        self._can_store = can_store

    def plan(self, tile: StagedTile, layout: SharedLayout) -> EngineCopy | None:
        return tensor_maps.plan(tile, layout)

    def prepare(self, builder: Builder, tensor_maps: Sequence[Reg], barriers: Sequence[tuple[Barrier, int]]) -> None:
        for tensor_map in dict.fromkeys(tensor_maps):
            builder.create(primitives.PREFETCH_MAP, [tensor_map])
        for barrier, arrivals in barriers:
            builder.create(primitives.MBARRIER_INIT, barrier, count=arrivals)
        self.fence(builder)

    def retire(self, builder: Builder, barriers: Sequence[Barrier]) -> None:
        for barrier in barriers:
            builder.create(primitives.MBARRIER_INVALIDATE, barrier)

    def fence(self, builder: Builder) -> None:
        builder.create(primitives.FENCE_PROXY)

    def expect(self, builder: Builder, barrier: Barrier, size: int) -> None:
        builder.create(primitives.MBARRIER_EXPECT, barrier, bytes=size)

    def copy(self, context: Context, transfer: Transfer, place: Place, barrier: Barrier) -> None:
        tile = transfer.tile
        assert isinstance(tile, StagedTile)
        layout = context.schedule.storage[tile].layout
        blocks = context.schedule.cluster.sharing(tile)
        for corner, coordinates in _boxes(context, transfer):
            start = context.scalars.integer(place.start + layout.unswizzled(corner) * layout.bits // 8)
            operands = [transfer.tensor_map, place.pointer, start, *barrier, *coordinates]
            context.builder.create(primitives.TENSOR_COPY, operands, cache=tile.load.cache, blocks=blocks)

    def prefetch(self, context: Context, transfer: Transfer) -> None:
        for _, coordinates in _boxes(context, transfer):
            context.builder.create(primitives.TENSOR_PREFETCH, [transfer.tensor_map, *coordinates])

    def prefetch_run(self, builder: Builder, start: Address, size: Reg) -> None:
        builder.create(primitives.BULK_PREFETCH, start.operands(size), constant=start.constant, signed=start.signed)

    def wait(self, builder: Builder, barrier: Barrier, parity: Reg) -> None:
        builder.create(primitives.MBARRIER_WAIT, [*barrier, parity])

    def arrive(self, builder: Builder, barrier: Barrier, is_wanted: Reg) -> None:
        builder.create(primitives.MBARRIER_ARRIVE, [*barrier, is_wanted])

    def arrive_at(self, builder: Builder, barrier: Barrier, is_wanted: Reg, block: Reg) -> None:
        builder.create(primitives.MBARRIER_ARRIVE_AT, [*barrier, is_wanted, block])

    def plan_store(self, tile: AccessedTile, layout: Layout) -> EngineStore | None:
        return tensor_stores.plan(tile, layout) if self._can_store else None

    def store(self, context: Context, plan: EngineStore, transfer: Transfer, value: Fragment, slots: Place) -> None:
        tensor_stores.store(context, plan, transfer, value, slots)

    def finish_stores(self, builder: Builder, is_written: bool) -> None:
        builder.create(primitives.BULK_WAIT, pending=0, reads_only=not is_written)
        if is_written:  # one lane has waited, for all of them
            builder.create(primitives.SYNC_WAVE)


def _boxes(context: Context, transfer: Transfer) -> Iterator[tuple[list[int], list[Reg]]]:
    """Where each box starts in the tile, and in the tensor map."""
    boxes = transfer.copy.method
    assert isinstance(boxes, tensor_maps.Boxes)
    for digits in itertools.product(*(range(mode.size) for mode in boxes.left_over)):
        corner = [0] * len(transfer.tile.shape)
        for mode, digit in zip(boxes.left_over, digits):
            corner[mode.axis] += digit * mode.worth
        touches, (first, *others) = tensor_maps.coordinates(context, transfer, corner)
        outside = -transfer.copy.map.box[0]  # and unlike the box's own coordinates, sure to fit 32 bits
        yield corner, [touches.select(first, outside), *others]
