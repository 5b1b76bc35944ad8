"""Chooses the dots that run as `wgmma`, and how.

Four waves, a *warpgroup*, multiply 64 rows by up to 256 columns. B is read from shared memory, so it must be a staged
tile. So is A if it can be; otherwise it comes from registers, where it may first be decoded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Op
from flydsl.layouts import Factor, Layout
from flydsl.lowering.nvidia.shared_operands import SharedOperand, shared_operand
from flydsl.lowering.plan.dots import Scale, scale_groups, scaled_while_decoded
from flydsl.lowering.plan.rings import Ring

THREADS, ROWS, DEPTH_BITS = 128, 64, 256
FP8 = (dtypes.f8e4m3fn, dtypes.f8e5m2)
_MAX_COLUMNS = 256
_REGISTER_FILE, _OTHER_REGISTERS = 1 << 16, 24
_FP8_CHAIN = 128  # FP8 products are summed with fewer bits than f32 has, so longer sums are made outside the unit
_LEAST_FP4_COLUMNS = 64  # below this, `mma.sync` wins: its operands can be decoded in the order that they are stored


@dataclass(frozen=True)
class WarpgroupPlan:
    a: SharedOperand | Layout
    b: SharedOperand
    types: tuple[DType, DType]  # as the instruction takes them
    scales: dict[int, Scale]
    result: Layout
    columns: int  # of one instruction
    chain: int | None  # the depth after which the unit's sum is added to the total, if it does not hold the total

    @property
    def inputs(self) -> list[Layout | None]:
        a = self.a if isinstance(self.a, Layout) else None
        return [a, None, self.result, *(scale.layout for scale in self.scales.values())]


def plan(op: Op, threads: int, blocks_per_sm: int, rings: Sequence[Ring]) -> WarpgroupPlan | None:
    a, b = op.operands[:2]
    types = (a.dtype, b.dtype) if a.dtype in FP8 and b.dtype in FP8 else (op.attrs["compute"],) * 2
    if len(op.result.shape) != 2 or threads % THREADS or b.dtype is not types[1] or b.dtype is dtypes.f32:
        return None
    (rows, columns), depth, step = op.result.shape, a.shape[1], DEPTH_BITS // b.dtype.bits
    down = math.gcd(threads // THREADS, rows // ROWS)
    across = threads // THREADS // down
    groups, decoded = scale_groups(op), scaled_while_decoded(op)
    summed = [group for side, group in groups.items() if side not in decoded] + [_FP8_CHAIN] * (b.dtype in FP8)
    if rows % ROWS or columns % (8 * across) or any(size % step for size in (depth, *summed)):
        return None
    own = columns // across
    # A chain's own sums need registers beside the total's, and narrower instructions need fewer.
    room = min(_REGISTER_FILE // (threads * blocks_per_sm), 255) - rows * columns // threads - _OTHER_REGISTERS
    widest = min(max(2 * room, 64), _MAX_COLUMNS) if summed else _MAX_COLUMNS
    each = max(n for n in range(8, widest + 1, 8) if own % n == 0)
    shared_a = shared_operand(a, rings, ROWS) if a.dtype is types[0] else None
    shared_b = shared_operand(b, rings, each)
    if not shared_b or (a.dtype is dtypes.f4e2m1 and each < _LEAST_FP4_COLUMNS):
        return None
    for operand in filter(None, (shared_a, shared_b)):
        operand.claim()
        operand.tile.read_by_unit = True
    ring = shared_b.tile.ring
    if shared_a and shared_a.tile.ring is ring and not summed and op in ring.accumulating and ring.slots > 2:
        ring.lagging.append(op)

    quad = Factor(4, 1)
    sides = (
        [Factor(8, 4), Factor(2), Factor(4, 32), Factor(down, THREADS), Factor(rows // ROWS // down)],
        [Factor(2), quad, Factor(own // 8), Factor(across, THREADS * down)],
    )
    return WarpgroupPlan(
        shared_a or Layout.of([sides[0], [Factor(step // 8), quad, Factor(2 * depth // step)]]),
        shared_b,
        types,
        {s: Scale(g, Layout.of([sides[s], [Factor(depth // g)]]), s in decoded) for s, g in groups.items()},
        Layout.of(sides),
        each,
        min(summed) if summed else None,
    )
