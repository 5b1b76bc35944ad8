"""Experts' weights in the layout that suits a Triton kernel, and how it reads them.

A matrix is cut into *slabs* along its depth, and a slab has its rows one after another. So each tile is one stretch of
memory, and so are its scales. Of a row's 128 weights of 4 bits, 16-bit word j has those at j, 32 + j, 64 + j and
96 + j. The words are then loaded as the matrix unit wants its operand, and decoded two at a time where they are.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

# Where each of a word's four codes has its bits, lowest first. A shift and a mask turn most FP4 codes into bf16.
_FP4_PLACES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)
_INT4_PLACES = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
FP4_SHORTFALL = tl.constexpr(256.0)  # decoded FP4 is so many times too small, which leaves room for its scales


@dataclass(frozen=True)
class Shape:
    format: str
    parts: int
    rows: int  # of each part
    depth: int
    slab: int  # its depth
    groups: int = 1  # the scales of a row in one slab
    is_nvidia: bool = torch.version.hip is None


class Matrices(NamedTuple):
    shape: Shape
    weights: torch.Tensor  # [experts, slabs, parts * rows, items]
    scales: torch.Tensor | None = None  # [experts, slabs, parts * rows, groups], or FP8's [experts, slabs, blocks]


def _slabs(matrices: torch.Tensor, items: int) -> torch.Tensor:
    padded = functional.pad(matrices, (0, -matrices.shape[-1] % items))
    return padded.unflatten(-1, (-1, items)).transpose(-3, -2).contiguous()


def _words(packed: torch.Tensor, format: str) -> torch.Tensor:
    """Of one expert."""
    codes = _slabs(torch.stack([packed & 15, packed >> 4], -1).flatten(1), 128).unflatten(-1, (4, 32))
    places = _INT4_PLACES if format == "int4" else _FP4_PLACES
    spread = [[sum((code >> bit & 1) << to for bit, to in enumerate(each)) for code in range(16)] for each in places]
    quarters = torch.arange(4, device=packed.device)[:, None]
    return torch.tensor(spread, device=packed.device)[quarters, codes.long()].sum(-2).to(torch.int16)


def repack(format: str, parts: int, weights: torch.Tensor, scales: torch.Tensor | None = None) -> Matrices:
    """From a checkpoint's [experts, parts * rows, depth], where 4-bit weights are two to a byte."""
    rows = weights.shape[1] // parts
    depth = weights.shape[2]
    if scales is None:
        return Matrices(Shape(format, parts, rows, depth, 64), _slabs(weights, 64))
    if format == "fp8":
        slabs = _slabs(weights.view(torch.uint8), 128).view(weights.dtype)
        return Matrices(Shape(format, parts, rows, depth, 128), slabs, scales.mT.contiguous())
    group = 2 * depth // scales.shape[-1]
    shared = math.gcd(group, 128)
    movable = scales if format == "int4" else scales.view(torch.uint8)
    moved = _slabs(movable.repeat_interleave(group // shared, -1), 128 // shared).view(scales.dtype)
    words = torch.stack([_words(expert, format) for expert in weights])
    return Matrices(Shape(format, parts, rows, 2 * depth, 128, 128 // shared), words, moved)


# From two words to four pairs of bf16, each an integer plus 128, or FP4 times 2⁻¹²⁶. `lop3` with 0xEA is a & b | c.
_INT4 = tl.constexpr("""{
    .reg .b32 word, shifted;
    mov.b32 word, $4;
    lop3.b32 $0, word, 0x000F000F, 0x43004300, 0xEA;
    shr.u32 shifted, word, 4;
    lop3.b32 $1, shifted, 0x000F000F, 0x43004300, 0xEA;
    shr.u32 shifted, word, 8;
    lop3.b32 $2, shifted, 0x000F000F, 0x43004300, 0xEA;
    shr.u32 shifted, word, 12;
    lop3.b32 $3, shifted, 0x000F000F, 0x43004300, 0xEA;
}""")
_FP4 = tl.constexpr("""{
    .reg .b32 word, shifted;
    mov.b32 word, $4;
    and.b32 $0, word, 0x81C081C0;
    shl.b32 shifted, word, 3;
    and.b32 $1, shifted, 0x81C081C0;
    shl.b32 shifted, word, 6;
    and.b32 $2, shifted, 0x81C081C0;
    shl.b32 shifted, word, 1;
    and.b32 $3, shifted, 0x80008000;
    shr.u32 shifted, word, 5;
    lop3.b32 $3, shifted, 0x01000100, $3, 0xEA;
    shr.u32 shifted, word, 4;
    lop3.b32 $3, shifted, 0x00C000C0, $3, 0xEA;
}""")


@triton.jit
def _bf16(bits):
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _quarters(words, SHAPE: tl.constexpr):
    """Without the assembly, Triton decodes one weight at a time, in twice as many instructions."""
    if SHAPE.is_nvidia:
        TEXT: tl.constexpr = _INT4 if SHAPE.format == "int4" else _FP4
        TYPES: tl.constexpr = tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16
        result = tl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [words], TYPES, is_pure=True, pack=2)
    elif SHAPE.format == "int4":
        result = [_bf16(words >> shift & 15 | 0x4300) for shift in (0, 4, 8, 12)]
    else:
        bits = words.to(tl.uint16, bitcast=True)
        last = bits << 1 & 0x8000 | bits >> 5 & 0x100 | bits >> 4 & 0xC0
        result = _bf16(bits & 0x81C0), _bf16(bits << 3 & 0x81C0), _bf16(bits << 6 & 0x81C0), _bf16(last)
    return result


@triton.jit
def decode(words, scales, SHAPE: tl.constexpr):
    """From words [rows, 32] and scales [rows, groups] to bf16 [rows, 128]."""
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    first, second, third, fourth = _quarters(words, SHAPE)
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 2, 3, 1).reshape(ROWS, 128)
    if SHAPE.format == "int4":
        values -= 136.0
    elif SHAPE.format == "mxfp4":  # 2¹¹⁸ is 2¹²⁶ over the shortfall
        scales = _bf16(scales.to(tl.int16) + 118 << 7)
    else:
        scales = (scales.to(tl.float32) * 2.0**118).to(tl.bfloat16)
    return values * tl.broadcast_to(scales[:, :, None], (ROWS, GROUPS, 128 // GROUPS)).reshape(ROWS, 128)
