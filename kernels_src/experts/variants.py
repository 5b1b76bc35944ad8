"""The variants of `fused_moe`, and the rules that admit them.

The tuner chooses `sort`, `gate_up`, `down` and `reduction` in that order, so a rule can read the earlier choices from
the call. A rule gives the reason for a refusal, or None. Users' tables hold variants that earlier releases admitted,
so a rule may be loosened but not tightened.
"""

from __future__ import annotations

import math
from functools import partial

import flydsl as fly
from flydsl.kernels.experts import tilings
from flydsl.kernels.experts.tilings import WARP, Direct, Tiling, takes_tall_tiles, tallest_tile
from flydsl.kernels.formats import fp8, paired
from flydsl.kernels.formats.catalogue import FORMATS, PAIRED
from flydsl.kernels.formats.preshuffled import BAND

# The values of `sort` are block sizes, and these two.
UNSORTED = 0  # no sort is needed
GIVEN = -1  # the caller has sorted
_BLOCK_SIZES = 1, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160
DIRECT_SORTS = UNSORTED, 1  # the direct kernels take one route at a time

TILE_COST = 48  # what a tile costs besides its rows, in rows
SHORT_ROWS = 32  # of a tile, up to which its weights' bytes are all that counts
_MAX_THREADS = 1024  # in a block

# For the direct kernels, whose blocks hold all their weights at once.
_REGISTER_FILE_BYTES = 256 << 10  # of a multiprocessor
_WORKING_BYTES = 96  # of registers, that a thread of gate_up needs besides those for weights
_MAX_GATE_UP_BYTES = 128 << 10
_MAX_DOWN_BYTES = 64 << 10
_MAX_STREAMED_BYTES = 192 << 10  # which lie in shared memory


def routes(call: fly.Call) -> int:
    return int(call.tokens * call.topk)


def routes_per_expert(call: fly.Call) -> float:
    """A count that few experts exceed, if the routing is even: 1.5 standard deviations above the mean."""
    mean: float = routes(call) / call.experts
    return mean + 1.5 * math.sqrt(mean)


def band_bytes(call: fly.Call, depth: int) -> int:
    return BAND * depth * tilings.bits_of(call.weights) // 8


def parts(call: fly.Call) -> int:
    """Of gate_up's matrix."""
    return int(getattr(call, "parts", 2))


def _lacks_matrix_units(call: fly.Call) -> bool:
    """For this call's types. FP8 is widened to f16, which every target's take."""
    return bool(call.dtype == "bfloat16" and call.weights != "fp8" and not fly.properties(call.target).native_bf16)


# The sort.


def _cost(block_size: int, call: fly.Call) -> int:
    """Of one expert, in rows."""
    blocks = math.ceil(routes_per_expert(call) / block_size)
    return blocks * (block_size + TILE_COST)


def is_short_of_registers(call: fly.Call) -> bool:
    """Whether each wave holds all of a tile's tokens, in only 32 lanes."""
    return not takes_tall_tiles(call.target) and fly.properties(call.target).wave == WARP


def doubles_tokens(call: fly.Call) -> bool:
    """Beside MXFP4, each token of f16 takes the registers of two."""
    return bool(call.weights == "mxfp4" and call.dtype == "float16")


def tallest_usual_tile(call: fly.Call) -> int:
    tallest = tallest_tile(call.weights, call.target)
    if doubles_tokens(call):
        tallest = min(tallest, 16 if is_short_of_registers(call) else 32)
    if call.weights == "fp8" and is_short_of_registers(call):
        tallest = min(tallest, 32)
    return tallest


def usual_block_size(call: fly.Call) -> int:
    sizes = [size for size in tilings.usual_block_sizes(call.weights) if size <= tallest_usual_tile(call)]
    return min(sizes, key=lambda size: _cost(size, call))


def refuse_sort(sort: int, call: fly.Call) -> str | None:
    form = FORMATS[call.weights]
    if form.is_repacked and (call.width % paired.RUN or call.inner % paired.RUN):
        return f"the widths of {call.weights} experts are multiples of {paired.RUN}"
    token_types = [str(dtype).removeprefix("torch.") for dtype in form.token_types]
    if call.dtype not in token_types:
        return f"{call.weights} experts take only {' or '.join(token_types)} tokens"
    is_sorted = hasattr(call, "block_size")
    if sort == GIVEN:
        return None if is_sorted else "the routes are not already sorted"
    if is_sorted:
        return "the routes are already sorted"
    if sort in DIRECT_SORTS:
        return _refuse_direct_sort(call)
    return _refuse_block_size(sort, call)


def _refuse_direct_sort(call: fly.Call) -> str | None:
    if hasattr(call, "batch"):
        return "the tokens come in batches"
    if call.topk * WARP > _MAX_THREADS:
        return "a token has too many routes"
    if _lacks_matrix_units(call):
        return f"the matrix units of {call.target} do not take {call.dtype}"
    if call.tokens > 1 and routes(call) > call.experts:
        return "too many routes would read an expert again"
    return None


