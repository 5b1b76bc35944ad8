"""How `fused_moe` runs a call: which kernels, with which tiles. The choices are those that were fastest on an H100."""

from __future__ import annotations

import functools
import math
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
    rows: int = 128  # at most: a tile's rows divide the sort's blocks
    cache: Literal["default", "stream"] = "stream"


class Choice(NamedTuple):
    block_size: int  # of the sort; 0 for the direct kernels, which need none
    gate_up: Tiling
    down: Tiling
    atomic: bool  # whether that is the faster way to sum a token's routes


# Block sizes of the sort, and for each the tilings of both stages. Between two of them, the larger one's serve.
_MXFP4 = {
    8: (Tiling(64, 256, 3, 128), Tiling(256, 128, 3, 128)),
    16: (Tiling(64, 256, 2, 128), Tiling(256, 128, 3, 128)),
    32: (Tiling(128, 128, 2, 128), Tiling(256, 128, 2, 128)),
    64: (Tiling(128, 128, 3, 256), Tiling(128, 128, 2, 128)),
    96: (Tiling(128, 128, 4, 256), Tiling(128, 128, 2, 128)),
    128: (Tiling(128, 128, 4, 256, cache="default"), Tiling(128, 128, 2, 128, cache="default")),
    160: (Tiling(128, 128, 3, 256, rows=160, cache="default"), Tiling(128, 128, 2, 256, 2, 160, "default")),
}
# The first stage is 128 wide, so that it can quantise its own result.
_FP8 = {
    8: (Tiling(128, 128, 3, 256), Tiling(64, 256, 3, 128)),
    16: (Tiling(128, 128, 3, 256), Tiling(128, 128, 4, 128)),
    32: (Tiling(128, 128, 2, 256), Tiling(128, 128, 4, 128)),
    48: (Tiling(128, 128, 3, 256), Tiling(128, 128, 3, 128)),
    64: (Tiling(128, 128, 2, 256, 2, 64, "default"), Tiling(128, 128, 3, 128, rows=64, cache="default")),
}
_BF16 = {
    **{size: (Tiling(64, 64, 4, 128), Tiling(128, 64, 4, 128)) for size in (8, 16, 32, 64)},
    128: (Tiling(128, 64, 4, 256, cache="default"), Tiling(128, 64, 3, 256, cache="default")),
}
_TILE_COST = 48  # what a tile costs besides its rows, in rows


@functools.lru_cache(maxsize=4096)
def choose(tokens: int, topk: int, first: Matrices, target: str, block_size: int | None = None) -> Choice:
    """`block_size` is that of routing which is already sorted."""
    table = {4: _MXFP4, 8: _FP8, 16: _BF16}[first.dtype.bits]
    if target != "sm_90":  # whose matrix units alone read large tiles straight from shared memory
        table = {n: (_portable(a, target), _portable(b, target)) for n, (a, b) in table.items() if n <= 64}
    mean = tokens * topk / first.experts
    most = mean + 1.5 * mean**0.5  # routes that few experts exceed
    size = block_size or min(table, key=lambda size: math.ceil(most / size) * (size + _TILE_COST))
    gate_up, down = table[min((each for each in table if each >= size), default=max(table))]
    if first.rows % down.depth:
        down = down._replace(depth=min(down.depth, 128))
    fits_registers = first.depth <= 4096 and topk * first.rows <= 8192
    if first.dtype is fly.f4e2m1 and not block_size and mean < 0.1 and fits_registers:  # few routes share an expert
        return Choice(0, gate_up, down, atomic=False)
    return Choice(size, gate_up, down, atomic=first.dtype is fly.f4e2m1 or tokens > 64)


def _portable(tiling: Tiling, target: str) -> Tiling:
    """The same number of waves, and no limit on registers."""
    threads = min(2 * tiling.threads, 512) if target.startswith("gfx") else tiling.threads
    return tiling._replace(threads=threads, blocks_per_sm=None, rows=64)
