"""The variants of `fused_moe` for calls that no table serves, from the work and the device's properties."""

from __future__ import annotations

import math
from statistics import NormalDist

import flydsl as fly
from flydsl.kernels.experts import tilings, variants
from flydsl.kernels.experts.tilings import Direct, Tiling, bits_of, loop
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.preshuffled import BAND

# For each multiprocessor, the weights that it could read in the time that sorting and tiling cost.
_SORTING_BYTES = 80 << 10
_MOST_DIRECT_CHOICES = 16  # of a token: a block of down has a band of each
_HELD_BAND_BYTES = 4096  # that a warp of down can keep in registers
_LONG_BLOCK_BYTES = 128 << 10  # of weights, for which a block of gate_up is worth larger turns
_FEW_TURNS = 4
_MOST_BLOCKS = 5  # of down, for which a multiprocessor's shared memory is divided
_TALL_ROWS = {4: 48, 8: 32}  # of a tile, by the bits of a weight
_WHOLE_ROWS = 128  # of a tile that has the widest products. Others may pad less, but must be multiplied transposed
_NEARLY = 0.9  # of the blocks that run at once: from so many expected tiles, uneven routes often make too many
_TILES_PER_MULTIPROCESSOR = 1.5  # that keep the memory busy


def choose(stage: str, call: fly.Call) -> str | None:
    """For one of the keys of `VARIANTS`, the variant to try first. None leaves it to their order."""
    if stage == "sort":
        return "none" if _is_better_direct(call) else str(_block_size(call))
    is_direct = call.sort in variants.DIRECT_SORTS
    if stage == "reduction":
        return "atomic" if not is_direct and _is_better_atomic(call) else "ordered"
    if is_direct:
        return (_direct_gate_up(call) if stage == "gate_up" else _direct_down(call)).name
    if _would_spill(stage, call):
        return "n64k128s3w4" if stage == "gate_up" else "n64k128s4w4"
    tiling = _tiling(stage, call)
    if stage == "gate_up" and tiling and tiling.blocks_per_sm and _mean_routes(call) < 1.5 * variants.tile_rows(call):
        return "n128k128s6w8"  # memory is the limit, and a deep ring keeps it busier than a second block does
    return tiling.name if tiling else None


def _mean_routes(call: fly.Call) -> float:
    """Of an expert."""
    return float(variants.routes(call) / call.experts)


def _terms(call: fly.Call, rows: int) -> int:
    return tilings.terms(rows, call.weights, call.dtype == "float16", call.target)


