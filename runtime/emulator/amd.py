"""AMD's primitives. No AMD GPU has confirmed these models.

The tests hold gfx942's matrix instructions to the lane maps of AMD's matrix instruction calculator. That tool does not
cover what is new in gfx950, which follows second-hand accounts of the CDNA4 ISA, each named beside its model.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.arithmetic import Model, pack_halves
from flydsl.runtime.emulator.program import Instruction, Lanes
from flydsl.runtime.emulator.waves import MatrixModel, from_lanes, unpack, values_by_code

_E8M0 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _dpp(op: Instruction, word: Lanes) -> Lanes:
    control = op.attrs["control"]
    lane = np.arange(64)
    if control <= 0xFF:  # quad_perm: two bits for each lane of a quad
        return from_lanes(word, lane & ~3 | control >> 2 * (lane & 3) & 3)
    if 0x121 <= control <= 0x12F:  # row_ror
        return from_lanes(word, lane & ~15 | (lane - (control & 15)) & 15)
    width = {0x140: 16, 0x141: 8}[control]  # row_mirror, row_half_mirror
    return from_lanes(word, lane - lane % width + (width - 1 - lane % width))


def _swap_rows(op: Instruction, first: Lanes, second: Lanes) -> list[Lanes]:
    """v_permlane16_swap and 32: the first's odd runs of lanes change places with the second's even ones.

    As Rust's `core::arch::amdgpu` documents the intrinsics.
    """
    lane = np.arange(64)
    is_odd = lane & op.attrs["lanes"] != 0
    other = lane ^ op.attrs["lanes"]
    return [np.where(is_odd, from_lanes(second, other), first), np.where(is_odd, second, from_lanes(first, other))]


def _first_lane(op: Instruction, word: Lanes) -> Lanes:
    """v_readfirstlane_b32, with every lane active. A value that a block's threads share has only one column."""
    return word if word.shape[1] == 1 else word[:, ::64].repeat(64, 1)


def _decode_fp4(op: Instruction, word: Lanes, scale: Lanes) -> Lanes:
    """v_cvt_scalef32_pk_bf16_fp4: one byte's two values, times the scale's exponent field read as e8m0.

    As MLIR's ROCDL dialect describes the op, and as the software fallback in HIP's FP4 header does it.
    """
    byte = word >> 8 * op.attrs["byte"]
    factor = _E8M0[scale.view(np.uint32) >> 23 & 0xFF]
    values = values_by_code("f4e2m1")
    return pack_halves(values[byte & 15] * factor, values[byte >> 4 & 15] * factor, "bf16")


def _mfma(dtype: str, depth: int) -> MatrixModel:
    """A lane holds depth / 4 consecutive values along the depth, and four consecutive rows of the result.

    For gfx950's depth of 32, this is the rule of the shallower forms, and Triton's operand layout (`kWidth` 8).
    """
    run = depth // 4
    return MatrixModel(
        dtype,
        wave=64,
        m=16,
        n=16,
        k=depth,
        a=lambda lane, i: (lane % 16, lane // 16 * run + i),
        b=lambda lane, i: (lane // 16 * run + i, lane % 16),
        c=lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    )


def _scaled_mfma(op: Instruction, *registers: Lanes) -> list[Lanes]:
    """v_mfma_scale_f32_16x16x128_f8f6f4. Lane 16q + r holds a part of row r, and the scale of its qth 32 values.

    That part is those same 32 values of FP4. Of FP8, it is the qth 16 of each half of the depth. The scales and FP4
    are as Modular's documentation of its MXFP4 kernels has them, and FP4 and FP8 as in Composable Kernel's tables.
    """
    words = list(registers[:-6])
    scales = registers[-6:-4]
    sums = registers[-4:]
    matrices = []
    for dtype, scale in zip((op.attrs["a"], op.attrs["b"]), scales):
        halves = 1 if dtype == "f4e2m1" else 2
        values = np.stack([x for _ in range(4 * halves) for x in unpack(words.pop(0), dtype)], -1).astype(np.float64)
        rows = values.reshape(-1, 4, 16, halves, 32 // halves).transpose(0, 2, 3, 1, 4).reshape(-1, 16, 4, 32)
        factors = _E8M0[scale & 0xFF].reshape(-1, 4, 16, 1).swapaxes(1, 2)
        matrices.append((rows * factors).reshape(-1, 16, 128))
    product = (matrices[0] @ matrices[1].swapaxes(1, 2)).reshape(-1, 4, 4, 16)
    return [(product[:, :, index].reshape(-1, 64) + start).astype(np.float32) for index, start in enumerate(sums)]


def _permute(op: Instruction, upper: Lanes, lower: Lanes, selector: Lanes) -> Any:
    """v_perm_b32, for selectors below 8."""
    both = upper.astype(np.uint64) << 32 | lower
    return sum((both >> 8 * (selector >> shift & 7) & 0xFF).astype(np.uint32) << shift for shift in range(0, 32, 8))


MODELS: dict[str, Model] = {
    "amd.cvt_scalef32_pk_bf16_fp4": _decode_fp4,
    "amd.perm": _permute,
    "amd.readfirstlane": _first_lane,
    "amd.scheduling_barrier": lambda op, *values: [],
}
WAVE_MODELS: dict[str, Model] = {
    "amd.ds_bpermute": lambda op, address, word: from_lanes(word, address >> 2 & 63),
    "amd.dpp": _dpp,
    "amd.permlane_swap": _swap_rows,
    "amd.mfma_scale_16x16x128": _scaled_mfma,
    "amd.mfma_16x16x8_xf32": _mfma("tf32", 8),
    **{f"amd.mfma_16x16x{depth}_i8": _mfma("i8", depth) for depth in (32, 64)},
    **{
        f"amd.mfma_16x16x{depth}_{dtype}": _mfma(dtype, depth)
        for dtype, depth in (("f32", 4), ("f16", 16), ("bf16", 16), ("f16", 32), ("bf16", 32), ("f8e4m3fnuz", 32))
    },
}
