"""MXFP4 times one vector, whose time goes on decoding. So the weights are never multiplied, not even by their scales.

A few shifts and masks put an FP4 value's bits into an f16 or a bf16, where it reads too small by a power of two. Each
group of 32 is summed like that, in a column of its own, and the sum is then scaled in f32. In bf16 the sum would
underflow, so the vector is first raised by 2^100. If the wave has an element too large for that, it is left as it is,
and sums keep nothing below 2^-23.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np

from flydsl import dtypes
from flydsl.ir import Op, Value
from flydsl.layouts import Layout, Shape, cover, divide, extent
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Elements, Fragment
from flydsl.lowering.nvidia.primitives import BOTH_EXPONENTS, Primitives, tiny_pairs
from flydsl.lowering.plan.dots import FP4_WORD, DotPlan, plan_dot, scale_groups
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element

_GROUP, _RAISED = 32, 100


@dataclasses.dataclass(frozen=True)
class VectorPlan:
    product: DotPlan

    @property
    def result(self) -> Layout:
        return self.product.result

    @property
    def inputs(self) -> list[Layout]:
        return self.product.inputs


def plan(op: Op, target: Target, threads: int) -> VectorPlan | None:
    (a, b, start, *scales), (rows, columns) = op.operands, op.result.shape[-2:]
    is_mxfp4 = a.dtype is dtypes.f4e2m1 and scale_groups(op) == {0: _GROUP} and scales[0].dtype is dtypes.e8m0
    if "fp4_vectors" not in target.features or not is_mxfp4 or b.dtype.bits != 16 or columns > 1 or rows <= 8:
        return None
    # Planned as if the scales were f32, which go on the sums.
    operands = [a, b, start, Value(dtypes.f32, scales[0].shape, a.block)]
    product = plan_dot(Op("dot", operands, {**op.attrs, "compute": b.dtype}, op.location, op.results), target, threads)
    (scale,), (_, groups) = product.scales.values(), divide(product.operands[0].axes[-1], _GROUP) or ((), ())
    split = [factor for factor in groups if factor.stride]
    layout = Layout((*scale.layout.axes[:-1], cover([*split, *product.fold], extent(groups))))  # where the sums land
    return VectorPlan(dataclasses.replace(product, scales={0: dataclasses.replace(scale, layout=layout)}))


def emit(context: Context, plan: VectorPlan, shape: Shape, inputs: Sequence[Fragment]) -> Fragment:
    (a, b, start, scale), product = inputs, plan.product
    context.note(f"multiplies by {product.instruction.name.partition('.')[2]}, and scales the sums")
    sums = (start.elements if len(shape) > len(a.shape) else start.elements[None]).copy()
    batches, folded = sums.shape[1:-2], len(sums)

    def spread(elements: Elements) -> Elements:
        return np.broadcast_to(elements, (*batches, *elements.shape[-2:]))

    def padded(fragment: Fragment, filler: int) -> Elements:
        neutral = context.scalars.constant(filler, fragment.dtype)
        return spread(context.without_overhang(fragment, len(fragment.shape) - 1, neutral))

    weights, vectors, scales = spread(a.elements), padded(b, 0), padded(scale, dtypes.encode(1.0, dtypes.e8m0))
    for batch in np.ndindex(*batches):
        runs, shortfall = _vector(context, vectors[batch][0], b.dtype)
        for top in range(0, sums.shape[-2], 2):
            words = [context.scalars.pack(list(row), a.dtype) for row in weights[batch][top : top + 2]]
            for index, run in enumerate(runs):
                steps = list(zip(*words))[index * extent(product.fold) :][: extent(product.fold)]
                for (row, column), value in _group_sums(context, product, steps, run, folded).items():
                    factor = _factor(context, scales[batch][top + row, index * folded + column])
                    place = column, *batch, top + row, 0
                    sums[place] = (value * shortfall).call("llvm.intr.fma", factor, sums[place])
    return Fragment(dtypes.f32, shape, plan.result, sums.reshape(plan.result.registers))


def _factor(context: Context, scale: Element) -> Reg:
    """As `widen` gives it, but sparing the integer unit, which the decoding fills. Infinity times 0 makes 255 NaN."""
    power = (context.scalars.register(scale, dtypes.e8m0) << 23).call("arith.maxui", 1 << 22).bitcast("f32")
    return power.call("llvm.intr.fma", 0, power)


def _vector(context: Context, elements: Elements, dtype: dtypes.DType) -> tuple[list[list[Reg]], Reg]:
    """Its runs as the instruction takes them, and how many times too small the products will be."""
    builder = context.builder
    ordered = elements.reshape(-1, FP4_WORD)[:, Primitives.fp4_order]
    runs = [context.scalars.pack(list(run), dtype) for run in ordered]
    if dtype is dtypes.f16:
        return runs, builder.constant(127 + 14 << 23, "f32")
    raised = ((pair & 255 * BOTH_EXPONENTS) + (_RAISED + 1) * BOTH_EXPONENTS for run in runs for pair in run)
    overflows = (functools.reduce(operator.or_, raised) & 256 * BOTH_EXPONENTS).compare("ne", 0)
    fits = builder.pure("fly.ballot", [overflows], "i32").compare("eq", 0)
    power = fits.select(builder.constant(_RAISED), 0)
    gain, shortfall = (power + 127) * BOTH_EXPONENTS, (power.like(127 + 126) - power << 23).bitcast("f32")
    return [[pair.call("fly.multiply_pairs", gain, dtype="bf16") for pair in run] for run in runs], shortfall


def _group_sums(
    context: Context, plan: DotPlan, steps: Sequence[Sequence[Reg]], run: list[Reg], columns: int
) -> dict[tuple[int, int], Reg]:
    """By row and column. A step is a word of each of a thread's two rows, and only its own column is of use."""
    zero = context.builder.constant(0, "f32")
    found: dict[tuple[int, int], Reg] = {}
    for step, words in enumerate(steps):
        pairs, sums = [tiny_pairs(word, plan.instruction.dtype) for word in words], [zero] * 4
        for first in (0, 2):
            operands = [*(row[first + index] for index in range(2) for row in pairs), *run[first : first + 2], *sums]
            sums = context.builder.effect(plan.instruction.name, operands, ["f32"] * 4)
        column = step % columns
        is_own = context.scalars.equal(Layout((plan.fold,)).coordinate(0, context.thread, column), Affine(step))
        for row in range(2):
            value, so_far = sums[2 * row + column], found.get((row, column), zero)
            found[row, column] = is_own.select(value if so_far is zero else so_far + value, so_far)
    return found