def _expected_tiles(rows: int, call: fly.Call) -> float:
    """Of an expert that has any routes, if the routing is even."""
    mean = _mean_routes(call)
    routes = NormalDist(mean, math.sqrt(mean) or 1)
    sure = max(int(mean - 4 * routes.stdev) // rows, 0)  # tiles that are full
    ends = range((sure + 1) * rows, int(mean + 4 * routes.stdev), rows)
    return 1 + sure + sum(1 - routes.cdf(end + 0.5) for end in ends)


def _block_size(call: fly.Call) -> int:
    if variants.routes_per_expert(call) <= variants.SHORT_ROWS:  # a second tile would cost far more than padding
        return variants.usual_block_size(call)
    tallest = variants.tallest_usual_tile(call)
    if _terms(call, tallest) > 1:
        tallest = tilings.tallest_tile(call.weights, call.target) // 2
    if bits_of(call.weights) == 16 and _mean_routes(call) > tilings.MANY_TILES * _WHOLE_ROWS:
        tallest = min(tallest, _WHOLE_ROWS)
    sizes = [size for size in tilings.usual_block_sizes(call.weights) if size <= tallest]
    admitted = [size for size in sizes if not variants.refuse_sort(size, call)] or sizes
    return min(admitted, key=lambda size: _expected_tiles(size, call) * (size + variants.TILE_COST))


def _would_spill(projection: str, call: fly.Call) -> bool:
    """With the usual tiling, which is wider or deeper."""
    is_tall = variants.tile_rows(call) >= _TALL_ROWS.get(bits_of(call.weights), math.inf)
    return variants.is_short_of_registers(call) and (
        variants.doubles_tokens(call) or (is_tall and projection == "down")
    )


def _experts_used(call: fly.Call) -> float:
    """If the routing is even."""
    return float(call.experts * (1 - max(1 - call.topk / call.experts, 0) ** call.tokens))


def _is_better_direct(call: fly.Call) -> bool:
    """The direct kernels read an expert again for each further route that it has."""
    if call.topk > _MOST_DIRECT_CHOICES or variants.refuse_sort(variants.UNSORTED, call):
        return False
    expert_bytes = (variants.parts(call) + 1) * call.width * call.inner * bits_of(call.weights) // 8
    read_again = (variants.routes(call) - _experts_used(call)) * expert_bytes
    is_sparse = 4 * variants.routes(call) <= call.experts
    return bool(call.tokens == 1 or (is_sparse and read_again <= _SORTING_BYTES * _multiprocessors(call)))


def _is_better_atomic(call: fly.Call) -> bool:
    """It spares the routes a trip through memory, which counts where they are many beside the weights' bytes."""
    return bool(bits_of(call.weights) == 4 or (call.tokens > 64 and variants.tile_rows(call) > 8))


def _multiprocessors(call: fly.Call) -> int:
    return fly.properties(call.target).multiprocessors


def _holds_down(call: fly.Call) -> bool:
    """Whether a block of down can have all its weights in registers by the time that gate_up ends."""
    is_light = variants.band_bytes(call, call.inner) <= _HELD_BAND_BYTES
    return bool(call.weights == "mxfp4" and is_light and call.topk >= 4)


def _direct_gate_up(call: fly.Call) -> Direct:
    bands = variants.routes(call) * fly.cdiv(call.inner, BAND)
    multiprocessors = _multiprocessors(call)
    if _holds_down(call) and "tma" in fly.properties(call.target).features:  # so shared memory is all gate_up's
        for stream in tilings.STREAMS:
            has_one_for_most = multiprocessors * 2 // 3 < bands // stream.bands < multiprocessors
            if has_one_for_most and not variants.refuse_direct(stream, "gate_up", call):
                return stream
    warps = 8 if bits_of(call.weights) == 4 else 4  # decoding takes more of them
    options = [loop(16, 3, warps)]
    if bands <= multiprocessors:
        options.insert(0, loop(32, 4, 8))
    elif call.tokens > 1 and variants.parts(call) * variants.band_bytes(call, call.width) > _LONG_BLOCK_BYTES:
        options.insert(0, loop(32, 2, 8))
    return _first_that_fits(options, call, blocks=1)


def _direct_down(call: fly.Call) -> Direct:
    """One token's blocks should all be resident at once, with as many weights as can be fetched ahead."""
    if _holds_down(call):
        return Direct(warps=1)
    blocks = fly.cdiv(call.tokens * fly.cdiv(call.width, BAND), _multiprocessors(call))
    large = [loop(32, 3, 8), loop(32, 2, 8)] if blocks <= 2 else []
    return _first_that_fits([*large, loop(16, 3, 4), loop(16, 2, 4)], call, min(blocks, _MOST_BLOCKS))


def _first_that_fits(options: list[Direct], call: fly.Call, blocks: int) -> Direct:
    """So many blocks' stages, in a multiprocessor's shared memory. Else the smallest that there is."""
    bits = bits_of(call.weights)
    with_the_rest = 1 + 1 / bits + (bits == 4) / 8  # the inputs, and the scales
    room = fly.properties(call.target).shared_bytes / blocks
    fitting = (each for each in options if each.stages * (each.turn_kib << 10) * with_the_rest <= room)
    return next(fitting, loop(8, 3, 4))


def _tiling(projection: str, call: fly.Call) -> Tiling | None:
    """The first of the usual ones that has tiles enough for the device, or else the one that has most."""
    tokens = variants.tile_rows(call)
    rows = _terms(call, tokens) * tokens
    is_gate_up = projection == "gate_up"
    parts = variants.parts(call) if is_gate_up else 1
    outputs: int = call.inner if is_gate_up else call.width
    row_tiles = max(_experts_used(call), variants.routes(call) / tokens)

    def fits(tiling: Tiling) -> bool:
        bits = bits_of(call.weights)
        stage_bits = tiling.depth * (parts * tiling.columns * bits + rows * (8 if bits == 8 else 16))
        return 2 * stage_bits // 8 < fly.properties(call.target).shared_bytes

    def tiles(tiling: Tiling) -> int:
        return math.ceil(row_tiles * fly.cdiv(outputs, tiling.columns))

    def spares_a_round(tiling: Tiling) -> bool:
        """Whether all its tiles run at once, as they might not with a block fewer on each multiprocessor."""
        blocks = tiling.blocks_per_sm or 1
        return _NEARLY * (blocks - 1) < tiles(tiling) / _multiprocessors(call) <= _NEARLY * blocks

    enough = int(_TILES_PER_MULTIPROCESSOR * _multiprocessors(call))
    if is_gate_up and call.weights == "fp8":  # more tiles are not worth the launch that narrower ones need
        enough = 1
    usual = tilings.usual_tilings(projection, call.weights, rows)
    if (call.width if is_gate_up else call.inner) > _FEW_TURNS * fp8.BLOCK:  # then stages are worth more than blocks
        usual = [each for each in usual if (each.blocks_per_sm or 1) <= 2 or spares_a_round(each)]
    if variants.is_short_of_registers(call) and rows > BAND:  # then the largest would spill
        usual = [each for each in usual if max(each.columns, each.depth) <= fp8.BLOCK]
    admitted = [each for each in usual if not variants.refuse_tiling(each, projection, call)]
    fitting = list(filter(fits, admitted)) or admitted[-1:]
    well_filled = [each for each in fitting if 4 * (-outputs % each.columns) <= outputs]
    return max(well_filled or fitting, key=lambda each: min(tiles(each), enough), default=None)
