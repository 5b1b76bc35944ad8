"""The shapes of block that the experts' kernels can be compiled for, and which of them usually serve."""

from __future__ import annotations

import functools
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.catalogue import FORMATS
from flydsl.kernels.formats.preshuffled import BAND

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

    warps: int  # in a block; or for each route, in a block of down that has no stages
    blocks_per_sm: int | None = None
    bands: int = 0  # that a block of gate_up streams. Its threads then follow from the width
    turn_kib: int = 0  # of weights, for each turn of a pipelined loop. With none, a block takes all of its own at once
    stages: int = 0

    @property
    def name(self) -> str:
        if self.bands:
            return f"stream{self.bands}"
        if self.stages:
            return f"loop{self.turn_kib}s{self.stages}w{self.warps}"
        return f"direct{self.warps}{_blocks_suffix(self.blocks_per_sm)}"


STREAMS = [Direct(warps=0, bands=bands) for bands in (1, 2, 3)]
LOOPS = [Direct(warps, turn_kib=kib, stages=stages) for warps, kib, stages in ((8, 16, 3), (4, 8, 4), (8, 16, 6))]
BY_ROUTE = LOOPS[0]
DIRECT = {
    "gate_up": [*LOOPS, Direct(8, 3), Direct(8, 2), Direct(16, 2), Direct(16, 1), *STREAMS],
    "down": [*LOOPS, Direct(1), Direct(2), Direct(4)],
}

_ROUTE_BYTES = 32 << 10  # of weights, for a block of down that serves one route
_TALLEST_ROUTE = 128


def bits_of(weights: str) -> int:
    return FORMATS[weights].bits


def _power_of_two_below(size: int) -> int:
    return 1 << max(size, 1).bit_length() - 1


def turn_depth(variant: Direct, weights: str, rows: int, depth: int) -> int:
    """How much of the depth a direct block of so many rows takes at a time."""
    least = fp8.BLOCK if bits_of(weights) < 16 else 32  # scales come 128 along the depth at a time
    if not variant.stages:
        return fly.cdiv(depth, least) * least if weights == "fp8" else depth
    fitting = _power_of_two_below((variant.turn_kib << 13) // (rows * bits_of(weights)))
    turn = max(min(fitting, _power_of_two_below(2 * depth - 1)), least)
    while turn > least and 5 * (-depth % turn) > depth:  # the last turn would be too empty
        turn //= 2
    return turn


def route_height(weights: str, depth: int) -> int:
    """How many outputs a block of down makes, if it serves one route."""
    return min(max(_power_of_two_below(8 * _ROUTE_BYTES // (depth * bits_of(weights))), BAND), _TALLEST_ROUTE)


# For the bits of a weight and each block size of the sort, the tilings of gate_up and of down.
_USUAL = {
    4: {
        8: (Tiling(64, 256, 3, 4), Tiling(256, 128, 3, 4)),
        16: (Tiling(64, 256, 2, 4), Tiling(256, 128, 3, 4)),
        32: (Tiling(128, 128, 2, 4), Tiling(256, 128, 2, 4)),
        64: (Tiling(128, 128, 3, 8), Tiling(128, 128, 2, 4)),
        96: (Tiling(128, 128, 4, 8), Tiling(128, 128, 2, 4)),
        128: (Tiling(128, 128, 4, 8), Tiling(128, 128, 2, 4)),
        160: (Tiling(128, 128, 3, 8), Tiling(128, 128, 2, 8, 2)),
    },
    8: {
        8: (Tiling(128, 128, 3, 8), Tiling(128, 128, 4, 4)),
        16: (Tiling(128, 128, 3, 8), Tiling(128, 128, 4, 4)),
        32: (Tiling(128, 128, 2, 8), Tiling(128, 128, 4, 4)),
        48: (Tiling(128, 128, 3, 8), Tiling(128, 128, 3, 4)),
        64: (Tiling(128, 128, 2, 8, 2), Tiling(128, 128, 3, 4)),
    },
    16: {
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
    return list(_USUAL[bits_of(weights)])


def usual_tiling(projection: str, weights: str, rows: int) -> Tiling:
    """Between two block sizes, the larger one's serves."""
    size = min(size for size in usual_block_sizes(weights) if size >= rows)
    return _USUAL[bits_of(weights)][size][_PROJECTIONS.index(projection)]


def all_tilings(projection: str) -> list[Tiling]:
    """In the order in which a call tries them."""
    usual = [pair[_PROJECTIONS.index(projection)] for by_size in _USUAL.values() for pair in by_size.values()]
    unlimited = [tiling.without_register_limit() for tiling in usual]
    return list(dict.fromkeys([*usual, *unlimited, *NARROW, *_OTHERS[projection]]))


def takes_tall_tiles(target: str) -> bool:
    """Whether its matrix units read their operands straight from shared memory, and so leave the registers to sums."""
    return "wgmma" in fly.properties(target).features


def tallest_tile(weights: str, target: str) -> int:
    if takes_tall_tiles(target):
        return max(usual_block_sizes(weights))
    return 64 if fly.properties(target).native_bf16 else 16  # without it, a product may run as multiply-adds


@functools.cache
def tile_rows(block_size: int, weights: str, target: str) -> int:
    """A tile lies within one block of the sort, so that it has one expert."""
    heights = range(1, tallest_tile(weights, target) + 1)
    return max(rows for rows in heights if block_size % rows == 0)
