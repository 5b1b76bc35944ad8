"""Stores a dot's result by TMA. A wave holds whole strips of 16 rows, so it needs no barrier with the others."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from flydsl.layouts import Factor, Layout, divide
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.shared_layouts import Mode, SharedLayout
from flydsl.lowering.analysis.staged_tiles import AccessedTile
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.stages import UNTRACKED, Place
from flydsl.lowering.emit.transfers.units import Transfer
from flydsl.lowering.nvidia import primitives, stmatrix, tensor_maps
from flydsl.lowering.plan.shared.engine_stores import EngineStore

_ROWS = stmatrix.SIDE
_WIDTHS = (64, 32)  # of a box, in elements
_ELEMENT_BYTES = 2


def plan(tile: AccessedTile, layout: Layout) -> EngineStore | None:
    if tile.dtype.bits != 16 or stmatrix.line_axis(layout) != 0 or layout.extents != tile.shape:
        return None
    columns = next((width for width in _WIDTHS if _is_held_by_one_wave(layout, width)), None)
    if columns is None:
        return None
    box = _box_layout(columns)
    others = (Mode(0, _ROWS, tile.shape[0] // _ROWS), Mode(1, columns, tile.shape[1] // columns))
    copy = tensor_maps.plan_store(tile, box, [mode for mode in others if mode.size > 1])
    boxes = math.prod(layout.registers) // (2 * columns // 4)
    return EngineStore(tile, copy, _ROWS * columns * _ELEMENT_BYTES, boxes, slots=boxes) if copy else None


def _is_held_by_one_wave(layout: Layout, columns: int) -> bool:
    parts = divide(layout.axes[1], columns)
    return parts is not None and parts[0] == (Factor(2), Factor(4, 1), Factor(columns // 8))


def _box_layout(columns: int) -> SharedLayout:
    modes = Mode(1, 1, columns), Mode(0, 1, _ROWS)
    return SharedLayout(16, modes).with_rows(columns * _ELEMENT_BYTES)


def store(context: Context, plan: EngineStore, transfer: Transfer, value: Fragment, slots: Place) -> None:
    builder = context.builder
    columns = plan.box_bytes // (_ROWS * _ELEMENT_BYTES)
    box = _box_layout(columns)
    own = Layout.of([[Factor(8, 4), Factor(2)], [Factor(2), Factor(4, 1), Factor(columns // 8)]])
    height, width = own.registers
    corners = itertools.product(range(0, value.elements.shape[0], height), range(0, value.elements.shape[1], width))
    first_lane = context.first_of_wave()
    is_elected = builder.pure(primitives.ELECT, [], "i1")

    def write(number: int, top: int, left: int) -> None:
        start = slots.start + number % plan.slots * plan.box_bytes

        def locate(position: Sequence[Affine]) -> Address:
            offset = start + box.offset(position) * _ELEMENT_BYTES
            return Address.at(context, slots.pointer, offset)

        part = dataclasses.replace(value, layout=own, elements=value.elements[top : top + height, left : left + width])
        stmatrix.write(context, part, inner_axis=1, locate=locate, site=UNTRACKED)
        builder.create(primitives.FENCE_PROXY)
        builder.create(primitives.SYNC_WAVE)
        corner = [value.layout.coordinate(axis, first_lane, register) for axis, register in enumerate((top, left))]
        touches, coordinates = tensor_maps.coordinates(context, transfer, corner)
        operands = [transfer.tensor_map, slots.pointer, context.scalars.integer(start), *coordinates]
        builder.branch(is_elected & touches, [], lambda: builder.effect(primitives.TENSOR_STORE, operands))
        builder.create(primitives.BULK_COMMIT)

    for number, (top, left) in enumerate(corners):
        if number >= plan.slots:
            builder.create(primitives.BULK_WAIT, pending=plan.slots - 1, reads_only=True)
            builder.create(primitives.SYNC_WAVE)
        write(number, top, left)
