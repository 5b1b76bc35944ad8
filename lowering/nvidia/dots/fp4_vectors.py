"""MXFP4 times one vector, whose time goes on decoding. So the weights are never multiplied, not even by their scales.

A few shifts and masks put an FP4 value's bits into an f16 or a bf16, where it reads too small by a power of two. Each
group of 32 is summed like that, in a column of its own, and the sum is then scaled in f32. In bf16 the sum would
underflow, so the vector is first raised by 2^100. If the wave has an element too large for that, it is left as it is,
and sums keep nothing below 2^-23.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.layouts import Layout, cover, divide, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic.products import partial_sums
from flydsl.lowering.emit.context import Context, Elements, Fragment
from flydsl.lowering.nvidia.fp4 import BOTH_EXPONENTS, FP4_ORDER, tiny_pairs
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.products import FP4_WORD, Product, plan_product
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element

_GROUP = 32
_RAISED = 100
_BIAS = 127  # of bf16 and f32


class VectorProduct(NamedTuple):
    product: Product


class _Vector(NamedTuple):
    runs: list[list[Reg]]  # as the instruction takes them
    shortfall: Reg  # how many times too small the products will be


def plan(dot: ops.Dot, setting: Setting) -> DotPlan | None:
    rows, columns = dot.result.shape[-2:]
    scale = dot.a_scale
    if "fp4_vectors" not in setting.target.features or dot.b.dtype.bits != 16 or columns > 1 or rows <= 8:
        return None
    if dot.a.dtype is not dtypes.f4e2m1 or dot.groups != {0: _GROUP} or not scale or scale.dtype is not dtypes.e8m0:
        return None
    with_f32_scales = copy.copy(dot)  # which go on the sums
    with_f32_scales.a_scale = dataclasses.replace(scale, dtype=dtypes.f32)
    with_f32_scales.compute = dot.b.dtype
    product = plan_product(with_f32_scales, setting.target, setting.threads)

    _, groups = divide(product.operands[0].axes[-1], _GROUP) or ((), ())
    split = [factor for factor in groups if factor.stride]
    where_sums_land = Layout((*product.scales[0].layout.axes[:-1], cover([*split, *product.fold], extent(groups))))
    product = dataclasses.replace(product, scales={0: dataclasses.replace(product.scales[0], layout=where_sums_land)})
    description = f"{product.instruction.mnemonic} on unscaled MXFP4"
    return DotPlan(description, VectorProduct(product), product.inputs, product.result)


def multiply(context: Context, product: Product, inputs: Sequence[Fragment]) -> Fragment:
    a, b, start, scale = inputs
    context.note(f"multiplies by {product.instruction.mnemonic}, and scales the sums")
    sums = partial_sums(start, a)
    folded, *batches, rows, _ = sums.shape
    steps_in_run = extent(product.fold)

    def for_every_batch(elements: Elements) -> Elements:
        return np.broadcast_to(elements, (*batches, *elements.shape[-2:]))

    depth_axis = len(a.shape) - 1
    weights = for_every_batch(a.elements)
    vectors = for_every_batch(context.without_overhang(b, depth_axis, 0))
    scales = for_every_batch(context.without_overhang(scale, depth_axis, dtypes.encode(1.0, dtypes.e8m0)))
    for batch in np.ndindex(*batches):
        vector = _vector(context, vectors[batch][0], b.dtype)
        for top in range(0, rows, 2):
            steps = list(zip(*(context.scalars.pack(list(row), a.dtype) for row in weights[batch][top : top + 2])))
            for index, run in enumerate(vector.runs):
                own_steps = steps[index * steps_in_run : (index + 1) * steps_in_run]
                for (row, column), value in _group_sums(context, product, own_steps, run, folded).items():
                    factor = _factor(context, scales[batch][top + row, index * folded + column])
                    place = column, *batch, top + row, 0
                    sums[place] = (value * vector.shortfall).call("llvm.intr.fma", factor, sums[place])
    return dataclasses.replace(start, elements=sums.reshape(product.result.registers))


def _factor(context: Context, scale: Element) -> Reg:
    """As `widen` gives it, but sparing the integer unit, which the decoding fills. Infinity times 0 makes 255 NaN."""
    power = (context.scalars.register(scale, dtypes.e8m0) << 23).call("arith.maxui", 1 << 22).bitcast("f32")
    return power.call("llvm.intr.fma", 0, power)


def _vector(context: Context, elements: Elements, dtype: DType) -> _Vector:
    builder = context.builder
    ordered = elements.reshape(-1, FP4_WORD)[:, FP4_ORDER]
    runs = [context.scalars.pack(list(run), dtype) for run in ordered]
    if dtype is dtypes.f16:
        return _Vector(runs, builder.constant((_BIAS + 14) << 23, "f32"))
    raised = ((pair & (255 * BOTH_EXPONENTS)) + (_RAISED + 1) * BOTH_EXPONENTS for run in runs for pair in run)
    overflows = (functools.reduce(operator.or_, raised) & (256 * BOTH_EXPONENTS)).compare("ne", 0)
    all_fit = builder.pure(primitives.BALLOT, [overflows], "i32").compare("eq", 0)
    power = all_fit.select(builder.constant(_RAISED), 0)
    gain = (power + _BIAS) * BOTH_EXPONENTS
    shortfall = ((power.like(_BIAS + 126) - power) << 23).bitcast("f32")
    runs = [[pair.call(primitives.PAIRWISE, gain, kind="mul", dtype="bf16") for pair in run] for run in runs]
    return _Vector(runs, shortfall)


def _group_sums(
    context: Context, product: Product, steps: Sequence[Sequence[Reg]], run: list[Reg], columns: int
) -> dict[tuple[int, int], Reg]:
    """By row and column. A step is a word of each of a thread's two rows, and only its own column is of use."""
    zero = context.builder.constant(0, "f32")
    found: dict[tuple[int, int], Reg] = {}
    for step, words in enumerate(steps):
        pairs = [tiny_pairs(word, product.instruction.dtype) for word in words]
        sums = [zero] * 4
        for first in (0, 2):
            weights = [row[index] for index in (first, first + 1) for row in pairs]
            operands = [*weights, *run[first : first + 2], *sums]
            sums = context.builder.effect(product.instruction.primitive, operands, ["f32"] * 4)
        column = step % columns
        is_own = context.scalars.equal(Layout((product.fold,)).coordinate(0, context.thread, column), Affine(step))
        for row in range(2):
            value = sums[2 * row + column]
            so_far = found.get((row, column), zero)
            found[row, column] = is_own.select(value if so_far is zero else so_far + value, so_far)
    return found
