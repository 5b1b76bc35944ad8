"""The variants of `fused_moe`, the rules that admit them, and the choice for calls that no table serves.

The tuner chooses `sort`, `gate_up`, `down` and `reduction` in that order, so a rule can read the earlier choices from
the call. A rule gives the reason for a refusal, or None.
"""

from __future__ import annotations

import math
from functools import partial

import flydsl as fly
from flydsl.kernels.experts import tilings
from flydsl.kernels.experts.tilings import WARP, Direct, Tiling, takes_tall_tiles, tallest_tile
from flydsl.kernels.formats import fp8, mxfp4
from flydsl.kernels.formats.preshuffled import BAND

# The values of `sort` are block sizes, and these two.
UNSORTED = 0  # no sort is needed
GIVEN = -1  # the caller has sorted
_BLOCK_SIZES = 1, 8, 16, 24, 32, 48, 64, 96, 128, 160
_DIRECT_SORTS = UNSORTED, 1  # the direct kernels take one route at a time

_TILE_COST = 48  # what a tile costs besides its rows, in rows
_MAX_SUMS = 160  # in one thread's registers
_MAX_THREADS = 1024  # in a block

# For the direct kernels, whose blocks hold all their weights at once.
_REGISTER_FILE_BYTES = 256 << 10  # of a multiprocessor
_WORKING_BYTES = 96  # of registers, that a thread of gate_up needs besides those for weights
_MAX_GATE_UP_BYTES = 128 << 10
_MAX_DOWN_BYTES = 64 << 10
_MAX_STREAMED_BYTES = 192 << 10  # which lie in shared memory


def _routes(call: fly.Call) -> int:
    return int(call.tokens * call.topk)


def _routes_per_expert(call: fly.Call) -> float:
    """A count that few experts exceed, if the routing is even: 1.5 standard deviations above the mean."""
    mean: float = _routes(call) / call.experts
    return mean + 1.5 * math.sqrt(mean)


def _band_bytes(depth: int) -> int:
    return BAND * depth // mxfp4.PER_BYTE


def _lacks_matrix_units(call: fly.Call) -> bool:
    """For this call's types. FP8 is widened to f16, which every target's take."""
    return bool(call.dtype == "bfloat16" and call.weights != "fp8" and not fly.properties(call.target).native_bf16)


# The sort.


def _cost(block_size: int, call: fly.Call) -> int:
    """Of one expert, in rows."""
    blocks = math.ceil(_routes_per_expert(call) / block_size)
    return blocks * (block_size + _TILE_COST)


def _usual_block_size(call: fly.Call) -> int:
    tallest = tallest_tile(call.weights, call.target)
    if call.weights == "mxfp4" and call.dtype == "float16":  # each token then takes the registers of two
        tallest = min(tallest, 32)
    sizes = [size for size in tilings.usual_block_sizes(call.weights) if size <= tallest]
    return min(sizes, key=lambda size: _cost(size, call))


def _refuse_sort(sort: int, call: fly.Call) -> str | None:
    multiple = fp8.BLOCK if call.weights == "fp8" else mxfp4.GROUP
    if call.width % multiple or call.inner % multiple:
        return f"the widths of {call.weights} experts are multiples of {multiple}"
    if call.weights == "bf16" and call.dtype != "bfloat16":
        return "bf16 experts take only bfloat16 tokens"
    is_sorted = hasattr(call, "block_size")
    if sort == GIVEN:
        return None if is_sorted else "the routes are not already sorted"
    if is_sorted:
        return "the routes are already sorted"
    if sort in _DIRECT_SORTS:
        return _refuse_direct_sort(call)
    return _refuse_block_size(sort, call)


def _refuse_direct_sort(call: fly.Call) -> str | None:
    if call.weights != "mxfp4":
        return "it takes only MXFP4"
    gate_up_bytes = 2 * _band_bytes(call.width)
    down_bytes = call.topk * _band_bytes(call.inner)
    if gate_up_bytes > _MAX_GATE_UP_BYTES or down_bytes > _MAX_DOWN_BYTES or call.topk * WARP > _MAX_THREADS:
        return "a block's weights would not fit its registers"
    if _lacks_matrix_units(call):
        return f"the matrix units of {call.target} do not take {call.dtype}"
    if 2 * _routes(call) > call.experts:
        return "too many routes would read an expert again"
    return None


def _refuse_block_size(size: int, call: fly.Call) -> str | None:
    """Admits only the sizes near the usual one, so that the tuner does not try them all."""
    tallest = tallest_tile(call.weights, call.target)
    if size > tallest:
        return f"tiles of {call.weights} on {call.target} have at most {tallest} rows"
    usual = _usual_block_size(call)
    costs_little_more = _cost(size, call) <= 1.2 * _cost(usual, call)
    if size < usual:
        nearly_holds_the_mean = _routes(call) <= 1.25 * size * call.experts
        if usual > 2 * size or not (costs_little_more or nearly_holds_the_mean):
            return "its blocks are too small for this many tokens"
    if size > usual:
        is_mostly_padding = size > 4 * _routes_per_expert(call)
        if is_mostly_padding or not costs_little_more:
            return "its blocks are too large for this many tokens"
    return None


