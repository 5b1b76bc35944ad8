"""NVIDIA's primitives, as the PTX ISA describes them. The GPU tests compare each with hardware."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.models.arithmetic import Model, pack_halves, signed
from flydsl.runtime.emulator.models.waves import MatrixModel, accumulated, from_lanes, unpack
from flydsl.runtime.emulator.program import Instruction, Lanes


def _shuffle(op: Instruction, word: Lanes, lane: Lanes) -> Lanes:
    return from_lanes(word, (np.arange(32, dtype=np.uint32) ^ lane if op.attrs["mode"] == "bfly" else lane) & 31)


def _redux(op: Instruction, word: Lanes) -> Lanes:
    kind = op.attrs["kind"]
    values = signed(word) if kind in ("min", "max") else word
    function: Any = {"add": np.add, "min": np.minimum, "max": np.maximum}[kind[-3:]]
    result: Lanes = function.reduce(values, 1, values.dtype, keepdims=True).view(np.uint32)
    return result


def _lop3(op: Instruction, a: Lanes, b: Lanes, c: Lanes) -> Any:
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    rows = [row for row in range(8) if op.attrs["table"] >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


def _to_fp8_pair(op: Instruction, upper: Lanes, lower: Lanes) -> Any:
    kind, largest = {"e4m3": (ml_dtypes.float8_e4m3fn, 448), "e5m2": (ml_dtypes.float8_e5m2, 57344)}[op.attrs["format"]]
    high, low = (
        np.where(np.isnan(x), 0x7F, np.clip(x, -largest, largest).astype(kind).view(np.uint8)).astype(np.uint32)
        for x in (upper, lower)
    )
    return high << 8 | low


def _from_fp8_pair(op: Instruction, word: Lanes) -> Lanes:
    low, high = (byte.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) for byte in (word, word >> 8))
    return pack_halves(low, high, "f16")


def _to_fp4_pair(op: Instruction, upper: Lanes, lower: Lanes) -> Any:
    """NaN becomes the largest positive value."""
    saturated = (np.where(np.isnan(x), 6, np.clip(x, -6, 6)) for x in (upper, lower))
    high, low = (x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).astype(np.uint32) for x in saturated)
    return high << 4 | low


def _from_fp4_pair(op: Instruction, word: Lanes) -> Lanes:
    low, high, *_ = unpack(word, "f4e2m1")
    return pack_halves(low, high, "f16")


def _load_matrices(op: Instruction, *words: Lanes) -> list[Lanes]:
    """Lane 8m + r has read row r of matrix m. Lane 4g + q gets elements 2q and 2q + 1 of row g, or of column g."""
    rows = np.stack(words, -1).view(np.uint16).reshape(-1, 4, 8, 8)
    matrices = np.ascontiguousarray(rows.swapaxes(2, 3) if op.attrs["transposed"] else rows)
    return list(matrices.view(np.uint32).reshape(-1, 4, 32).swapaxes(0, 1)[: len(op.results)])


def _store_matrices(op: Instruction, *words: Lanes) -> list[Lanes]:
    """The other way round: what each lane is to write."""
    matrices = np.stack(words, 1).view(np.uint16).reshape(-1, 4, 8, 8)
    rows = np.ascontiguousarray(matrices.swapaxes(2, 3) if op.attrs["transposed"] else matrices)
    return list(np.moveaxis(rows.view(np.uint32).reshape(-1, 32, 4), -1, 0))


_QUAD_PAIR = MatrixModel(
    "f16",
    wave=8,
    m=8,
    n=8,
    k=4,
    a=lambda lane, i: (lane, i),
    b=lambda lane, i: (i, lane),
    c=lambda lane, i: ((lane & 5) + 2 * (i >> 2), (lane & 2) + (i & 1) + 2 * (i & 2)),
)


def _quad_pair_mma(op: Instruction, *registers: Lanes) -> list[Lanes]:
    """From "Matrix Fragments for mma.m8n8k4 with .f16 floating point type": four products, each by eight lanes."""
    results = _QUAD_PAIR(op, *(x.reshape(-1, 2, 4, 4).swapaxes(1, 2).reshape(-1, 8) for x in registers))
    return [x.reshape(-1, 4, 2, 4).swapaxes(1, 2).reshape(-1, 32) for x in results]


def _dp4a(op: Instruction, a: Lanes, b: Lanes, start: Lanes) -> Lanes:
    pairs = zip(unpack(a, op.attrs["a"]), unpack(b, op.attrs["b"]))
    return accumulated(np.sum([x.astype(np.int64) * y for x, y in pairs], 0), start)


def _mma(dtype: str, in_word: int) -> MatrixModel:
    """From "Matrix Fragments for mma.m16n8k8", "m16n8k16" and "m16n8k32". A lane's group is lane >> 2."""

    def depth(lane: Any, i: Any, is_second_half: Any) -> Any:
        return (lane % 4 + 4 * is_second_half) * in_word + i % in_word

    return MatrixModel(
        dtype,
        wave=32,
        m=16,
        n=8,
        k=8 * in_word,
        a=lambda lane, i: ((lane >> 2) + 8 * (i // in_word % 2), depth(lane, i, i >= 2 * in_word)),
        b=lambda lane, i: (depth(lane, i, i >= in_word), lane >> 2),
        c=lambda lane, i: ((lane >> 2) + 8 * (i >= 2), lane % 4 * 2 + (i & 1)),
    )


MODELS: dict[str, Model] = {
    "nv.lop3": _lop3,
    "nv.cvt_satfinite": _to_fp8_pair,
    "nv.cvt_f16x2_e4m3x2": _from_fp8_pair,
    "nv.cvt_e2m1x2": _to_fp4_pair,
    "nv.cvt_f16x2_e2m1x2": _from_fp4_pair,
    "nv.dp4a": _dp4a,
    "nv.pin": lambda op, *values: list(values),
}
WAVE_MODELS: dict[str, Model] = {
    "nv.shfl": _shuffle,
    "nv.redux": _redux,
    "nv.mma_m8n8k4_f16": _quad_pair_mma,
    "nv.ldmatrix": _load_matrices,
    "nv.stmatrix": _store_matrices,
    **{f"nv.mma_m16n8k16_{dtype}": _mma(dtype, 2) for dtype in ("f16", "bf16")},
    "nv.mma_m16n8k8_tf32": _mma("tf32", 1),
    "nv.mma_m16n8k32_i8": _mma("i8", 4),
    "nv.mma_m16n8k32_fp8": _mma("f8e4m3fn", 4),
}
