"""Reductions and scans: through a thread's registers, then the lanes of its wave, then the waves."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.layouts import Factor, Factors, Layout, extent, fit, split_at_wave
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each
from flydsl.lowering.emit.moves import convert
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import symbol

_MAX_BALLOTS = 4  # counting by ballots beats adding and shuffling for this many registers of zeros and ones
_MAX_GATHERED = 16  # partial results that one thread collects from the waves, if lanes can share the work


def combine(kind: str, dtype: DType, a: Reg, b: Reg) -> Reg:
    if kind in ("add", "mul"):
        return a + b if kind == "add" else a * b
    return a.call(f"arith.{kind}{'imumf' if dtype.is_float else 'si' if dtype.kind == 'int' else 'ui'}", b)


def _identity(kind: str, dtype: DType) -> int:
    if dtype.is_float:
        return dtypes.encode({"add": -0.0, "mul": 1.0, "min": math.inf, "max": -math.inf}[kind], dtype)
    return {"add": 0, "mul": 1, "min": dtype.integer_range[1], "max": dtype.integer_range[0]}[kind]


def _tree(kind: str, dtype: DType, regs: Sequence[Reg]) -> Reg:
    half = len(regs) // 2
    return combine(kind, dtype, _tree(kind, dtype, regs[:half]), _tree(kind, dtype, regs[half:])) if half else regs[0]


def reduce(context: Context, source: Fragment, axis: int, kind: str) -> Fragment:
    """Every thread that held a part of a row gets its result, with the same bits."""
    dtype, wave, scalars = source.dtype, context.wave, context.scalars
    factors = split_at_wave(source.layout.axes[axis], wave)
    lanes = tuple(factor for factor in factors if 0 < factor.stride < wave)
    waves = tuple(factor for factor in factors if factor.stride >= wave)
    held = np.moveaxis(
        context.without_overhang(source, axis, scalars.constant(_identity(kind, dtype), dtype)), axis, -1
    )
    # Replicas do not change an extreme, so lanes that hold them may join in.
    is_alone = kind in ("min", "max") and all(f.stride >= wave for f in source.layout.replace(axis, ()).thread_factors)
    is_whole = extent(lanes) == wave or (is_alone and extent(lanes) > 2)
    rows = (_reduce_in_wave(context, list(r), dtype, kind, lanes, is_whole) for r in held.reshape(-1, held.shape[-1]))
    partial = Fragment(
        dtype,
        (*source.shape[:axis], extent(waves), *source.shape[axis + 1 :]),
        source.layout.replace(axis, waves),
        np.expand_dims(array((scalars.element(reg, dtype) for reg in rows), held.shape[:-1]), axis),
    )
    if not waves:
        return partial
    helpers: Factors = ()
    if extent(waves) * partial.elements.size > _MAX_GATHERED:
        helpers = tuple(f for f in split_at_wave(partial.layout.replicas(context.threads), wave) if f.stride < wave)
    gathered = partial.layout.replace(axis, fit(helpers, extent(waves)))
    if helpers == (Factor(wave, 1),) and dtype.is_integer:  # a whole wave can reduce in one instruction
        gathered = partial.layout.replace(axis, helpers)
    return reduce(context, convert(context, partial, gathered), axis, kind)


def _reduce_in_wave(
    context: Context, row: list[Reg | Affine], dtype: DType, kind: str, lanes: Factors, is_whole: bool
) -> Reg:
    scalars, primitives = context.scalars, context.primitives
    distances = [factor.stride << bit for factor in lanes for bit in range(factor.size.bit_length() - 1)]
    regs = [scalars.register(element, dtype) for element in row]
    counting = kind == "add" and all(isinstance(element, Affine) and element.within(0, 1) for element in row)
    if counting and len(distances) > 1 and len(row) <= _MAX_BALLOTS:
        return _tree(kind, dtype, [_count(context, reg.compare("ne", 0), distances).resize(reg.bits) for reg in regs])
    total = _tree(kind, dtype, regs)
    if is_whole and total.type == "i32" and (whole := primitives.reduce_wave(kind, total, dtype.kind == "int")):
        return whole
    for distance in distances:
        other = context.across_lanes(total, functools.partial(primitives.butterfly, distance=distance))
        total = combine(kind, dtype, total, other)
    return total


def _count(context: Context, flag: Reg, distances: Sequence[int]) -> Reg:
    """In how many of the lanes that differ from this one by these distances the flag is set."""
    votes = context.builder.pure("fly.ballot", [flag], f"i{context.wave}")
    varying = sum(distances)
    if varying != context.wave - 1:
        first = context.scalars.integer(context.thread % context.wave) & ~varying
        votes = votes >> first.resize(votes.bits) & sum(
            1 << lane for lane in range(context.wave) if not lane & ~varying
        )
    return votes.call("llvm.intr.ctpop")


def scan(context: Context, source: Fragment, axis: int, kind: str) -> Fragment:
    """Takes the axis's factors from the least significant. `totals` covers the factors done, for each of the rest."""
    dtype, scalars = source.dtype, context.scalars
    add = functools.partial(combine, kind, dtype)
    prefixes = np.moveaxis(each(lambda element: scalars.register(element, dtype), source.elements), axis, -1).copy()
    totals, others = prefixes.copy(), prefixes.shape[:-1]
    factors = split_at_wave(source.layout.axes[axis], context.wave)
    for done, factor in enumerate(factors, 1):
        if not factor.stride:
            parts, sums = prefixes.reshape(*others, -1, factor.size, prefixes.shape[-1] // totals.shape[-1]), totals
            sums = sums.reshape(*others, -1, factor.size)
            totals = sums[..., 0]
            for index in range(1, factor.size):
                parts[..., index, :] = each(add, totals[..., None], parts[..., index, :])
                totals = each(add, totals, sums[..., index])
            continue
        digit = context.thread // factor.stride % factor.size
        if factor.stride < context.wave:
            before, totals = _scan_lanes(context, totals, factor, digit, kind, dtype)
        else:
            remaining = [*source.layout.axes[:axis], *source.layout.axes[axis + 1 :], factors[done:]]
            before, totals = _scan_waves(context, totals, Layout.of([*remaining, [factor]]), digit, kind, dtype)
        follows = scalars.less(Affine(), digit)
        parts = prefixes.reshape(*totals.shape, -1)
        parts[...] = each(lambda earlier, own: follows.select(add(earlier, own), own), before[..., None], parts)  # noqa: B023
    elements = each(lambda reg: scalars.element(reg, dtype), np.moveaxis(prefixes, -1, axis))
    return Fragment(dtype, source.shape, source.layout, elements)


def _scan_lanes(
    context: Context, totals: Elements, factor: Factor, digit: Affine, kind: str, dtype: DType
) -> tuple[Elements, Elements]:
    """What the lanes before this one add up to, and what all of them do."""

    def fetch(regs: Elements, steps: Affine | int) -> Elements:
        return each(context.from_lane, regs, context.thread + steps * factor.stride)

    for bit in range(factor.size.bit_length() - 1):
        reaches = context.scalars.less_equal(Affine(1 << bit), digit)
        added = each(functools.partial(combine, kind, dtype), fetch(totals, -(1 << bit)), totals)
        totals = each(reaches.select, added, totals)
    return fetch(totals, -1), fetch(totals, factor.size - 1 - digit)


def _scan_waves(
    context: Context, totals: Elements, layout: Layout, digit: Affine, kind: str, dtype: DType
) -> tuple[Elements, Elements]:
    """The same for waves, which `layout` has on its last axis."""
    scalars, count = context.scalars, layout.extents[-1]
    held = Fragment(dtype, layout.extents, layout, each(lambda reg: scalars.element(reg, dtype), totals[..., None]))
    gathered = convert(context, held, layout.replace(len(layout.axes) - 1, [Factor(count)])).elements
    regs = each(lambda element: scalars.register(element, dtype), gathered)
    before = total = regs[..., 0]
    for index in range(1, count):
        before = each(scalars.equal(digit, Affine(index)).select, total, before)
        total = each(functools.partial(combine, kind, dtype), total, regs[..., index])
    return before, total


def with_known_range(result: Fragment, source: Fragment, axis: int, kind: str) -> Fragment:
    """Gives an integer reduction or scan the range that follows from its source's, so that it can index cheaply."""
    if not source.dtype.is_integer or kind == "mul":
        return result
    low, high = min(e.low for e in source.elements.flat), max(e.high for e in source.elements.flat)
    if kind == "add":
        count = source.layout.extents[axis]
        low, high = min(low, 0) * count, max(high, 0) * count
    if low < source.dtype.integer_range[0] or high > source.dtype.integer_range[1]:
        return result
    narrowed = each(lambda e: symbol(e.sole_atom.arguments[0], low, high) if e.sole_atom else e, result.elements)
    return Fragment(result.dtype, result.shape, result.layout, narrowed)
