"""Moves a tile's elements to other places: by renaming registers, else by shuffles, else through shared memory.

Which of the three will do is decided by working out, for every thread and register, who holds the element it wants.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.banks import cycles
from flydsl.lowering.analysis.coordinates import numeric_coordinates
from flydsl.lowering.emit import memory
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, as_field, field, symbol

Mapping = Callable[[Sequence[Any]], Sequence[Any]]  # from coordinates of the result to those of the source


def convert(context: Context, source: Fragment, layout: Layout) -> Fragment:
    return source if layout == source.layout else move(context, source, source.shape, layout, lambda position: position)


def move(
    context: Context, source: Fragment, shape: Shape, layout: Layout, mapping: Mapping, replicated: bool = True
) -> Fragment:
    """If the source is not `replicated`, only its first replica holds its values."""
    threads = np.arange(context.threads).reshape(-1, *[1] * len(shape))
    positions = numeric_coordinates(layout, threads)
    wanted = mapping(positions)
    everything = (context.threads, *layout.registers)
    matters = np.ones(everything, bool)
    for position, size in zip([*positions, *wanted], [*shape, *source.shape]):
        matters &= (position >= 0) & (position < size)
    holder, registers = source.layout.locate(wanted)
    own = source.layout.first_replica(threads) if replicated else threads
    flat = np.broadcast_to(_linear(registers, source.layout.registers), everything).reshape(context.threads, -1)
    matters_flat = matters.reshape(context.threads, -1)
    verb = "converts" if wanted is positions else "rearranges"
    change = f"{verb} {source.dtype}{list(source.shape)} from '{source.layout}' to '{layout}'"

    if np.all((holder // context.wave == own // context.wave) | ~matters):
        lowest = np.where(matters_flat, flat, source.elements.size).min(0)
        uniform = lowest >= np.where(matters_flat, flat, 0).max(0)
        choices = [
            [lowest[r]][: int(lowest[r] < source.elements.size)]
            if uniform[r]
            else np.unique(flat[matters_flat[:, r], r])
            for r in range(flat.shape[1])
        ]
        if sum(map(len, choices)) <= max(8, 2 * len(choices)):
            local = bool(np.all((holder == own) | ~matters))
            if not local:
                context.note(f"{change} by shuffles")
            return Fragment(source.dtype, shape, layout, _within_wave(context, source, layout, mapping, choices, local))
    context.note(f"{change} through shared memory")
    return Fragment(source.dtype, shape, layout, _through_shared(context, source, shape, layout, mapping))


def _linear(position: Sequence[Any], shape: Sequence[int]) -> Any:
    return functools.reduce(lambda total, pair: total * pair[1] + pair[0], zip(position, shape), 0)


def _within_wave(
    context: Context, source: Fragment, layout: Layout, mapping: Mapping, choices: Sequence[Any], local: bool
) -> Elements:
    """`choices` lists, for each register of the result, the source's registers that some thread takes it from."""
    dtype, scalars, held = source.dtype, context.scalars, source.elements.flat
    arbitrary = scalars.constant(0, dtype)
    if local and all(len(options) <= 1 for options in choices):
        return array((held[options[0]] if len(options) else arbitrary for options in choices), layout.registers)
    holder, registers = source.layout.locate(mapping(context.coordinates(layout)))
    lanes, numbers = (
        np.broadcast_to(each(Affine().__add__, part), layout.registers).flat
        for part in (holder, _linear(registers, source.layout.registers))
    )
    moved = []
    for options, lane, number in zip(choices, lanes, numbers):
        result = arbitrary
        for index, option in enumerate(options):
            element = held[option] if local else _shuffle(context, held[option], dtype, lane)
            result = (
                scalars.select(scalars.equal(number, Affine(int(option))), element, result, dtype) if index else element
            )
        moved.append(result)
    return array(moved, layout.registers)


def _shuffle(context: Context, element: Element, dtype: dtypes.DType, lane: Affine) -> Element:
    if isinstance(element, Reg):
        return context.from_lane(element, lane)
    if dtype.bits < 32 and (packed := as_field(element, dtype.bits)):  # neighbours travel in one word
        return field(context.from_lane(packed[0], lane), packed[1], dtype)
    return symbol(context.from_lane(context.scalars.exact(element), lane), element.low, element.high, element.divisor)


def _through_shared(context: Context, source: Fragment, shape: Shape, layout: Layout, mapping: Mapping) -> Elements:
    dtype = dtypes.u8 if source.dtype.bits < 8 else source.dtype  # threads cannot share a byte
    lanes = np.arange(context.wave).reshape(-1, *[1] * len(shape))
    sides = [
        numeric_coordinates(source.layout, lanes.reshape(-1, *[1] * len(source.shape))),
        mapping(numeric_coordinates(layout, lanes)),
    ]
    strides, size = min(
        _arrangements(source.shape, dtype.bits // 8),
        key=lambda option: sum(cycles(_dot(side, option[0]), dtype.bits, context.wave) for side in sides),
    )
    buffer = context.ordering.scratch(size * dtype.bits // 8)
    scratch = memory.Memory(buffer, context.ordering.allocate(buffer), dtype)

    def places(position: Sequence[Any], mask: Elements) -> memory.Places:
        return memory.Places(scratch, each(Affine().__add__, _dot(position, strides)), mask)

    held = context.coordinates(source.layout)
    site = context.ordering.access(buffer, "write")
    writer = context.is_first_replica(source.layout)
    memory.store(context, places(held, context.inside(held, source.shape)), source.elements, site, writer)

    wanted = mapping(context.coordinates(layout))
    site = context.ordering.access(buffer, "read")
    loaded = memory.load(context, places(wanted, context.inside(wanted, source.shape)), layout.registers, site)
    return loaded if dtype is source.dtype else each(lambda byte: byte % 16, loaded)


def _dot(position: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(coordinate * stride for coordinate, stride in zip(position, strides))


def _arrangements(shape: Shape, item_bytes: int) -> list[tuple[list[int], int]]:
    """Strides and total size, for each choice of the contiguous axis and of padding after it."""
    options = [([0] * len(shape), 1)] if math.prod(shape) == 1 else []
    for inner in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        for padding in (0, 16 // item_bytes, max(4 // item_bytes, 1)):
            strides, size = [1] * len(shape), shape[inner] + padding
            for axis in reversed(range(len(shape))):
                if axis != inner:
                    strides[axis], size = size, size * shape[axis]
            if padding == 0 or 4 * padding <= shape[inner]:
                options.append((strides, size))
    return options
