"""The two ways in which a staged tile reaches shared memory without passing through registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.memory import Address
from flydsl.lowering.emit.stages import Place
from flydsl.lowering.emit.units import Barrier, Transfer
from flydsl.lowering.nvidia import primitives, tensor_maps
from flydsl.lowering.plan.storage import EngineCopy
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

    def plan(self, tile: StagedTile, layout: SharedLayout) -> EngineCopy | None:
        return tensor_maps.plan(tile, layout)

    def prepare(self, builder: Builder, tensor_maps: Sequence[Reg], barriers: Sequence[Barrier]) -> None:
        for tensor_map in dict.fromkeys(tensor_maps):
            builder.create(primitives.PREFETCH_MAP, [tensor_map])
        for barrier in barriers:
            builder.create(primitives.MBARRIER_INIT, barrier, count=len(tensor_maps))
        self.fence(builder)

    def retire(self, builder: Builder, barriers: Sequence[Barrier]) -> None:
        for barrier in barriers:
            builder.create(primitives.MBARRIER_INVALIDATE, barrier)

    def fence(self, builder: Builder) -> None:
        builder.create(primitives.FENCE_PROXY)

    def copy(self, context: Context, transfer: Transfer, place: Place, barrier: Barrier) -> None:
        tile = transfer.tile
        layout = context.schedule.storage[tile].layout
        context.builder.create(primitives.MBARRIER_EXPECT, barrier, bytes=tile.bytes)
        for corner, coordinates in _boxes(context, transfer):
            start = context.scalars.integer(place.start + layout.unswizzled(corner) * layout.bits // 8)
            operands = [transfer.tensor_map, place.ring, start, *barrier, *coordinates]
            context.builder.create(primitives.TENSOR_COPY, operands, cache=tile.load.cache)

    def prefetch(self, context: Context, transfer: Transfer) -> None:
        for _, coordinates in _boxes(context, transfer):
            context.builder.create(primitives.TENSOR_PREFETCH, [transfer.tensor_map, *coordinates])

    def wait(self, builder: Builder, barrier: Barrier, parity: Reg) -> None:
        builder.create(primitives.MBARRIER_WAIT, [*barrier, parity])


def _boxes(context: Context, transfer: Transfer) -> Iterator[tuple[list[int], list[Reg]]]:
    """Where each box starts in the tile, and in the tensor map."""
    tile = transfer.tile
    scalars = context.scalars
    copy = context.schedule.storage[tile].engine_copy
    assert copy is not None and isinstance(copy.method, tensor_maps.Boxes)
    for digits in itertools.product(*(range(mode.size) for mode in copy.method.left_over)):
        corner = [0] * len(tile.shape)
        for mode, digit in zip(copy.method.left_over, digits):
            corner[mode.axis] += digit * mode.worth
        indices = transfer.indices_at(corner)
        coordinates = []
        for number, (axis, box) in enumerate(zip(copy.method.axes, copy.map.box)):
            if axis.digit is None:
                coordinates.append(context.builder.constant(0))
                continue
            first = indices[axis.digit]
            size = transfer.sizes[axis.digit]
            reach = axis.box // axis.unit - 1
            touches = scalars.inside(first + reach, size + reach) & scalars.less(Affine(), size)
            position = first * axis.unit if number else first * (axis.unit * tile.dtype.bits) // 8  # axis 0 is in bytes
            coordinates.append(touches.select(scalars.integer(position), -box))  # -box is outside, and fits 32 bits
        yield corner, coordinates
