"""Reads a staged tile across its rows, on a target whose shared memory can transpose 16-bit elements.

The sixteen lanes of a *group* read four rows of sixteen columns. Each gives the address of four neighbours in a row,
and receives the four elements of a column. Lane 4r + q gives that of row r, which lanes 4q to 4q + 3 will receive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.banks import QUAD, transposing_axis
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.emit.context import Context, Elements, each

_GROUP = QUAD * QUAD


def addressed_coordinates(
    context: Context, layout: SharedLayout, coordinates: Sequence[Elements]
) -> tuple[int, list[Elements]] | None:
    """The axis of registers along which each read gives four, and where its lanes point, if there is such a way."""
    thread = context.thread
    if not all(_is_of(thread, position) for along in coordinates for position in along.flat):
        return None
    coordinates = np.broadcast_arrays(*coordinates)
    numbers = [_in_every_thread(context, along) for along in coordinates]
    axis = transposing_axis(layout.offset(numbers))
    if axis is None:
        return None
    receiver = thread // _GROUP * _GROUP + thread % QUAD * QUAD
    row = thread // QUAD % QUAD
    addressed = []
    for along, numeric in zip(coordinates, numbers):
        fours = np.moveaxis(numeric, axis + 1, -1).reshape(-1, QUAD)
        steps = np.unique(np.diff(fours))
        if len(steps) > 1:
            return None
        firsts = np.moveaxis(along, axis, -1)[..., ::QUAD]
        addressed.append(each(Affine.__add__, each(_in_thread, firsts, receiver), row * int(steps[0])))
    return axis, addressed


def _is_of(thread: Affine, value: Affine) -> bool:
    """Whether it is made of the thread's number and constants alone."""
    return all(
        atom is thread.sole_atom or (atom.kind in ("div", "mod") and _is_of(thread, atom.arguments[0]))
        for atom, _ in value.terms
    )


def _in_thread(value: Affine, thread: Any) -> Any:
    """What such a value is in another thread, or in an array of them."""
    total = 0 * thread + value.constant
    for atom, weight in value.terms:
        part = thread
        if atom.kind != "opaque":
            inner, divisor = atom.arguments
            part = _in_thread(inner, thread) // divisor if atom.kind == "div" else _in_thread(inner, thread) % divisor
        total = total + part * weight
    return total


def _in_every_thread(context: Context, values: Elements) -> Any:
    """With the threads on a new first axis."""
    threads = np.arange(context.threads)
    distinct = {value: _in_thread(value, threads) for value in set(values.flat)}
    return np.stack([distinct[value] for value in values.flat], 1).reshape(-1, *values.shape)
