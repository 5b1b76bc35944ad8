"""aiter's preshuffled layouts, as views indexed like the plain tensors. `docs/operators.md` has the formulas."""

from __future__ import annotations

import flydsl as fly


def weight_view(weights: fly.Tensor, experts: int, rows: int, depth: int) -> fly.Tensor:
    """[experts, rows, depth] in layout W: for 16 rows at a time, 16 bytes of each in turn."""
    run = 128 // weights.dtype.bits
    return weights.as_strided(
        (experts, (rows // 16, 16), (depth // run, run)), (rows * depth, (16 * depth, run), (16 * run, 1))
    )


def scale_view(scales: fly.Tensor, experts: int, rows: int, groups: int) -> fly.Tensor:
    """[experts, rows, groups] in layout S: tiles of 32 rows by 8 groups, the groups padded to a multiple of 8."""
    padded = fly.cdiv(groups, 8) * 8
    return scales.as_strided(
        (experts, (rows // 32, 2, 16), (padded // 8, 2, 4)), (rows * padded, (32 * padded, 1, 4), (256, 2, 64))
    )
