"""The formats of experts' weights, as data: their types, their layouts, and which weights share a scale."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.formats import fp8, mxfp4
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED

FormatName = Literal["mxfp4", "nvfp4", "int4", "fp8", "bf16", "f16"]

# A checkpoint's own layouts: the gate's rows and then the up projection's, or one of each in turn.
PLAIN = "gate_up_separated"
ALTERNATING = "gate_up_alternating"
PLAIN_LAYOUTS = PLAIN, ALTERNATING

PAIRED = "gate_up_separated_paired_v1"  # see `paired.py`

BYTES = torch.uint8, torch.int8
FLOATS = torch.float32, torch.bfloat16, torch.float16
HALVES = torch.bfloat16, torch.float16
_FP4_TYPES = torch.float4_e2m1fn_x2, *BYTES
_E8M0 = torch.float8_e8m0fnu


class Format(NamedTuple):
    name: FormatName
    bits: int  # of a weight
    types: tuple[torch.dtype, ...]  # that the weights may have
    scale_types: tuple[torch.dtype, ...]
    layouts: tuple[str, ...]  # that the kernels read. `prepare_experts` gives the first
    group: int | None = None  # the weights of a row that share a scale, if the format fixes that
    token_types: tuple[torch.dtype, ...] = HALVES

    @property
    def is_repacked(self) -> bool:
        return PLAIN not in self.layouts

    @property
    def per_item(self) -> int:
        """How many weights an element of their tensor holds."""
        return max(8 // self.bits, 1)


_SIXTEEN_BIT_LAYOUTS = *PLAIN_LAYOUTS, SEPARATED, INTERLEAVED
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("mxfp4", 4, _FP4_TYPES, (_E8M0, *BYTES), (SEPARATED, INTERLEAVED), group=mxfp4.GROUP),
        Format("nvfp4", 4, _FP4_TYPES, (torch.float8_e4m3fn,), (PAIRED,), group=16),
        Format("int4", 4, BYTES, FLOATS, (PAIRED,)),
        Format("fp8", 8, tuple(fp8.TYPES), (*FLOATS, _E8M0), (*PLAIN_LAYOUTS, SEPARATED)),
        Format("bf16", 16, (torch.bfloat16,), (), _SIXTEEN_BIT_LAYOUTS, token_types=(torch.bfloat16,)),
        Format("f16", 16, (torch.float16,), (), _SIXTEEN_BIT_LAYOUTS, token_types=(torch.float16,)),
    )
}
_BY_WEIGHTS = {dtype: each for each in reversed(FORMATS.values()) for dtype in each.types}
_BY_BOTH = {(dtype, scales): each for each in FORMATS.values() for dtype in each.types for scales in each.scale_types}


def format_of(weights: torch.dtype, scales: torch.dtype | None) -> Format | None:
    """The one that has both types, or else the first whose weights have theirs."""
    if scales is not None and (weights, scales) in _BY_BOTH:
        return _BY_BOTH[weights, scales]
    return _BY_WEIGHTS.get(weights)


class Blocks(NamedTuple):
    """The weights that share a scale: so many rows, by so many along the depth."""

    rows: int
    depth: int
    part_rows: int  # from the gate's first row to the up projection's, with any padding that ends the gate's last block


def block_length(size: int, scales: int, format: str) -> int | None:
    """How many of `size` weights share each of so many scales, if they can be shared out.

    The last block of 128 may be short. If equal blocks would fit too, int4 means those, and FP8 does not.
    """
    equal = size // scales if scales and size % scales == 0 else None
    if format == "int4" and equal and equal % mxfp4.GROUP == 0:
        return equal
    return fp8.BLOCK if scales > 1 and scales == fly.cdiv(size, fp8.BLOCK) else equal


def blocks_of(format: str, parts: int, rows: int, depth: int, scales: tuple[int, ...]) -> Blocks | None:
    """For a matrix whose parts have so many rows each, and scales of that shape. None if they do not fit it."""
    down, along = scales
    block_depth = block_length(depth, along, format)
    if block_depth is None or (along > 1 and block_depth % mxfp4.GROUP):
        return None
    blocks_in_part = fly.cdiv(rows, fp8.BLOCK)
    if down == parts * blocks_in_part:
        return Blocks(fp8.BLOCK, block_depth, blocks_in_part * fp8.BLOCK)
    block_rows = block_length(parts * rows, down, format)
    return None if block_rows is None else Blocks(block_rows, block_depth, rows)
