"""Elementwise ops on one thread's elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.ir.function import Function
from flydsl.layouts import Layout
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic import assembly
from flydsl.lowering.emit.arithmetic.floats import fp8_pair_as_f16, narrow, narrow_integers, widen
from flydsl.lowering.emit.context import Context, Elements, Fragment, array, each, single
from flydsl.lowering.thread import integer_arithmetic, primitives
from flydsl.lowering.thread.builder import Operation, Reg
from flydsl.lowering.thread.scalars import Element, symbol

ON_FLOATS: dict[str, Operation] = {
    "add": "arith.addf",
    "sub": "arith.subf",
    "mul": "arith.mulf",
    "div": "arith.divf",
    "neg": "arith.negf",
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "fmin": primitives.FMIN,
    "fmax": primitives.FMAX,
    "abs": "llvm.intr.fabs",
    "sqrt": "llvm.intr.sqrt",
    "floor": "llvm.intr.floor",
    "ceil": "llvm.intr.ceil",
    "trunc": "llvm.intr.trunc",
    "round": "llvm.intr.roundeven",
}

_Paired = ops.PairedBinary | ops.PairedWidening


def emit(context: Context, op: ops.Elementwise, layout: Layout, inputs: Sequence[Fragment]) -> Fragment:
    dtype, shape = op.result.type
    if not isinstance(op, ops.Cast | _Paired):
        return Fragment.filled(dtype, shape, layout, apply(context, op, [x.elements for x in inputs]))
    # These make two results at a time, so they go in the order in which the results are best packed.
    whole = [Fragment.filled(x.dtype, shape, layout, x.elements) for x in inputs]
    operands = [array(x.in_packing_order(), [x.elements.size]) for x in whole]
    return whole[0].refilled(list(apply(context, op, operands)), dtype)


def apply(context: Context, op: ops.Elementwise, operands: Sequence[Elements]) -> Elements:
    if isinstance(op, _Paired):
        return _in_pairs(context, op, np.broadcast_arrays(*operands))
    if isinstance(op, ops.Cast) and op.dtype.is_float and not op.dtype.is_wide_float:
        return array(_narrow(context, op, list(operands[0].flat)), operands[0].shape)
    return each(functools.partial(_element, context, op), *operands)


def call(context: Context, function: Function, arguments: Sequence[Elements]) -> list[Elements]:
    """The arguments broadcast together. A result has only the axes of those that it depends on."""
    known = dict(zip(function.body.arguments, arguments, strict=True))
    for op in function.body.ops:
        assert isinstance(op, ops.Elementwise)
        known[op.result] = apply(context, op, [known[value] for value in op.operands])
    return [known[value] for value in function.body.yields]


def _narrow(context: Context, op: ops.Cast, elements: Sequence[Any]) -> list[Element]:
    if op.x.dtype is dtypes.f32:
        return narrow(context, elements, op.dtype)
    return narrow_integers(context, [_as_integer(element) for element in elements], op.dtype)


def _as_integer(element: Element) -> Affine:
    """A bool is 0 or 1."""
    return element if isinstance(element, Affine) else symbol(element.resize(32), 0, 1)


def _in_pairs(context: Context, op: _Paired, operands: Sequence[Elements]) -> Elements:
    dtype = op.result.dtype
    source = op.operands[0].dtype
    columns = [list(operand.flat) for operand in operands]
    results: list[Element] = []
    for start in range(0, operands[0].size, 2):
        words = [context.scalars.pack(column[start : start + 2], source)[0] for column in columns]
        if isinstance(op, ops.PairedBinary):
            pair = words[0].call(primitives.PAIRWISE, words[1], kind=op.kind, dtype=dtype.name)
        else:
            pair = fp8_pair_as_f16(context, words[0])
        results += context.scalars.unpack([pair], dtype, 2)
    return array(results[: operands[0].size], operands[0].shape)


def _element(context: Context, op: ops.Elementwise, *operands: Element) -> Element:
    scalars = context.scalars
    first = operands[0]
    match op:
        case ops.Binary() | ops.Unary() | ops.Compare():
            return _arithmetic(context, op, operands)
        case ops.Fma():
            a, b, c = (scalars.register(operand, op.a.dtype) for operand in operands)
            return a.call("llvm.intr.fma", b, c)
        case ops.Select():
            return scalars.select(scalars.register(first, dtypes.bool), operands[1], operands[2], op.then.dtype)
        case ops.Cast():
            return _cast(context, first, op.x.dtype, op.dtype)
        case ops.Bitcast() if isinstance(first, Affine) and not op.dtype.is_wide_float:
            return integer_arithmetic.bounded(scalars, integers.wrap(first, op.dtype, overflow=False))
        case ops.Bitcast() if op.dtype.bits == 64:
            bits = scalars.register(first, op.x.dtype).bitcast(primitives.register_type(op.dtype))
            return scalars.element(bits, op.dtype)
        case ops.Bitcast():
            return scalars.unpack(scalars.pack(operands, op.x.dtype), op.dtype, 1)[0]
        case ops.Execute():
            instruction = op.instruction
            regs = list(map(scalars.register, operands, instruction.operands))
            result = context.builder.pure(instruction.primitive, regs, primitives.register_type(instruction.result))
            return scalars.element(result, instruction.result)
        case ops.Assembly():
            meant = call(context, op.meaning, list(map(single, operands)))
            return assembly.emit(context, op, operands, [result.item() for result in meant])
        case ops.Broadcast():
            return first
    raise AssertionError(f"nothing emits {op.name}")


def _arithmetic(context: Context, op: ops.Unary | ops.Binary | ops.Compare, operands: Sequence[Element]) -> Element:
    if symbolic := [operand for operand in operands if isinstance(operand, Affine)]:
        if isinstance(op, ops.Compare):
            return integer_arithmetic.compare(context.scalars, op.kind, *symbolic)
        return integer_arithmetic.apply(context.scalars, op, symbolic)
    first, *others = (operand for operand in operands if isinstance(operand, Reg))
    if isinstance(op, ops.Compare):
        return first.compare(op.kind, others[0])
    if first.is_float:
        return first.call(ON_FLOATS[op.kind], *others)
    if op.kind == "xor" and others[0].constant:
        return ~first
    return integer_arithmetic.BITWISE[op.kind](first, others[0])


def _cast(context: Context, element: Element, source: DType, dtype: DType) -> Element:
    """To f32, f64 or an integer."""
    scalars = context.scalars
    if source is dtypes.bool:
        element = _as_integer(element)
    if source.is_float and not source.is_wide_float:
        return widen(context, element, source)
    if isinstance(element, Reg) and dtype.is_float:
        return element.as_float(dtype.name)
    if isinstance(element, Reg):
        return scalars.element(_to_integer(element, dtype), dtype)
    if dtype.is_integer:
        return integers.wrap(element, dtype, overflow=False)
    conversion = "arith.sitofp" if element.low < 0 else "arith.uitofp"
    return context.builder.pure(conversion, [scalars.exact(element)], dtype.name)


def _to_integer(x: Reg, dtype: DType) -> Reg:
    """Towards zero, saturating, and 0 for NaN."""
    signed = dtype.kind == "int"
    whole = x.builder.pure(primitives.TO_INTEGER, [x], primitives.register_type(dtype), signed=signed)
    if dtype.bits >= 32:
        return whole
    low, high = dtype.integer_range
    return whole.call("arith.minsi", high).call("arith.maxsi", low) if signed else whole.call("arith.minui", high)
