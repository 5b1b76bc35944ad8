"""The variants of `fused_moe`, the rules that admit them, and the choice for calls that no table serves."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.targets import wave_lanes

# In place of a block size:
UNSORTED = 0  # no sort is needed
GIVEN = -1  # the caller has sorted
_ROUTE_BY_ROUTE = UNSORTED, 1  # as the direct kernels take them


class Tiling(NamedTuple):
    """Of one stage of the grouped kernels."""

    columns: int
    depth: int
    stages: int
    waves: int
    blocks_per_sm: int | None = None

    @property
    def name(self) -> str:
        return f"n{self.columns}k{self.depth}s{self.stages}w{self.waves}" + f"b{self.blocks_per_sm}" * bool(self[-1])


class Direct(NamedTuple):
    """Of one stage of the direct kernels."""

    warps: int  # of 32 threads: in a block of the first stage, or for each route in the second
    blocks_per_sm: int | None = None
    bands: int = 0  # that a block of the first stage streams. Its threads then follow from the width

    @property
    def name(self) -> str:
        if self.bands:
            return f"stream{self.bands}"
        return f"direct{self.warps}" + f"b{self.blocks_per_sm}" * bool(self.blocks_per_sm)


_STREAMS = [Direct(0, bands=bands) for bands in (1, 2, 3)]
_DIRECT = [Direct(8, 3), Direct(8, 2), Direct(16, 2), Direct(16, 1), *_STREAMS], [Direct(1), Direct(2), Direct(4)]
_NARROW = Tiling(32, 128, 2, 4), Tiling(32, 64, 2, 4)  # where no matrix unit takes the tokens' type, for MXFP4 and bf16

# For each block size of the sort, the tilings of both stages. Between two sizes, the larger one's serve.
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
        **dict.fromkeys((8, 16, 32, 64), (Tiling(64, 64, 4, 4), Tiling(128, 64, 4, 4))),
        128: (Tiling(128, 64, 4, 8), Tiling(128, 64, 3, 8)),
    },
}
_OTHERS = (
    [*_NARROW, Tiling(32, 512, 3, 4), Tiling(32, 256, 4, 4), Tiling(128, 128, 6, 8), Tiling(64, 128, 3, 4)],
    [*_NARROW, Tiling(64, 256, 3, 4), Tiling(64, 128, 4, 4), Tiling(256, 128, 3, 8), Tiling(256, 64, 3, 8)],
)
_BLOCK_SIZES = 1, 8, 16, 24, 32, 48, 64, 96, 128, 160
_TILE_COST = 48  # what a tile costs besides its rows, in rows
_MAX_SUMS = 160  # in one thread's registers


def routes_per_expert(tokens: int, topk: int, experts: int) -> float:
    """A count that few experts exceed, if the routing is even."""
    mean = tokens * topk / experts
    return mean + 1.5 * math.sqrt(mean)


def _tallest(weights: str, target: str) -> int:
    """Only sm_90's matrix units read large tiles straight from shared memory."""
    return max(_USUAL[weights]) if target == "sm_90" else 16 if target == "sm_70" else 64


@cache
def tile_rows(block_size: int, weights: str, target: str) -> int:
    return max(size for size in range(1, _tallest(weights, target) + 1) if block_size % size == 0)


def threads(tiling: Tiling, target: str) -> int:
    return tiling.waves * wave_lanes(target)


def _cost(size: int, call: fly.Call) -> int:
    return math.ceil(routes_per_expert(call.tokens, call.topk, call.experts) / size) * (size + _TILE_COST)


def _usual_size(call: fly.Call) -> int:
    is_doubled = (call.weights, call.dtype) == ("mxfp4", "float16")  # each token then takes the registers of two
    tallest = min(_tallest(call.weights, call.target), 32 if is_doubled else math.inf)
    sizes = (size for size in _USUAL[call.weights] if size <= tallest)
    return min(sizes, key=lambda size: _cost(size, call))


def _is_scalar(call: fly.Call) -> bool:
    return bool(call.target == "sm_70" and call.dtype == "bfloat16" and call.weights != "fp8")


def _refuse_sort(size: int, call: fly.Call) -> str | None:
    if call.width % (multiple := fp8.BLOCK if call.weights == "fp8" else GROUP) or call.inner % multiple:
        return f"the widths of {call.weights} experts are multiples of {multiple}"
    if call.weights == "bf16" and call.dtype != "bfloat16":
        return "bf16 experts take only bfloat16 tokens"
    if (size == GIVEN) != hasattr(call, "block_size"):
        return f"the routes are {'not ' * (size == GIVEN)}already sorted"
    if size == GIVEN:
        return None
    if size in _ROUTE_BY_ROUTE:
        if call.weights != "mxfp4":
            return "it takes only MXFP4"
        if call.width > 8192 or call.topk * call.inner > 8192 or call.topk > 32:
            return "a block's weights would not fit its registers"
        if _is_scalar(call):
            return f"the matrix units of {call.target} do not take {call.dtype}"
        return "too many routes would read an expert again" if 2 * call.tokens * call.topk > call.experts else None
    if size > _tallest(call.weights, call.target):
        return f"tiles of {call.weights} on {call.target} have at most {_tallest(call.weights, call.target)} rows"
    usual = _usual_size(call)
    is_empty = size > max(usual, 4 * routes_per_expert(call.tokens, call.topk, call.experts))
    suits = usual <= 2 * size and not is_empty and _cost(size, call) <= 1.2 * _cost(usual, call)
    is_close = size < usual <= 2 * size and call.tokens * call.topk <= 1.25 * size * call.experts
    return (
        None if suits or is_close else f"its blocks are too {'small' if size < usual else 'large'} for this many tokens"
    )


