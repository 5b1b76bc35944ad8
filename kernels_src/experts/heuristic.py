"""The variants of `fused_moe` for calls that no table serves, from the work and the device's properties."""

from __future__ import annotations

import flydsl as fly
from flydsl.kernels.experts import tilings, variants
from flydsl.kernels.experts.tilings import takes_tall_tiles
from flydsl.kernels.formats.preshuffled import BAND


def _usual_stream(call: fly.Call) -> str | None:
    """One that gives most of the multiprocessors a block each, if there is a copy engine to feed it."""
    gpu = fly.properties(call.target)
    if "tma" not in gpu.features or call.weights != "mxfp4":
        return None
    bands = variants.routes(call) * call.inner // BAND
    for stream in tilings.STREAMS:
        blocks = bands // stream.bands
        if gpu.multiprocessors * 5 // 6 < blocks < gpu.multiprocessors:
            return stream.name
    return None


def choose(name: str, call: fly.Call) -> str | None:
    """For one of the keys of `VARIANTS`, the variant to try first. None leaves it to their order."""
    if name == "sort":
        is_sparse = call.tokens == 1 or variants.routes(call) < 0.1 * call.experts  # few routes share an expert
        if is_sparse and not variants.refuse_sort(variants.UNSORTED, call):
            return "none"
        return str(variants.usual_block_size(call))
    if call.sort in variants.DIRECT_SORTS:
        return _usual_stream(call) if name == "gate_up" else None
    if name == "reduction":
        return "atomic" if tilings.bits_of(call.weights) == 4 or call.tokens > 64 else "ordered"
    tiling = tilings.usual_tiling(name, call.weights, variants.tile_rows(call))
    if variants.doubles_tokens(call) and variants.is_short_of_registers(call):
        return "n64k128s3w4" if name == "gate_up" else "n64k128s4w4"  # the others would spill
    return tiling.name if takes_tall_tiles(call.target) else tiling.without_register_limit().name
