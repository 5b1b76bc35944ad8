"""How `fused_moe` runs a call: which kernels, with which tiles. The choices are those that were fastest on an H100."""

from __future__ import annotations

from typing import Literal, NamedTuple

import flydsl as fly
from flydsl.kernels.preshuffled import Matrices


class Tiling(NamedTuple):
    """Of one stage of the grouped kernels."""

    columns: int
    depth: int
    stages: int
    threads: int
    blocks_per_sm: int | None = None
    cache: Literal["default", "stream"] = "stream"


class Choice(NamedTuple):
    block_size: int  # of the sort; 0 for the direct kernels, which need none
    gate_up: Tiling
    down: Tiling
    atomic: bool  # whether that is the faster way to sum a token's routes


def choose(tokens: int, topk: int, first: Matrices, block_size: int | None = None) -> Choice:
    """`block_size` is that of routing which is already sorted."""
    mean = tokens * topk / first.experts
    size = block_size or next((size for size in (8, 16, 32, 64) if mean + 2 * mean**0.5 <= size), 128)
    if first.dtype is fly.f4e2m1:
        if block_size is None and mean < 0.15 and first.depth <= 4096 and topk * first.rows <= 8192:
            size = 0
        return Choice(size, Tiling(64, 128, 4, 128), Tiling(128, 128, 3, 128), True)
    if first.dtype.bits == 8:
        return Choice(size, Tiling(128, 128, 3, 256), Tiling(128, 128, 3, 256), True)
    return Choice(size, Tiling(64, 64, 4, 128), Tiling(128, 64, 4, 256), True)