def _rows(call: fly.Call) -> int:
    return tile_rows(call.block_size if call.sort == GIVEN else call.sort, call.weights, call.target)


def _refuse_direct(direct: Direct, stage: int, call: fly.Call) -> str | None:
    if call.sort not in _ROUTE_BY_ROUTE:
        return "the direct kernels go with sort=none or 1"
    if stage == 1:
        is_useful = direct.warps == 1 or (direct.warps * call.topk <= 32 and call.inner >= 128 * direct.warps)
        return None if is_useful else "its blocks would have too many threads"
    if direct.bands:
        if call.width % 512 or call.inner % (16 * direct.bands):
            return f"it needs a width that is a multiple of 512, and an inner width of {16 * direct.bands}"
        return None if direct.bands * call.width <= 12288 else "its bands would not fit shared memory"
    # A thread has 2048 / warps / blocks_per_sm registers, and needs width / warps / 8 of them for weights.
    room = 2048 / (direct.blocks_per_sm or 1) - call.width / 8
    return None if room >= 24 * direct.warps else "a block's weights would not fit its registers"


def _refuse_tiling(tiling: Tiling, stage: int, call: fly.Call) -> str | None:
    if call.sort in _ROUTE_BY_ROUTE:
        return "it needs the routes sorted into blocks"
    if _is_scalar(call) != (tiling in _NARROW):
        return f"the matrix units of {call.target} {'do not ' * _is_scalar(call)}take these types"
    if (tiling.depth == 64) != (call.weights == "bf16"):
        return f"its depth does not suit {call.weights}"
    if tiling.depth > 128 and (call.width, call.inner)[stage] % tiling.depth:
        return "its depth does not divide the weights'"
    if call.weights == "fp8" and stage == 0 and tiling.columns != 128:
        return "to quantise its own result, the first stage of FP8 is 128 wide"
    if tiling.blocks_per_sm and (call.target != "sm_90" or _rows(call) < 64):
        return "its limit on registers is for tall tiles on sm_90"
    if (2 - stage) * _rows(call) * tiling.columns > _MAX_SUMS * threads(tiling, call.target):
        return "its sums would not fit the registers"
    return "it is too narrow for so many rows" if tiling.columns < min(2 * _rows(call), 64) else None


def _variants(stage: int) -> list[fly.Variant]:
    usual = [pair[stage] for table in _USUAL.values() for pair in table.values()]
    tilings = dict.fromkeys([*usual, *(each._replace(blocks_per_sm=None) for each in usual), *_OTHERS[stage]])
    return [
        *(
            fly.Variant(d.name, d, refuse=partial(_refuse_direct, d, stage), fast_path="direct_experts")
            for d in _DIRECT[stage]
        ),
        *(fly.Variant(t.name, t, refuse=partial(_refuse_tiling, t, stage)) for t in tilings),
    ]


STAGES = {
    "sort": [
        fly.Variant("none", UNSORTED, refuse=partial(_refuse_sort, UNSORTED), fast_path="direct_order"),
        *(fly.Variant(str(size), size, refuse=partial(_refuse_sort, size)) for size in _BLOCK_SIZES),
        fly.Variant("given", GIVEN, refuse=partial(_refuse_sort, GIVEN)),
    ],
    "gate_up": _variants(0),
    "down": _variants(1),
    "reduction": [fly.Variant("ordered", False), fly.Variant("atomic", True, fast_path="atomic_reduction")],
}


def heuristic(stage: str, call: fly.Call) -> str | None:
    if stage == "sort":
        is_sparse = call.tokens * call.topk < 0.1 * call.experts  # few routes share an expert
        return "none" if is_sparse and not _refuse_sort(UNSORTED, call) else str(_usual_size(call))
    if call.sort in _ROUTE_BY_ROUTE:  # stream, if that gives most of an H100's multiprocessors one block each
        bands = call.tokens * call.topk * call.inner // 16
        fitting = (each.name for each in _STREAMS if 110 < bands // each.bands < 132)
        return next(fitting, None) if stage == "gate_up" and call.target == "sm_90" else None
    if stage == "reduction":
        return "atomic" if call.weights == "mxfp4" or call.tokens > 64 else "ordered"
    table = _USUAL[call.weights]
    tiling = table[min(size for size in table if size >= _rows(call))][stage == "down"]
    return (tiling if call.target == "sm_90" else tiling._replace(blocks_per_sm=None)).name
