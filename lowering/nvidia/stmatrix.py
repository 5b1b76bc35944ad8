"""Writes a dot's result to shared memory, four matrices of 8 by 8 at a time, as the lanes hold them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from flydsl.layouts import Factor, Factors, Layout, divide
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.nvidia import primitives

# Each lane holds two neighbours in each of the *lines* g and g + 8.
_LINES = (Factor(8, 4), Factor(2))
_PAIRS = (Factor(2), Factor(4, 1), Factor(2))
SIDE = 16  # of the square that one instruction writes

Locator = Callable[[Sequence[Affine]], Address]  # from a position in the tile


def line_axis(layout: Layout) -> int | None:
    """The axis that counts lines, if 16-bit elements in this layout can be written this way."""
    if len(layout.axes) != 2:
        return None
    squares = [_low_factors(factors) for factors in layout.axes]
    return squares.index(_LINES) if set(squares) == {_LINES, _PAIRS} else None


def _low_factors(factors: Factors) -> Factors | None:
    parts = divide(factors, SIDE)
    return parts[0] if parts else None


def write(context: Context, tile: Fragment, inner_axis: int, locate: Locator, site: int) -> None:
    """`inner_axis` is the one whose neighbours are neighbours in shared memory."""
    lines = line_axis(tile.layout)
    assert lines is not None
    elements = np.moveaxis(tile.elements, lines, 0)
    first_lane = context.thread // 32 * 32
    matrix = context.thread // 8 % 4  # each lane gives the address of 16 bytes of one matrix
    for top, left in itertools.product(range(0, elements.shape[0], 2), range(0, elements.shape[1], 4)):
        position = [Affine(), Affine()]
        position[lines] = tile.layout.coordinate(lines, first_lane, top)
        position[1 - lines] = tile.layout.coordinate(1 - lines, first_lane, left)
        exists = context.inside(position, tile.shape).item()
        position[lines] += matrix % 2 * 8
        position[1 - lines] += matrix // 2 * 8
        position[1 - inner_axis] += context.thread % 8
        pairs = [elements[top + down, start : start + 2] for start in (left, left + 2) for down in range(2)]
        words = [context.scalars.pack(list(pair), tile.dtype)[0] for pair in pairs]
        address = locate(position)
        attributes = {**address.attributes(16, site), "transposed": inner_axis == lines}
        store = functools.partial(context.builder.effect, primitives.STMATRIX, address.operands(*words), **attributes)
        context.builder.branch(exists, [], store)