# The projections.


def _refuse_direct(direct: Direct, projection: str, call: fly.Call) -> str | None:
    if call.sort not in _DIRECT_SORTS:
        return "the direct kernels go with sort=none or 1"
    if projection == "down":
        fits_a_block = call.topk * direct.warps * WARP <= _MAX_THREADS
        has_work_for_each = call.inner >= 128 * direct.warps
        is_useful = direct.warps == 1 or (fits_a_block and has_work_for_each)
        return None if is_useful else "its blocks would have too many threads"
    weight_bytes = 2 * _band_bytes(call.width)  # for a band of gates and one of ups
    if direct.bands:
        height = BAND * direct.bands
        if call.width % 512 or call.inner % height:
            return f"it needs a width that is a multiple of 512, and an inner width of {height}"
        return None if direct.bands * weight_bytes <= _MAX_STREAMED_BYTES else "its bands would not fit shared memory"
    needed = weight_bytes + direct.warps * WARP * _WORKING_BYTES
    room = _REGISTER_FILE_BYTES / (direct.blocks_per_sm or 1)
    return None if needed <= room else "a block's weights would not fit its registers"


def _tile_rows(call: fly.Call) -> int:
    block_size = call.block_size if call.sort == GIVEN else call.sort
    return tilings.tile_rows(block_size, call.weights, call.target)


def _refuse_tiling(tiling: Tiling, projection: str, call: fly.Call) -> str | None:
    if call.sort in _DIRECT_SORTS:
        return "it needs the routes sorted into blocks"
    if _lacks_matrix_units(call) and tiling not in tilings.NARROW:
        return f"the matrix units of {call.target} do not take these types"
    if not _lacks_matrix_units(call) and tiling in tilings.NARROW:
        return f"the matrix units of {call.target} take these types"

    is_gate_up = projection == "gate_up"
    depth = call.width if is_gate_up else call.inner
    if (tiling.depth == 64) != (call.weights == "bf16"):  # the others' scales come 128 along the depth at a time
        return f"its depth does not suit {call.weights}"
    if tiling.depth > 128 and depth % tiling.depth:
        return "its depth does not divide the weights'"
    if call.weights == "fp8" and is_gate_up and tiling.columns != fp8.BLOCK:
        return f"to quantise its own result, gate_up of FP8 is {fp8.BLOCK} wide"

    rows = _tile_rows(call)
    if tiling.blocks_per_sm and not (takes_tall_tiles(call.target) and rows >= 64):
        return "its limit on registers is for tall tiles with wgmma"
    parts = 2 if is_gate_up else 1
    threads = tiling.waves * fly.properties(call.target).wave
    if parts * rows * tiling.columns > _MAX_SUMS * threads:
        return "its sums would not fit the registers"
    if tiling.columns < min(2 * rows, 64):
        return "it is too narrow for so many rows"
    return None


def _variants_of(projection: str) -> list[fly.Variant]:
    direct = [
        fly.Variant(each.name, each, refuse=partial(_refuse_direct, each, projection), fast_path="direct_experts")
        for each in tilings.DIRECT[projection]
    ]
    grouped = [
        fly.Variant(each.name, each, refuse=partial(_refuse_tiling, each, projection))
        for each in tilings.all_tilings(projection)
    ]
    return direct + grouped


VARIANTS = {
    "sort": [
        fly.Variant("none", UNSORTED, refuse=partial(_refuse_sort, UNSORTED), fast_path="direct_order"),
        *(fly.Variant(str(size), size, refuse=partial(_refuse_sort, size)) for size in _BLOCK_SIZES),
        fly.Variant("given", GIVEN, refuse=partial(_refuse_sort, GIVEN)),
    ],
    "gate_up": _variants_of("gate_up"),
    "down": _variants_of("down"),
    "reduction": [fly.Variant("ordered", False), fly.Variant("atomic", True, fast_path="atomic_reduction")],
}


# The heuristic.


def _usual_stream(call: fly.Call) -> str | None:
    """One that gives most of the multiprocessors a block each, if there is a copy engine to feed it."""
    gpu = fly.properties(call.target)
    if "tma" not in gpu.features:
        return None
    bands = _routes(call) * call.inner // BAND
    for stream in tilings.STREAMS:
        blocks = bands // stream.bands
        if gpu.multiprocessors * 5 // 6 < blocks < gpu.multiprocessors:
            return stream.name
    return None


def heuristic(name: str, call: fly.Call) -> str | None:
    """For one of the keys of `VARIANTS`, the variant to try first. None leaves it to their order."""
    if name == "sort":
        is_sparse = _routes(call) < 0.1 * call.experts  # few routes share an expert
        if is_sparse and not _refuse_sort(UNSORTED, call):
            return "none"
        return str(_usual_block_size(call))
    if call.sort in _DIRECT_SORTS:
        return _usual_stream(call) if name == "gate_up" else None
    if name == "reduction":
        return "atomic" if call.weights == "mxfp4" or call.tokens > 64 else "ordered"
    tiling = tilings.usual_tiling(name, call.weights, _tile_rows(call))
    return tiling.name if takes_tall_tiles(call.target) else tiling.without_register_limit().name
