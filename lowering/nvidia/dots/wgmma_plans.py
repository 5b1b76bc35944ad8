"""Chooses the dots that run as `wgmma`, and how.

Four waves, a *warpgroup*, multiply 64 rows by up to 256 columns. B is read from shared memory: it is a staged tile,
or the threads copy it there. So is A where that is better; otherwise it comes from registers, where it may be decoded.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Value, ops
from flydsl.layouts import Factor, Layout
from flydsl.lowering.analysis.origins import origin_of
from flydsl.lowering.nvidia.dots.shared_operands import (
    SharedOperand,
    copied_operand,
    source_of,
    staged_operand,
)
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.products import Scale, scaled_while_decoded, stored_bits

THREADS = 128
ROWS = 64
DEPTH_BITS = 256
_MAX_COLUMNS = 256
_FP8 = (dtypes.f8e4m3fn, dtypes.f8e5m2)
_FP8_CHAIN = 128  # FP8 products are summed with fewer bits than f32 has, so longer sums are made outside the unit
_LEAST_FP4_COLUMNS = 64  # below this, `mma.sync` wins: its operands can be decoded in the order that they are stored
_LEAST_COPIED_COLUMNS = 32  # a narrower B is better read straight into registers, for `mma.sync`
# A narrow product is bound by memory. A is decoded whole before it starts, so a large one leaves room for few blocks.
_NARROW_COLUMNS = 16
_MANY_DECODED_WORDS = 64
_GREAT_DEPTH = 512  # from which reading A twice costs more than sharing out the work on a small result gains
_OTHER_REGISTERS = 24  # that a thread needs beside its sums


@dataclass(frozen=True)
class Wgmma:
    a: SharedOperand | None  # None if it is in registers
    b: SharedOperand
    types: tuple[DType, DType]  # as the instruction takes them
    scales: Mapping[int, Scale]
    result: Layout
    columns: int  # of one instruction
    chain: int | None  # the depth after which the unit's sum is added to the total, if it does not hold the total
    warpgroups: int  # that have a part of the result


def plan(dot: ops.Dot, setting: Setting) -> DotPlan | str | None:
    """Or else what is in the way, if the dot is large enough for that to matter."""
    if "wgmma" not in setting.target.features:
        return None
    found = _plan(dot, setting, setting.threads // THREADS)
    reads_shared_a = isinstance(found, DotPlan) and found.inputs[0] is None
    if reads_shared_a and setting.threads > THREADS and _is_deep_and_small(dot):
        found = _plan(dot, setting, warpgroups=1)
    is_large = len(dot.result.shape) > 1 and min(dot.result.shape[-2:]) >= _LEAST_COPIED_COLUMNS
    return found if isinstance(found, DotPlan) or (is_large and max(dot.result.shape[-2:]) >= ROWS) else None


def _is_deep_and_small(dot: ops.Dot) -> bool:
    """Whether one warpgroup had better take it all. Each that took some of the columns would read the whole of A.

    Dots of one shape may add to each other's sums, so they are judged together.
    """
    shape = dot.result.shape
    block = dot.result.block
    alike = [op for op in block.ops if isinstance(op, ops.Dot) and op.result.shape == shape]
    is_accumulated = any(source_of(each.start).value in block.arguments for each in alike)
    is_small = shape[0] == ROWS and shape[-1] <= ROWS and not any(each.scales for each in alike)
    return is_small and not is_accumulated and sum(each.depth for each in alike) >= _GREAT_DEPTH


def _plan(dot: ops.Dot, setting: Setting, warpgroups: int) -> DotPlan | str | None:
    """For the block's first so many warpgroups. The others hold the result's overhang."""
    if len(dot.result.shape) != 2:
        return "which takes matrices: loop over the leading axes"
    if setting.threads % THREADS:
        return f"which needs a multiple of {THREADS} threads"
    is_fp8 = dot.a.dtype in _FP8 and dot.b.dtype in _FP8
    types = (dot.a.dtype, dot.b.dtype) if is_fp8 else (dot.compute, dot.compute)
    if dot.compute.is_integer:
        types = dot.a.dtype, dot.a.dtype  # mixing signs would take a newer driver
    if dot.b.dtype is not types[1]:
        return f"which reads b as it is: convert that to {types[1]} first, or transpose the product so that it is a"
    if dot.b.dtype.is_wide_float and dot.precision == "exact":
        return f'which has no exact {dot.b.dtype}: use 16-bit operands, or f32 with precision="tf32"'

    rows, columns = dot.result.shape
    step = DEPTH_BITS // dot.b.dtype.bits
    down = math.gcd(warpgroups, rows // ROWS)
    across = warpgroups // down
    decoded = scaled_while_decoded(dot)
    chains = [group for side, group in dot.groups.items() if side not in decoded]
    if is_fp8:
        chains.append(_FP8_CHAIN)
    if rows % ROWS or columns % (8 * across) or any(size % step for size in (dot.depth, *chains)):
        return f"which needs multiples of {ROWS} rows, {8 * across} columns and a depth of {step}"

    own_columns = columns // across
    widest = _widest_beside(rows * columns, setting) if chains else _MAX_COLUMNS
    widths = [*range(8, 32, 8), *range(32, widest + 1, 16 if dot.compute.is_integer else 8)]
    width = max(count for count in widths if own_columns % count == 0)
    is_ready = dot.a.dtype is types[0]
    a = staged_operand(dot.a, setting.rings, ROWS) if is_ready else None
    b = staged_operand(dot.b, setting.rings, width)
    if setting.may_copy and is_ready and not dot.scales:
        if not a and _is_used_both_ways(dot.a):
            a = copied_operand(dot.a, ROWS)
        if not b and (columns >= _LEAST_COPIED_COLUMNS or (a and _is_copied_cheaply(dot))):
            b = copied_operand(dot.b, width)
        if not a and _is_better_shared(dot.a, across):
            a = copied_operand(dot.a, ROWS)
    if dot.a.dtype is dtypes.f4e2m1 and width < _LEAST_FP4_COLUMNS and not _is_reordered(dot.a):
        return None
    decoded_words = rows * dot.depth // 2 // setting.threads if is_ready and stored_bits(dot.a) == 4 else 0
    if width <= _NARROW_COLUMNS and decoded_words >= _MANY_DECODED_WORDS:
        return None
    if not b and not setting.may_copy:
        return "as shared memory has no room for b: use smaller tiles, or a lower blocks_per_sm"
    if not b:
        return "which needs b in shared memory: load it in a fly.range loop with stages"

    quad = Factor(4, 1)
    overhang = Factor(setting.threads // THREADS // warpgroups, THREADS * warpgroups)
    sides = (
        [Factor(8, 4), Factor(2), Factor(4, 32), Factor(down, THREADS), Factor(rows // ROWS // down), overhang],
        [Factor(2), quad, Factor(own_columns // 8), Factor(across, THREADS * down)],
    )
    result = Layout.of(sides)
    a_in_registers = Layout.of([sides[0], [Factor(step // 8), quad, Factor(2 * dot.depth // step)]])
    scales = {
        side: Scale(group, Layout.of([sides[side], [Factor(dot.depth // group)]]), on_operand=side in decoded)
        for side, group in dot.groups.items()
    }
    ring = next((ring for ring in setting.rings if dot in ring.accumulating and ring.stages > 2), None)
    needs_no_threads = ring is not None and a is not None and {a.tile, b.tile} <= set(ring.tiles)
    return DotPlan(
        f"wgmma.m64n{width}, with A in {'shared memory' if a else 'registers'}",
        Wgmma(a, b, types, scales, result, width, min(chains, default=None), warpgroups),
        inputs=(None if a else a_in_registers, None, result, *(scale.layout for scale in scales.values())),
        result=result,
        shared={operand.tile: operand.layout for operand in (a, b) if operand},
        bypasses_threads=True,
        overlaps=needs_no_threads and not chains,
        accumulator=None if chains else (result, width, dot.sum_dtype),
    )


def _is_copied_cheaply(dot: ops.Dot) -> bool:
    """Whether B is copied just once for a whole loop, or is a product's result, which must change lanes in any case."""
    value = source_of(dot.b).value
    origin = origin_of(value)
    return value.block is not dot.result.block or (origin is not None and isinstance(origin.op, ops.Dot))


