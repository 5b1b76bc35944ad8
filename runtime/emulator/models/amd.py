"""AMD's primitives. No AMD GPU has confirmed these models.

The tests hold gfx942's matrix instructions to the lane maps of AMD's matrix instruction calculator. That tool does not
cover what is new in gfx950, which follows second-hand accounts of the CDNA4 ISA, each named beside its model.
"""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.models.arithmetic import Model, extreme, pack_halves
from flydsl.runtime.emulator.models.waves import NARROW, MatrixModel, from_lanes, unpack, values_by_code
from flydsl.runtime.emulator.program import Instruction, Lanes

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


def _wide_mfma(dtype: str, depth: int) -> MatrixModel:
    """Each half of the wave holds half of the depth. Of the result, the halves take turns at four rows each."""
    run = depth // 2
    return MatrixModel(
        dtype,
        wave=64,
        m=32,
        n=32,
        k=depth,
        a=lambda lane, i: (lane % 32, lane // 32 * run + i),
        b=lambda lane, i: (lane // 32 * run + i, lane % 32),
        c=lambda lane, i: (i // 4 * 8 + lane // 32 * 4 + i % 4, lane % 32),
    )


def _transpose(op: Instruction, *words: Lanes) -> list[Lanes]:
    """ds_read_b64_tr_b16, given what each lane's address holds.

    Sixteen lanes' 64 elements are a matrix of four rows, and each lane receives a column. As Modular's documentation of
    `ds_read_tr16_b64_row` has it.
    """
    matrices = np.stack(words, -1).view(np.uint16).reshape(-1, 4, 16)
    columns = np.ascontiguousarray(matrices.swapaxes(1, 2)).view(np.uint32).reshape(-1, 64, 2)
    return [columns[..., 0], columns[..., 1]]


def _widen_fp8(op: Instruction, word: Lanes) -> list[Lanes]:
    """v_cvt_pk_f32_fp8. The format is the target's own: fnuz on gfx942, and OCP's on gfx950."""
    first = 2 * op.attrs["half"]
    return unpack(word, op.attrs["dtype"])[first : first + 2]


def _fp8_to_f16(op: Instruction, word: Lanes) -> Lanes:
    """v_cvt_scalef32_pk_f16_fp8, of the lower half and with a scale of 1."""
    low, high, *_ = unpack(word, "f8e4m3fn")
    return pack_halves(low, high, "f16")


def _narrow_to_fp8(op: Instruction, *pair: Lanes) -> Lanes:
    """v_cvt_pk_fp8_f32 and v_cvt_pk_bf8_f32 round to nearest even, and by default do not saturate."""
    low, high = (x.astype(NARROW[op.attrs["dtype"]]).view(np.uint8).astype(np.uint32) for x in pair)
    both: Lanes = low | high << 8
    return both


def _extreme(op: Instruction, *values: Lanes) -> Any:
    function = np.minimum if op.attrs["kind"] == "min" else np.maximum
    return functools.reduce(functools.partial(extreme, function), values)


def _median(op: Instruction, a: Lanes, b: Lanes, c: Lanes) -> Any:
    """v_med3_f32. With a NaN among them, it gives the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), np.fmin(np.fmin(a, b), c), middle)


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
    "amd.cvt_pk_f32_fp8": _widen_fp8,
    "amd.cvt_scalef32_pk_f16_fp8": _fp8_to_f16,
    "amd.cvt_pk_fp8_f32": _narrow_to_fp8,
    "amd.extreme": _extreme,
    "amd.med3": _median,
    "amd.perm": _permute,
    "amd.pin": _first_lane,
    "amd.readfirstlane": _first_lane,
    "amd.scheduling_barrier": lambda op, *values: [],
}
WAVE_MODELS: dict[str, Model] = {
    "amd.ds_bpermute": lambda op, address, word: from_lanes(word, address >> 2 & 63),
    "amd.dpp": _dpp,
    "amd.ds_read_b64_tr_b16": _transpose,
    "amd.permlane_swap": _swap_rows,
    "amd.mfma_scale_16x16x128": _scaled_mfma,
    "amd.mfma_16x16x8_xf32": _mfma("tf32", 8),
    **{f"amd.mfma_32x32x{depth}_i8": _wide_mfma("i8", depth) for depth in (16, 32)},
    **{f"amd.mfma_32x32x{depth}_{dtype}": _wide_mfma(dtype, depth) for dtype in ("f16", "bf16") for depth in (8, 16)},
    **{f"amd.mfma_16x16x{depth}_i8": _mfma("i8", depth) for depth in (32, 64)},
    **{
        f"amd.mfma_16x16x{depth}_{dtype}": _mfma(dtype, depth)
        for dtype, depth in (("f32", 4), ("f16", 16), ("bf16", 16), ("f16", 32), ("bf16", 32), ("f8e4m3fnuz", 32))
    },
}
