"""Scans: in series through a thread's registers, by shuffles across its wave, and through shared memory across waves.

On the way up, each factor of the axis joins neighbouring items into a *group*, and passes the groups' totals on. On the
way down, each group is handed its *carry*, the total of all that comes before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flydsl.ir import ops
from flydsl.layouts import Factor, Factors, Layout, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.reducing.combining import Combiner, Item, Row
from flydsl.lowering.thread.builder import Reg


def emit(context: Context, op: ops.Scan, inputs: Sequence[Fragment]) -> list[Fragment]:
    combiner = Combiner(context, op, inputs)
    return combiner.results(_Scanner(combiner, combiner.row, op.reverse).scan(), inputs[0].layout)


class _Level(NamedTuple):
    """One factor of the axis, and those above it."""

    factor: Factor
    above: Factors
    worth: int  # how many elements an item stands for


class _Scanner:
    """Items, digits and positions are counted in the scan's own direction, in which an overhang may come first."""

    def __init__(self, combiner: Combiner, row: Row, reverse: bool) -> None:
        self._combiner = combiner
        self._context = combiner.context
        self._scalars = combiner.context.scalars
        self._row = row
        self._reverse = reverse
        self._step = -1 if reverse else 1
        self._first = extent(row.factors) - row.size if reverse else 0  # the position of the first real element

    def scan(self) -> list[Item]:
        """Takes and gives the items in the registers' order."""
        items = self._row.items[:: self._step]
        factors = self._row.factors
        if not factors or factors[0].stride >= self._context.wave:
            factors = (Factor(1), *factors)
        level = _Level(factors[0], factors[1:], worth=1)
        groups = self._groups(items, level)
        carries = self._carries(groups, level)
        results = [
            self._after(carry, prefix, level, number)
            for number, (group, carry) in enumerate(zip(groups, carries))
            for prefix in group
        ]
        return results[:: self._step]

    def _digit(self, factor: Factor) -> Affine:
        digit = self._context.thread // factor.stride % factor.size
        return factor.size - 1 - digit if self._reverse else digit

    def _start(self, level: _Level, number: int) -> Affine:
        """The position at which one of the thread's groups starts."""
        count = extent(level.above)
        above = Layout((level.above,))
        register = above.registers[0] - 1 - number if self._reverse else number
        index: Affine = above.coordinate(0, self._context.thread, register)
        return (count - 1 - index if self._reverse else index) * (level.worth * level.factor.size)

    def _follows_something(self, position: Affine) -> Reg:
        return self._scalars.less(Affine(self._first), position)

    def _after(self, carry: Item | None, item: Item, level: _Level, number: int) -> Item:
        if carry is None:
            return item
        return self._combiner.join(carry, item, self._follows_something(self._start(level, number)), item)

    def _groups(self, items: Sequence[Item], level: _Level) -> list[list[Item]]:
        """Each group's items, combined with those before them in the group."""
        if level.factor.stride:
            return [[self._scan_lanes(item, level, number)] for number, item in enumerate(items)]
        size = level.factor.size
        runs = (items[first : first + size] for first in range(0, len(items), size))
        return [self._scan_registers(run, level, number) for number, run in enumerate(runs)]

    def _scan_registers(self, run: Sequence[Item], level: _Level, number: int) -> list[Item]:
        start = self._start(level, number)
        prefixes = [run[0]]
        for index, item in enumerate(run[1:], 1):
            is_real = self._follows_something(start + index * level.worth)
            prefixes.append(self._combiner.join(prefixes[-1], item, is_real, item))
        return prefixes

    def _scan_lanes(self, item: Item, level: _Level, number: int) -> Item:
        digit = self._digit(level.factor)
        own = self._start(level, number) + digit * level.worth
        for bit in range(level.factor.size.bit_length() - 1):
            distance = 1 << bit
            reaches = self._scalars.less_equal(Affine(distance), digit)
            if self._first:
                reaches &= self._follows_something(own - (distance - 1) * level.worth)
            item = self._combiner.join(self._from_digit(item, level.factor, digit - distance), item, reaches, item)
        return item

    def _from_digit(self, item: Item, factor: Factor, digit: Affine | int) -> Item:
        steps = (digit - self._digit(factor)) * self._step
        return self._combiner.from_lane(item, self._context.thread + steps * factor.stride)

    def _from_previous_lane(self, item: Item, factor: Factor) -> Item:
        """The first lane gets the last one's."""
        return self._from_digit(item, factor, (self._digit(factor) - 1) % factor.size)

    def _total(self, group: Sequence[Item], level: _Level, is_gathered: bool) -> Item:
        factor = level.factor
        if not factor.stride:
            return group[-1]
        if not is_gathered:
            return self._from_digit(group[0], factor, factor.size - 1)
        # Only the lowest lane needs it. That one has it already, or gets it from a shuffle that the carries need too.
        return group[0] if self._reverse else self._from_previous_lane(group[0], factor)

    def _carries(self, groups: Sequence[Sequence[Item]], below: _Level) -> Sequence[Item | None]:
        """One for each group. It is arbitrary, or None, for a group that follows nothing."""
        if not below.above:
            return [None]
        level = _Level(below.above[0], below.above[1:], below.worth * below.factor.size)
        is_gathered = level.factor.stride >= self._context.wave
        totals = [self._total(group, below, is_gathered) for group in groups]
        if is_gathered:
            return self._carries_across_waves(totals, below.above)
        larger = self._groups(totals, level)
        carries: list[Item | None] = []
        for number, (group, outer) in enumerate(zip(larger, self._carries(larger, level))):
            if level.factor.stride:
                carries.append(self._carry_across_lanes(group[0], outer, level, number))
            else:
                carries += [outer, *(self._after(outer, prefix, level, number) for prefix in group[:-1])]
        return carries

    def _carry_across_lanes(self, prefix: Item, outer: Item | None, level: _Level, number: int) -> Item:
        carry = self._after(outer, self._from_previous_lane(prefix, level.factor), level, number)
        is_first = self._scalars.equal(self._digit(level.factor), Affine())
        return carry if outer is None else self._combiner.select(is_first, outer, carry)

    def _carries_across_waves(self, totals: Sequence[Item], factors: Factors) -> list[Item]:
        """Every wave scans all the totals, and each stretch then takes the result of the one before it."""
        row = self._combiner.gather(totals[:: self._step])
        scanned = row._replace(items=_Scanner(self._combiner, row, self._reverse).scan())
        carries = [self._neighbour(scanned, Layout((factors,)), register) for register in range(len(totals))]
        return carries[:: self._step]

    def _neighbour(self, row: Row, own: Layout, register: int) -> Item:
        """The item of a row that comes just before the position which this thread's register has in another layout."""
        context = self._context
        layout = Layout((row.factors,))
        positions = own.coordinate(0, np.arange(context.threads), register) - self._step
        _, (registers,) = layout.locate([positions[(positions >= 0) & (positions < row.size)]])
        holder, (wanted,) = layout.locate([own.coordinate(0, context.thread, register) - self._step])
        lane = context.thread - layout.first_replica(context.thread) + holder
        found = None
        for option in np.unique(registers).tolist():
            item = self._combiner.from_lane(row.items[option], lane) if layout.thread_factors else row.items[option]
            is_wanted = self._scalars.equal(wanted, Affine(option))
            found = item if found is None else self._combiner.select(is_wanted, item, found)
        return found or row.items[0]
