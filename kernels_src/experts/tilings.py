"""The shapes of block that the experts' kernels can be compiled for, and which of them usually serve."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.catalogue import FORMATS
from flydsl.kernels.formats.preshuffled import BAND

WARP = 32  # the direct kernels count their threads in these, whatever a target's wave
MANY_TILES = 4  # of one expert, beside which its last one's padding hardly counts

_MAX_SUMS = 160  # in one thread's registers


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

    def holds(self, rows: int, wave: int) -> bool:
        """Whether its registers have room for so many rows of sums."""
        return rows * self.columns <= _MAX_SUMS * self.waves * wave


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


def loop(turn_kib: int, stages: int, warps: int) -> Direct:
    return Direct(warps, turn_kib=turn_kib, stages=stages)


STREAMS = [Direct(warps=0, bands=bands) for bands in (1, 2, 3)]
LOOPS = [loop(16, 3, 8), loop(32, 4, 8), loop(32, 3, 8), loop(32, 2, 8), loop(16, 3, 4), loop(16, 2, 4), loop(8, 3, 4)]
BY_ROUTE = LOOPS[0]  # for a block of down that serves one route, if its variant is for all of a token's at once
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
    least = fp8.BLOCK if bits_of(weights) < 16 else 64  # a whole scale's worth, and a whole line of the cache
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


def _tilings(names: str) -> list[Tiling]:
    return [Tiling(*map(int, re.findall(r"\d+", name))) for name in names.split()]


# For the bits of a weight and the rows of a tile, the tilings of gate_up and of down, from the best to the last resort.
# A checkpoint's own layout is read fastest 256 bytes or more of a row at a time, so short tiles of it are deep.
_USUAL = {
    4: {
        8: ("n32k256s4w4 n64k128s3w4", "n256k128s2w4b4 n256k128s3w4 n64k256s3w4 n64k128s4w4"),
        16: ("n128k128s2w4 n64k256s2w4 n32k256s4w4 n64k128s3w4", "n256k128s3w4 n64k256s3w4 n64k128s4w4"),
        32: ("n64k128s3w4", "n128k128s3w4 n64k128s4w4"),
        48: ("n64k128s3w4", "n256k128s2w4 n128k128s2w4 n64k128s4w4"),
        64: ("n64k128s3w4", "n128k128s2w8b2 n128k128s2w4 n64k128s4w4"),
        96: ("n64k128s3w4", "n128k128s2w4 n64k128s4w4"),
        128: ("n64k128s2w4", "n128k128s2w4 n64k128s4w4"),
        160: ("n64k128s2w4", "n128k128s2w4 n64k128s4w4"),
    },
    8: {
        8: ("n128k256s3w8 n128k128s3w8 n64k256s3w4", "n128k256s3w4 n128k128s4w4 n64k256s3w4"),
        16: ("n128k256s3w8 n128k128s3w8 n64k256s3w4", "n128k256s3w4 n128k128s4w4 n64k256s3w4"),
        32: ("n128k256s3w8 n128k128s2w8 n64k256s3w4", "n128k256s2w4 n128k128s4w4 n64k256s3w4"),
        48: ("n128k256s2w8 n128k128s3w8", "n128k256s2w4 n128k128s3w4 n64k128s4w4"),
        64: ("n128k128s2w8b2 n128k128s2w8", "n128k128s2w4b4 n128k128s3w4 n64k128s4w4"),
    },
    16: {
        8: ("n32k256s3w4 n64k128s3w4 n64k64s4w4", "n64k256s3w4 n32k256s4w4 n64k128s4w4 n128k64s4w4"),
        16: ("n64k128s4w4 n64k64s4w4", "n128k128s2w4 n64k128s4w4 n128k64s4w4"),
        32: ("n64k128s4w4 n64k64s4w4", "n128k128s2w4 n64k128s4w4 n128k64s4w4"),
        64: ("n64k128s4w4 n64k64s4w4", "n128k128s2w4 n64k128s4w4 n128k64s4w4"),
        96: ("n128k128s2w8 n64k128s3w4", "n128k128s3w8 n64k128s4w4"),
        128: ("n128k64s4w8", "n256k64s4w8 n128k64s3w8"),
        144: ("n128k64s4w8", "n256k64s4w8 n128k64s3w4"),
        160: ("n128k64s4w8", "n256k64s4w8 n128k64s3w4"),
    },
}
_PROJECTIONS = ("gate_up", "down")

NARROW = _tilings("n32k128s2w4 n32k64s2w4")  # where no matrix unit takes the tokens' type

# Only the tuner tries these. Users' tables may name any tiling, so none is ever taken away.
_OTHERS = {
    "gate_up": "n64k256s3w4 n32k512s3w4 n128k128s4w8 n128k128s6w8",
    "down": "n256k128s3w8 n256k64s3w8 n128k128s2w8",
}


def usual_block_sizes(weights: str) -> list[int]:
    return list(_USUAL[bits_of(weights)])


def usual_tilings(projection: str, weights: str, rows: int) -> list[Tiling]:
    """Between two heights, the larger one's serve."""
    size = min(size for size in usual_block_sizes(weights) if size >= rows)
    return _tilings(_USUAL[bits_of(weights)][size][_PROJECTIONS.index(projection)])


def all_tilings(projection: str) -> list[Tiling]:
    """In the order in which a call tries them."""
    usual = [pair[_PROJECTIONS.index(projection)] for by_size in _USUAL.values() for pair in by_size.values()]
    return list(dict.fromkeys([*_tilings(" ".join(usual)), *NARROW, *_tilings(_OTHERS[projection])]))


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


def terms(rows: int, weights: str, is_f16: bool, target: str) -> int:
    """How many rows of a product each of a tile's tokens takes, as `tokens.RowForm` explains."""
    is_split = weights == "mxfp4" and is_f16 and takes_tall_tiles(target)
    return 2 if is_split and 2 * rows <= tallest_tile(weights, target) else 1
