"""Chooses between the 16 by 16 and the 32 by 32 matrix instructions, and keeps chained products in their waves.

Two dots are *chained* if one's result, after some arithmetic, is the other's second operand, as in attention. If each
wave makes whole columns of the first, its lanes already hold the operand that the second wants of them.
"""

from __future__ import annotations

import dataclasses
import functools

from flydsl.ir import ops
from flydsl.layouts import Factor
from flydsl.lowering.analysis.banks import reads_can_transpose
from flydsl.lowering.analysis.origins import origin_of
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.products import plan_product
from flydsl.lowering.target import MatrixInstruction

_SIDES = (32, 16)  # of the instructions' results
_RESULT_RUN = 4  # neighbouring rows of a result that one lane holds
_DEPTH_STEP = 32


def plan(dot: ops.Dot, setting: Setting) -> DotPlan | None:
    if not _is_plain(dot):
        return None
    waves = setting.threads // setting.target.wave
    chain = _chain(dot)
    for side in _SIDES:
        if chain and all(_fills(each, side) and each.result.shape[1] % (side * waves) == 0 for each in chain):
            return _with_side(dot, setting, side, is_chained=True)
    rows, columns = dot.result.shape
    side = _SIDES[0]
    if _fills(dot, side) and rows * columns % (side * side * waves) == 0:
        return _with_side(dot, setting, side, is_chained=False)
    return _with_side(dot, setting, _SIDES[1], is_chained=False) if _row_run(dot, setting) > 1 else None


def _row_run(dot: ops.Dot, setting: Setting) -> int:
    """Where A's neighbours in memory are in different rows, a lane takes several rows, and so reads whole words.

    That is needless for a staged tile that is transposed on its way into shared memory, or out.
    """
    origin = origin_of(dot.a)
    if not origin or not isinstance(origin.op, ops.Load) or origin.axis != 0:
        return 1
    bits = origin.op.dtype.bits
    reads_transpose = reads_can_transpose(bits, setting.target)
    staged = (tile for ring in setting.rings for tile in ring.tiles if tile.load is origin.op)
    return 1 if any(reads_transpose or tile.turned_axis is not None for tile in staged) else VECTOR_BITS // bits


def _is_plain(dot: ops.Dot) -> bool:
    """Of two matrices, with no scales, in a type that has instructions of both sizes."""
    has_wide_form = dot.compute.bits == 16 or dot.compute.is_integer
    has_whole_bytes = min(value.dtype.bits for value in dot.sides) >= 8
    return len(dot.result.shape) == 2 and not dot.scales and has_wide_form and has_whole_bytes


def _fills(dot: ops.Dot, side: int) -> bool:
    return all(size % side == 0 for size in dot.result.shape) and dot.depth % _DEPTH_STEP == 0


def _feeder(dot: ops.Dot) -> ops.Dot | None:
    """The dot whose columns are this one's columns, and whose rows are its depth."""
    origin = origin_of(dot.b) if _is_plain(dot) and dot.compute.bits == 16 else None
    if origin and isinstance(origin.op, ops.Dot) and origin.axis == 0 and _is_plain(origin.op):
        return origin.op
    return None


def _chain(dot: ops.Dot) -> set[ops.Dot]:
    """The dots of its block that are linked to it, directly or not, and itself. Empty if there are none."""
    links = [{each, feeder} for each in dot.result.block.find(ops.Dot) if (feeder := _feeder(each))]
    found: set[ops.Dot] = set()
    while reached := {each for link in links if dot in link or link & found for each in link} - found:
        found |= reached
    return found


def _with_side(dot: ops.Dot, setting: Setting, side: int, is_chained: bool) -> DotPlan:
    target = setting.target
    sized = tuple(each for each in target.matrix_instructions if each.shape == (side, side))
    target = dataclasses.replace(target, matrix_instructions=sized)
    feeds_another = is_chained and any(_feeder(each) is dot for each in _chain(dot))
    row_run = 1 if feeds_another else _row_run(dot, setting)
    lay_out = functools.partial(plan_product, dot, target, setting.threads, by_columns=is_chained, row_run=row_run)
    product = lay_out()
    if is_chained and _feeder(dot):
        product = lay_out(_as_a_result_lies(product.instruction))
    return DotPlan(product.instruction.mnemonic, product, product.inputs, product.result)


def _as_a_result_lies(instruction: MatrixInstruction) -> tuple[Factor, ...]:
    return Factor(_RESULT_RUN), *instruction.depth, Factor(instruction.run // _RESULT_RUN)
