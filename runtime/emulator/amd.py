"""AMD's primitives. No AMD GPU has confirmed these models.

The tests hold gfx942's matrix instructions to the lane maps of AMD's matrix instruction calculator. That tool does not
cover what is new in gfx950, which follows second-hand accounts of the CDNA4 ISA, each named beside its model.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.arithmetic import Model, pack_halves
from flydsl.runtime.emulator.program import Instruction, Lanes
from flydsl.runtime.emulator.waves import MatrixModel, from_lanes

_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E8M0 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _dpp(op: Instruction, word: Lanes) -> Lanes:
    control, lane = op.attrs["control"], np.arange(64)
    if control <= 0xFF:  # quad_perm: two bits for each lane of a quad
        return from_lanes(word, lane & ~3 | control >> 2 * (lane & 3) & 3)
    if 0x121 <= control <= 0x12F:  # row_ror
        return from_lanes(word, lane & ~15 | (lane - (control & 15)) & 15)
    width = {0x140: 16, 0x141: 8}[control]  # row_mirror, row_half_mirror
    return from_lanes(word, lane - lane % width + (width - 1 - lane % width))


def _decode_fp4(op: Instruction, word: Lanes, scale: Lanes) -> Lanes:
    """v_cvt_scalef32_pk_bf16_fp4: one byte's two values, times the scale's exponent field read as e8m0.

    As MLIR's ROCDL dialect describes the op, and as the software fallback in HIP's FP4 header does it.
    """
    byte, factor = word >> 8 * op.attrs["byte"], _E8M0[scale.view(np.uint32) >> 23 & 0xFF]
    return pack_halves(_FP4[byte & 15] * factor, _FP4[byte >> 4 & 15] * factor, "bf16")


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


MODELS: dict[str, Model] = {"amd.cvt.scalef32.pk.bf16.fp4": _decode_fp4}
WAVE_MODELS: dict[str, Model] = {
    "amd.ds_bpermute": lambda op, address, word: from_lanes(word, address >> 2 & 63),
    "amd.dpp": _dpp,
    **{
        f"amd.mfma.16x16x{depth}.{dtype}": _mfma(dtype, depth)
        for dtype, depth in (("f32", 4), ("f16", 16), ("bf16", 16), ("f16", 32), ("bf16", 32))
    },
}
