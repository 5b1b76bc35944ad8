"""Moves a tile's elements to other places, by the route that `plan.layout.moves` chose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl.dtypes import DType
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import row_major
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.emit.transfers import memory
from flydsl.lowering.emit.transfers.units import Destination, MatrixUnit
from flydsl.lowering.plan.layout.moves import Move, Request, ThroughShared, WithinWave
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, as_field, field, symbol_like


def move(context: Context, source: Fragment, planned: Move, unit: MatrixUnit | None = None) -> Fragment:
    request = planned.request
    assert source.layout == request.source.layout
    if not planned.costs_nothing:
        context.note(str(planned))
    if isinstance(planned.route, WithinWave):
        elements = _within_wave(context, source, request, planned.route)
    else:
        elements = _through_shared(context, source, planned, planned.route, unit)
    return Fragment(source.dtype, request.result.shape, request.result.layout, elements)


def _within_wave(context: Context, source: Fragment, request: Request, route: WithinWave) -> Elements:
    scalars = context.scalars
    held = source.elements.flat
    shape = request.result.layout.registers
    arbitrary = scalars.constant(0, source.dtype)
    if not route.shuffles and all(len(options) <= 1 for options in route.choices):
        return array((held[options[0]] if options else arbitrary for options in route.choices), shape)

    def for_each_register(part: Any) -> Any:
        return np.broadcast_to(each(Affine().__add__, part), shape).flat

    holder, registers = source.layout.locate(request.source_coordinates(context.coordinates(request.result.layout)))
    lanes = for_each_register(holder)
    numbers = for_each_register(row_major(registers, source.layout.registers))
    moved = []
    for options, lane, number in zip(route.choices, lanes, numbers):
        result = arbitrary
        for option in options:
            element = _shuffle(context, held[option], source.dtype, lane) if route.shuffles else held[option]
            if option == options[0]:
                result = element
            else:
                result = scalars.select(scalars.equal(number, Affine(option)), element, result, source.dtype)
        moved.append(result)
    return array(moved, shape)


def _shuffle(context: Context, element: Element, dtype: DType, lane: Affine) -> Element:
    if isinstance(element, Reg):
        return context.from_lane(element, lane)
    if dtype.bits < 32 and (packed := as_field(element, dtype.bits)):  # neighbours travel in one word
        return field(context.from_lane(packed.word, lane), packed.shift, dtype)
    return symbol_like(context.from_lane(context.scalars.exact(element), lane), element)


def _through_shared(
    context: Context, source: Fragment, planned: Move, route: ThroughShared, unit: MatrixUnit | None
) -> Elements:
    layout = planned.request.result.layout
    buffer, pointer = context.open_shared(planned)
    scratch = memory.Memory(buffer, pointer, route.dtype, is_scratch=True)

    def places(position: Sequence[Any]) -> memory.Places:
        is_inside = context.inside(position, source.shape)
        return memory.Places(scratch, each(Affine().__add__, route.offset(position)), is_inside)

    held = context.coordinates(source.layout)
    site = context.ordering.access(buffer, "write")
    inner = _transposed_axis(source, route)
    is_written = False
    if unit is not None and inner is not None:
        is_written = unit.write(context, source, Destination(pointer, route.offset, inner), site)
    if not is_written:
        memory.store(context, places(held), source.elements, site, context.is_first_replica(source.layout))

    wanted = planned.request.source_coordinates(context.coordinates(layout))
    site = context.ordering.access(buffer, "read")
    loaded = memory.load(context, places(wanted), layout.registers, site)
    if route.dtype is source.dtype:
        return loaded
    return each(lambda byte: integers.wrap(byte, source.dtype, overflow=False), loaded)


def _transposed_axis(source: Fragment, route: ThroughShared) -> int | None:
    """The contiguous axis, if a thread has no neighbours along it to store together, and the rows are aligned."""
    if len(route.strides) != 2 or 1 not in route.strides:
        return None
    inner = route.strides.index(1)
    is_aligned = route.strides[1 - inner] * route.dtype.bits % VECTOR_BITS == 0
    return inner if is_aligned and source.layout.run(inner) == 1 else None