def _is_used_both_ways(a: Value) -> bool:
    """As decoded keys that are also the values. No layout in registers suits both products, and one copy does."""
    source = source_of(a)
    others = (source_of(dot.a) for dot in source.value.block.find(ops.Dot))
    return any(other.value is source.value and other.row_axis != source.row_axis for other in others)


def _is_better_shared(a: Value, warpgroups_across: int) -> bool:
    """A tile that is only loaded need not take registers.

    A product must move anyway, if it is transposed or several warpgroups need it.
    """
    source = source_of(a)
    origin = origin_of(source.value)
    if origin and isinstance(origin.op, ops.Dot):
        return warpgroups_across > 1 or origin.axis == source.row_axis
    return isinstance(source.value.op, ops.Load)


def _is_reordered(operand: Value) -> bool:
    """Whether the author has shuffled its depth, which for FP4 can make it as cheap to decode as it is stored."""
    op = operand.op
    while isinstance(op, ops.Reshape | ops.Permute):
        if isinstance(op, ops.Permute) and sum(size > 1 for size in op.x.shape) > 2:
            return True
        op = op.x.op
    return False


def _widest_beside(totals: int, setting: Setting) -> int:
    """A chain's own sums need registers beside the total's, and narrower instructions need fewer."""
    room = setting.registers - totals // setting.threads - _OTHER_REGISTERS
    return min(max(2 * room, 64), _MAX_COLUMNS)
