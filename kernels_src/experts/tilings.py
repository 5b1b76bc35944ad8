"""The shapes of block that the experts' kernels can be compiled for, and which of them usually serve."""

from __future__ import annotations

import functools
from typing import NamedTuple

import flydsl as fly

WARP = 32  # the direct kernels count their threads in these, whatever a target's wave


def _blocks_suffix(blocks_per_sm: int | None) -> str:
    return f"b{blocks_per_sm}" if blocks_per_sm else ""


class Tiling(NamedTuple):
    """Of one projection of the grouped kernels."""

    columns: int
    depth: int
    stages: int
    waves: int
    blocks_per_sm: int | None = None

    @property
    def name(self) -> str:
        return f"n{self.columns}k{self.depth}s{self.stages}w{self.waves}{_blocks_suffix(self.blocks_per_sm)}"

    def without_register_limit(self) -> Tiling:
        return self._replace(blocks_per_sm=None)


class Direct(NamedTuple):
    """Of one projection of the direct kernels."""

    warps: int  # in a block of gate_up, or for each route in down
    blocks_per_sm: int | None = None
    bands: int = 0  # that a block of gate_up streams. Its threads then follow from the width

    @property
    def name(self) -> str:
        if self.bands:
            return f"stream{self.bands}"
        return f"direct{self.warps}{_blocks_suffix(self.blocks_per_sm)}"


STREAMS = [Direct(warps=0, bands=bands) for bands in (1, 2, 3)]
DIRECT = {
    "gate_up": [Direct(8, 3), Direct(8, 2), Direct(16, 2), Direct(16, 1), *STREAMS],
    "down": [Direct(1), Direct(2), Direct(4)],
}

# For each format and block size of the sort, the tilings of gate_up and of down.
_USUAL = {
    "mxfp4": {
        8: (Tiling(64, 256, 3, 4), Tiling(256, 128, 3, 4)),
        16: (Tiling(64, 256, 2, 4), Tiling(256, 128, 3, 4)),
        32: (Tiling(128, 128, 2, 4), Tiling(256, 128, 2, 4)),
        64: (Tiling(128, 128, 3, 8), Tiling(128, 128, 2, 4)),
        96: (Tiling(128, 128, 4, 8), Tiling(128, 128, 2, 4)),
        128: (Tiling(128, 128, 4, 8), Tiling(128, 128, 2, 4)),
        160: (Tiling(128, 128, 3, 8), Tiling(128, 128, 2, 8, 2)),
    },
    "fp8": {
        8: (Tiling(128, 128, 3, 8), Tiling(128, 128, 4, 4)),
        16: (Tiling(128, 128, 3, 8), Tiling(128, 128, 4, 4)),
        32: (Tiling(128, 128, 2, 8), Tiling(128, 128, 4, 4)),
        48: (Tiling(128, 128, 3, 8), Tiling(128, 128, 3, 4)),
        64: (Tiling(128, 128, 2, 8, 2), Tiling(128, 128, 3, 4)),
    },
    "bf16": {
        8: (Tiling(64, 64, 4, 4), Tiling(128, 64, 4, 4)),
        16: (Tiling(64, 64, 4, 4), Tiling(128, 64, 4, 4)),
        32: (Tiling(64, 64, 4, 4), Tiling(128, 64, 4, 4)),
        64: (Tiling(64, 64, 4, 4), Tiling(128, 64, 4, 4)),
        128: (Tiling(128, 64, 4, 8), Tiling(128, 64, 3, 8)),
    },
}
_PROJECTIONS = ("gate_up", "down")

NARROW = Tiling(32, 128, 2, 4), Tiling(32, 64, 2, 4)  # where no matrix unit takes the tokens' type, for MXFP4 and bf16

# Only the tuner tries these.
_OTHERS = {
    "gate_up": [Tiling(32, 512, 3, 4), Tiling(32, 256, 4, 4), Tiling(128, 128, 6, 8), Tiling(64, 128, 3, 4)],
    "down": [Tiling(64, 256, 3, 4), Tiling(64, 128, 4, 4), Tiling(256, 128, 3, 8), Tiling(256, 64, 3, 8)],
}


def usual_block_sizes(weights: str) -> list[int]:
    return list(_USUAL[weights])


def usual_tiling(projection: str, weights: str, rows: int) -> Tiling:
    """Between two block sizes, the larger one's serves."""
    size = min(size for size in _USUAL[weights] if size >= rows)
    return _USUAL[weights][size][_PROJECTIONS.index(projection)]


def all_tilings(projection: str) -> list[Tiling]:
    """In the order in which a call tries them."""
    usual = [usual_tiling(projection, weights, size) for weights in _USUAL for size in _USUAL[weights]]
    unlimited = [tiling.without_register_limit() for tiling in usual]
    return list(dict.fromkeys([*usual, *unlimited, *NARROW, *_OTHERS[projection]]))


def takes_tall_tiles(target: str) -> bool:
    """Whether its matrix units read their operands straight from shared memory, and so leave the registers to sums."""
    return "wgmma" in fly.properties(target).features


def tallest_tile(weights: str, target: str) -> int:
    if takes_tall_tiles(target):
        return max(_USUAL[weights])
    return 64 if fly.properties(target).native_bf16 else 16  # without it, a product may run as multiply-adds


@functools.cache
def tile_rows(block_size: int, weights: str, target: str) -> int:
    """A tile lies within one block of the sort, so that it has one expert."""
    heights = range(1, tallest_tile(weights, target) + 1)
    return max(rows for rows in heights if block_size % rows == 0)
