"""The thread's registers of each value of the tile IR."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flydsl.ir import Op, Value, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.emit.arithmetic import elementwise
from flydsl.lowering.emit.context import Context, Elements, Fragment, single
from flydsl.lowering.emit.transfers import moves
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.emit.transfers.units import MatrixUnit
from flydsl.lowering.plan.layout.conversions import Site
from flydsl.lowering.plan.layout.layouts import SCALAR
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.thread.scalars import Element


class Tiles:
    def __init__(self, context: Context, stages: Stages, matrix_unit: MatrixUnit | None) -> None:
        self._context = context
        self._matrix_unit = matrix_unit
        self._stages = stages
        self._made: dict[Value, list[Fragment]] = {}

    def define(self, value: Value, fragment: Fragment) -> None:
        self._made.setdefault(value, []).append(fragment)
        if not value.shape and isinstance(scalar := fragment.elements[()], Affine):
            self._context.common_atoms.update(atom for atom, _ in scalar.terms)

    def redefine(self, value: Value, fragment: Fragment) -> None:
        self._made[value] = [fragment]

    def define_scalar(self, value: Value, element: Element) -> None:
        self.define(value, Fragment(value.dtype, (), SCALAR, single(element)))

    @contextlib.contextmanager
    def known_as(self, value: Value, element: Element) -> Iterator[None]:
        """For a while, a scalar has another form, of which more is known."""
        outer = self._made.pop(value)
        self.define_scalar(value, element)
        yield
        self._made[value] = outer

    def as_made(self, value: Value) -> Fragment:
        return self._made[value][0]

    def scalar(self, value: Value) -> Any:
        return self.as_made(value).elements[()]

    def fragment(self, site: Site, value: Value, layout: Layout) -> Fragment:
        """A value in the layout that the schedule has it in at this site."""
        for made in self._made.get(value, ()):
            if made.layout == layout:
                return made
        return self._context.builder.once(("fragment", value, layout), lambda: self._obtain(site, value, layout))

    def _obtain(self, site: Site, value: Value, layout: Layout) -> Fragment:
        schedule = self._context.schedule
        if value in schedule.layouts.rematerialised:
            elements = self.evaluate(value, self._context.coordinates(layout))
            return Fragment.filled(value.dtype, value.shape, layout, elements)
        planned = schedule.conversions.before[site]
        (move,) = (each.move for each in planned if each.value is value and each.layout == layout)
        return moves.move(self._context, self.as_made(value), move, self._matrix_unit)

    def convert(self, site: Op, only_hoisted: bool = False) -> None:
        """Makes the site's conversions now, rather than as each is first wanted."""
        for conversion in self._context.schedule.conversions.before.get(site, ()):
            if conversion.is_hoisted or not only_hoisted:
                self.fragment(site, conversion.value, conversion.layout)

    def evaluate(self, value: Value, coordinates: Sequence[Any]) -> Elements:
        """A scalar, or a rematerialised tile's elements at symbolic coordinates."""
        if not value.shape:
            return self.as_made(value).elements
        grid = [each if isinstance(each, np.ndarray) else single(Affine() + each) for each in coordinates]
        key = "evaluated", value, *((each.shape, *each.flat) for each in grid)
        assert value.op is not None
        return self._context.builder.once(key, functools.partial(self._evaluate, value.op, grid))

    def _evaluate(self, op: Op, grid: Sequence[Elements]) -> Elements:
        if isinstance(op, ops.Iota):
            return grid[0]
        if isinstance(op, ring_ops.ReadStaged):
            return self._stages.read(op.tile, grid)
        operands = [self.evaluate(value, source_coordinates(op, value, grid)) for value in op.operands]
        return elementwise.apply(self._context, op, operands) if isinstance(op, ops.Elementwise) else operands[0]
