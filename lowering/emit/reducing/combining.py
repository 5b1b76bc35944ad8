"""What scans and reductions in order share: a tuple of tiles as one thread holds it, and the ways to move that.

Here the op's axis is the last. A thread's registers along it are its *items*. An item starts as one element, and comes
to stand for a stretch of them as the axis's factors are dealt with, from the least significant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.layouts import Factors, Layout, split_at_wave
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic import elementwise
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.emit.transfers import moves
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, symbol, symbol_like, word_count

Item = list[Elements]  # for each tile of the tuple, an array over the registers of the other axes


class Row(NamedTuple):
    items: list[Item]
    factors: Factors  # of the axis, with none that spans both lanes and waves
    size: int  # of the axis, without the layout's overhang


class Combiner:
    def __init__(self, context: Context, op: ops.Combining, inputs: Sequence[Fragment]) -> None:
        self.context = context
        self._op = op
        self._tiles = inputs[: len(op.tiles)]
        self._captured = [scalar.elements for scalar in inputs[len(op.tiles) :]]
        self._dtypes = [tile.dtype for tile in self._tiles]

    @property
    def row(self) -> Row:
        axis = self._op.axis
        factors = split_at_wave(self._tiles[0].layout.axes[axis], self.context.wave)
        return Row(_items([tile.elements for tile in self._tiles], axis), factors, self._op.shape[axis])

    def results(self, items: Sequence[Item], layout: Layout) -> list[Fragment]:
        columns = zip(self._op.results, zip(*items))
        return [Fragment(*value.type, layout, np.stack(column, self._op.axis)) for value, column in columns]

    def __call__(self, left: Item, right: Item) -> Item:
        made = elementwise.call(self.context, self._op.combine, [*left, *right, *self._captured])
        return [each(self._settled, np.broadcast_to(elements, left[0].shape)) for elements in made]

    def _settled(self, element: Element) -> Element:
        """In a register: a partial result may wrap around, which is no mistake even if the whole becomes an index."""
        if isinstance(element, Reg) or not element.terms:
            return element
        return symbol_like(self.context.scalars.exact(element), element)

    def join(self, left: Item, right: Item, are_both_there: Reg, alone: Item) -> Item:
        """There is no identity to stand in for a side that is missing, so `alone` is what remains then."""
        return alone if are_both_there.constant == 0 else self.select(are_both_there, self(left, right), alone)

    def select(self, condition: Reg, then: Item, otherwise: Item) -> Item:
        choose = self.context.scalars.select
        return [each(choose, condition, a, b, dtype) for a, b, dtype in zip(then, otherwise, self._dtypes)]

    def from_lane(self, item: Item, lane: Affine) -> Item:
        return self._across_lanes(item, lambda reg: self.context.from_lane(reg, lane))

    def butterfly(self, item: Item, distance: int) -> Item:
        send = functools.partial(self.context.intrinsics.butterfly, distance=distance)
        return self._across_lanes(item, lambda reg: self.context.across_lanes(reg, send))

    def _across_lanes(self, item: Item, send: Callable[[Reg], Reg]) -> Item:
        def sent(element: Element) -> Element:
            if isinstance(element, Reg):
                return send(element)
            if not element.terms:
                return element
            return symbol_like(send(self.context.scalars.exact(element)), element)

        return [each(sent, elements) for elements in item]

    def gather(self, totals: Sequence[Item]) -> Row:
        """Every wave's totals, in every wave. It takes them from the first of the lanes that share a stretch."""
        (move,) = self.context.schedule.conversions.moves_within(self._op)
        columns = [np.stack(column, -1) for column in zip(*totals)]
        words = np.concatenate(list(map(self._as_words, columns, self._dtypes)), -1)
        gathered = moves.move(self.context, Fragment(dtypes.u32, *move.request.source, words), move)
        ends = np.cumsum([word_count(dtype) for dtype in self._dtypes])
        tiles = list(map(self._from_words, np.split(gathered.elements, ends[:-1], -1), self._dtypes, columns))
        return Row(_items(tiles, -1), gathered.layout.axes[-2], gathered.shape[-2])

    def _as_words(self, elements: Elements, dtype: DType) -> Elements:
        scalars = self.context.scalars
        words = (scalars.element(word, dtypes.u32) for x in elements.flat for word in scalars.pack([x], dtype))
        return array(words, (*elements.shape, word_count(dtype)))

    def _from_words(self, words: Elements, dtype: DType, sent: Elements) -> Elements:
        scalars = self.context.scalars
        rows = ([scalars.register(word, dtypes.u32) for word in row] for row in words.reshape(-1, word_count(dtype)))
        elements = array((scalars.unpack(row, dtype, 1)[0] for row in rows), words.shape[:-1])
        if not dtype.is_integer:
            return elements
        # They keep their range, so that they can index cheaply. The overhang reads as zero.
        low = min(0, *(element.low for element in sent.flat))
        high = max(0, *(element.high for element in sent.flat))
        return each(lambda element: symbol(scalars.register(element, dtype), low, high), elements)


def _items(tiles: Sequence[Elements], axis: int) -> list[Item]:
    moved = [np.moveaxis(tile, axis, 0) for tile in tiles]
    return [[tile[index, ...] for tile in moved] for index in range(len(moved[0]))]