def _refuse_block_size(size: int, call: fly.Call) -> str | None:
    """Admits only the sizes near the usual one, so that the tuner does not try them all."""
    tallest = tallest_tile(call.weights, call.target)
    if size > tallest:
        return f"tiles of {call.weights} on {call.target} have at most {tallest} rows"
    usual = usual_block_size(call)
    excess = _cost(size, call) / _cost(usual, call)
    if size < usual and excess > 2:
        return "its blocks are too small for this many tokens"
    is_mostly_padding = size > 4 * routes_per_expert(call)
    if size > usual and (is_mostly_padding or excess > 1.3):
        return "its blocks are too large for this many tokens"
    return None


# The projections.


def refuse_direct(direct: Direct, projection: str, call: fly.Call) -> str | None:
    if call.sort not in DIRECT_SORTS:
        return "the direct kernels go with sort=none or 1"
    if direct.stages:
        return None
    if FORMATS[call.weights].layouts[0] == PAIRED:
        return "these weights would not fit a block's registers once they are decoded"
    if projection == "down":
        if call.topk * band_bytes(call, call.inner) > _MAX_DOWN_BYTES:
            return "a block's weights would not fit its registers"
        fits_a_block = call.topk * direct.warps * WARP <= _MAX_THREADS
        has_work_for_each = call.inner >= 128 * direct.warps
        is_useful = direct.warps == 1 or (fits_a_block and has_work_for_each)
        return None if is_useful else "its blocks would have too many threads"
    weight_bytes = parts(call) * band_bytes(call, call.width)  # for a band of gates and one of ups
    if direct.bands:
        height = BAND * direct.bands
        if call.weights != "mxfp4":
            return "it takes only MXFP4"
        if call.width % 512 or call.inner % height:
            return f"it needs a width that is a multiple of 512, and an inner width of {height}"
        gpu = fly.properties(call.target)
        most = min(_MAX_STREAMED_BYTES, gpu.shared_bytes) if "tma" in gpu.features else _MAX_STREAMED_BYTES
        return None if direct.bands * weight_bytes <= most else "its bands would not fit shared memory"
    needed = weight_bytes + direct.warps * WARP * _WORKING_BYTES
    room = _REGISTER_FILE_BYTES / (direct.blocks_per_sm or 1)
    fits = needed <= room and weight_bytes <= _MAX_GATE_UP_BYTES
    return None if fits else "a block's weights would not fit its registers"


def tile_rows(call: fly.Call) -> int:
    block_size = call.block_size if call.sort == GIVEN else call.sort
    return tilings.tile_rows(block_size, call.weights, call.target)


def refuse_tiling(tiling: Tiling, projection: str, call: fly.Call) -> str | None:
    if call.sort in DIRECT_SORTS:
        return "it needs the routes sorted into blocks"
    if _lacks_matrix_units(call) and tiling not in tilings.NARROW:
        return f"the matrix units of {call.target} do not take these types"
    if not _lacks_matrix_units(call) and tiling in tilings.NARROW:
        return f"the matrix units of {call.target} take these types"

    is_gate_up = projection == "gate_up"
    depth = call.width if is_gate_up else call.inner
    if tiling.depth < fp8.BLOCK and tilings.bits_of(call.weights) < 16:  # whose scales come 128 deep at a time
        return f"its depth does not suit {call.weights}"
    if tiling.depth > fp8.BLOCK and 8 * (-depth % tiling.depth) > depth:
        return "too much of its depth would lie beyond the weights'"

    rows = tile_rows(call)
    if call.weights == "fp8" and is_gate_up and tiling.columns != fp8.BLOCK:
        is_worth_a_launch = 2 * tiling.columns == fp8.BLOCK and rows <= SHORT_ROWS and takes_tall_tiles(call.target)
        if not is_worth_a_launch:
            return f"to quantise its own result, gate_up of FP8 is {fp8.BLOCK} wide"
    if tiling.blocks_per_sm and not takes_tall_tiles(call.target):
        return "its limit on registers is for targets with wgmma"
    if not tiling.holds((parts(call) if is_gate_up else 1) * rows, fly.properties(call.target).wave):
        return "its sums would not fit the registers"
    if tiling.columns < min(2 * rows, 64):
        return "it is too narrow for so many rows"
    return None


def _variants_of(projection: str) -> list[fly.Variant]:
    direct = [
        fly.Variant(each.name, each, refuse=partial(refuse_direct, each, projection), fast_path="direct_experts")
        for each in tilings.DIRECT[projection]
    ]
    grouped = [
        fly.Variant(each.name, each, refuse=partial(refuse_tiling, each, projection))
        for each in tilings.all_tilings(projection)
    ]
    return direct + grouped


VARIANTS = {
    "sort": [
        fly.Variant("none", UNSORTED, refuse=partial(refuse_sort, UNSORTED), fast_path="direct_order"),
        *(fly.Variant(str(size), size, refuse=partial(refuse_sort, size)) for size in _BLOCK_SIZES),
        fly.Variant("given", GIVEN, refuse=partial(refuse_sort, GIVEN)),
    ],
    "gate_up": _variants_of("gate_up"),
    "down": _variants_of("down"),
    "reduction": [fly.Variant("ordered", False), fly.Variant("atomic", True, fast_path="atomic_reduction")],
}
