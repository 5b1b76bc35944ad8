"""Reductions whose order does not matter: through a thread's registers, then the lanes of its wave, then the waves."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.layouts import Factors, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.lanes import lane_distances, lane_factors, wave_factors
from flydsl.lowering.emit.arithmetic.elementwise import ON_FLOATS
from flydsl.lowering.emit.context import Context, Fragment, array, each
from flydsl.lowering.emit.transfers import moves
from flydsl.lowering.plan.layout.scatter import Scatter, plan_scatter
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.intrinsics import Intrinsics
from flydsl.lowering.thread.scalars import Element, symbol

_MAX_BALLOTS = 4  # counting by ballots beats adding and shuffling for this many registers of zeros and ones
_FLOAT_IDENTITIES = {"add": -0.0, "mul": 1.0, "min": math.inf, "max": -math.inf, "fmin": math.nan, "fmax": math.nan}
_EXTREME_SUFFIXES = {"int": "si", "uint": "ui"}


@dataclass(frozen=True)
class _Combiner:
    kind: ops.Combiner
    dtype: DType
    intrinsics: Intrinsics

    def __call__(self, a: Reg, b: Reg) -> Reg:
        if self.dtype.is_float:
            return a.call(ON_FLOATS[self.kind], b)
        if self.kind == "add":
            return a + b
        if self.kind == "mul":
            return a * b
        return a.call(f"arith.{self.kind}{_EXTREME_SUFFIXES[self.dtype.kind]}", b)

    @property
    def identity(self) -> int:
        if self.dtype.is_float:
            return dtypes.encode(_FLOAT_IDENTITIES[self.kind], self.dtype)
        low, high = self.dtype.integer_range
        return {"add": 0, "mul": 1, "min": high, "max": low}[self.kind]

    def tree(self, regs: Sequence[Reg]) -> Reg:
        is_f32_extreme = self.dtype is dtypes.f32 and self.kind in ("min", "max")
        if is_f32_extreme and (found := self.intrinsics.extreme(self.kind, regs)):
            return found
        half = len(regs) // 2
        return self(self.tree(regs[:half]), self.tree(regs[half:])) if half else regs[0]


def emit(context: Context, op: ops.Reduce, source: Fragment) -> Fragment:
    combine = _Combiner(op.kind, source.dtype, context.intrinsics)
    scatter = plan_scatter(op, source.layout, context.schedule.target)
    shared_out = _share_out(context, source, op.axis, combine, scatter) if scatter.swaps else source
    result = _reduce_in_waves(context, shared_out, op.axis, combine)
    for gather in context.schedule.conversions.moves_within(op):
        result = _reduce_in_waves(context, moves.move(context, result, gather), op.axis, combine)
    return _with_known_range(result, source, op)


def _share_out(context: Context, source: Fragment, axis: int, combine: _Combiner, scatter: Scatter) -> Fragment:
    """Reduces each thread's registers along the axis, and then makes the swaps."""
    rows = np.moveaxis(context.without_overhang(source, axis, combine.identity), axis, -1)
    totals = array((combine.tree(list(row)) for row in rows.reshape(-1, rows.shape[-1])), rows.shape[:-1])
    totals = np.expand_dims(totals, axis)
    for distance, shared_axis in scatter.swaps:
        is_lower = context.scalars.equal(context.thread // distance % 2, Affine())
        swap = functools.partial(context.intrinsics.butterfly, distance=distance)
        first, second = np.split(totals, 2, shared_axis)
        received = each(context.across_lanes, each(is_lower.select, second, first), swap)
        totals = each(combine, each(is_lower.select, first, second), received)
    shape = (*source.shape[:axis], scatter.layout.extents[axis], *source.shape[axis + 1 :])
    return Fragment(source.dtype, shape, scatter.layout, totals)


def _reduce_in_waves(context: Context, source: Fragment, axis: int, combine: _Combiner) -> Fragment:
    """Leaves one element along the axis for each wave that holds a part of it. All its lanes get the same bits."""
    wave = context.wave
    lanes = lane_factors(source.layout.axes[axis], wave)
    waves = wave_factors(source.layout.axes[axis], wave)
    # Replicas do not change an extreme, so lanes that hold them may join in.
    has_one_row = all(factor.stride >= wave for factor in source.layout.replace(axis, ()).thread_factors)
    takes_replicas = combine.kind not in ("add", "mul") and has_one_row and extent(lanes) > 2
    is_whole_wave = extent(lanes) == wave or takes_replicas
    held = np.moveaxis(context.without_overhang(source, axis, combine.identity), axis, -1)
    results = [
        context.scalars.element(_reduce_row(context, list(row), combine, lanes, is_whole_wave), source.dtype)
        for row in held.reshape(-1, held.shape[-1])
    ]
    shape = (*source.shape[:axis], extent(waves), *source.shape[axis + 1 :])
    elements = np.expand_dims(array(results, held.shape[:-1]), axis)
    return Fragment(source.dtype, shape, source.layout.replace(axis, waves), elements)


def _reduce_row(context: Context, row: list[Element], combine: _Combiner, lanes: Factors, is_whole_wave: bool) -> Reg:
    distances = lane_distances(lanes)
    regs = [context.scalars.register(element, combine.dtype) for element in row]
    is_count = combine.kind == "add" and all(isinstance(element, Affine) and element.within(0, 1) for element in row)
    if is_count and len(distances) > 1 and len(row) <= _MAX_BALLOTS:
        return combine.tree([_count(context, reg.compare("ne", 0), distances).resize(reg.bits) for reg in regs])
    total = combine.tree(regs)
    if is_whole_wave and total.type == "i32":
        at_once = context.intrinsics.reduce_wave(combine.kind, total, signed=combine.dtype.kind == "int")
        if at_once:
            return at_once
    for distance in distances:
        other = context.across_lanes(total, functools.partial(context.intrinsics.butterfly, distance=distance))
        total = combine(total, other)
    return total


def _count(context: Context, flag: Reg, distances: Sequence[int]) -> Reg:
    """In how many of the lanes that differ from this one by these distances the flag is set."""
    votes = context.builder.pure(primitives.BALLOT, [flag], f"i{context.wave}")
    varying = sum(distances)
    if varying != context.wave - 1:
        first = context.scalars.integer(context.thread % context.wave) & ~varying
        members = sum(1 << lane for lane in range(context.wave) if not lane & ~varying)
        votes = (votes >> first.resize(votes.bits)) & members
    return votes.call("llvm.intr.ctpop")


def _with_known_range(result: Fragment, source: Fragment, op: ops.Reduce) -> Fragment:
    """Gives an integer result the range that follows from its source's, so that it can index cheaply."""
    if not source.dtype.is_integer or op.kind == "mul":
        return result
    low = min(element.low for element in source.elements.flat)
    high = max(element.high for element in source.elements.flat)
    if op.kind == "add":
        count = source.layout.extents[op.axis]
        low = min(low, 0) * count
        high = max(high, 0) * count
    least, most = source.dtype.integer_range
    if low < least or high > most:
        return result

    def narrowed(element: Affine) -> Affine:
        return symbol(element.sole_atom.arguments[0], low, high) if element.sole_atom else element

    return dataclasses.replace(result, elements=each(narrowed, result.elements))
