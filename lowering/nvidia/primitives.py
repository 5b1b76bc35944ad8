"""NVIDIA's side of `emit.context.Primitives`."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Builder, Reg

BOTH_EXPONENTS = 0x00800080  # one step of the exponent, in each half of a bf16 pair
_PAIR_BITS = 0x81C081C0  # where a bf16 pair has the bits of two FP4 values
_CHOOSE = 0xCA  # lop3's table for `b if a else c`


class Primitives:
    fp4_order = (0, 4, 1, 5, 2, 6, 3, 7)

    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder, self._target = builder, target

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return word.call("nv.shfl", lane, mode="idx")

    def butterfly(self, word: Reg, distance: int) -> Reg:
        return word.call("nv.shfl", distance, mode="bfly")

    def reduce_wave(self, kind: str, word: Reg, signed: bool) -> Reg | None:
        if kind == "mul" or self._target.generation < 80:
            return None
        return word.call("nv.redux", kind=kind if signed or kind == "add" else f"u{kind}")

    def uniform(self, reg: Reg) -> Reg:
        return reg

    def release(self, scope: str) -> None:
        """PTX's fence is cumulative: it also covers what other threads did before the barrier."""
        self._builder.create("gpu.barrier")
        self._builder.create("fly.fence", scope=scope, order="release")

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        pass  # PTX has no way to tell ptxas

    def narrow_to_fp8(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        name = {dtypes.f8e4m3fn: "e4m3", dtypes.f8e5m2: "e5m2"}.get(dtype)
        if name is None or self._target.generation < 90:
            return None
        return self._builder.pure("nv.cvt.satfinite", [high, low], "i32", format=name)

    def widen_fp8(self, word: Reg) -> Reg | None:
        return word.call("nv.cvt.f16x2.e4m3x2") if self._target.generation >= 90 else None

    def decode_fp4(self, word: Reg, scale: Reg | None) -> list[Reg]:
        return [_scaled(pair, scale) for pair in tiny_pairs(word, dtypes.bf16)]


def tiny_pairs(word: Reg, dtype: DType) -> list[Reg]:
    """Puts the bits of FP4 values j and j + 4 into a pair, where they read 2^126 too small in bf16, or 2^14 in f16.

    That way 0.5 is a subnormal in both formats. The sign must go six places, or three, further from the magnitude than
    FP4 has it: one bitwise choice between two shifts of the word opens that gap for two values in each half, and
    a shift and a mask then pick each out.
    """
    if dtype is dtypes.f16:
        shifted = (word << 1, word << 4), (word >> 3, word)
        halves = [word.like(0x0E0E0E0E).call("nv.lop3", a, b, table=_CHOOSE) for a, b in shifted]
        return [half << shift & 0x8E008E00 for shift in (8, 0) for half in halves]
    shifted = (word << 2, word << 8), (word >> 6, word)
    halves = [word.like(0x01DC01DC).call("nv.lop3", a, b, table=_CHOOSE) for a, b in shifted]
    return [half << shift & _PAIR_BITS for half in halves for shift in (4, 0)]


def decode_fp4_pair(byte: Reg, scale: Reg | None) -> Reg:
    """The same for the two values of one byte. One multiply parts them, and another copies their signs upwards."""
    return _scaled(((byte & 0xFF) * (1 << 6 | 1 << 18) & 0x03C003C0) * (1 << 6 | 1) & _PAIR_BITS, scale)


def _scaled(tiny: Reg, scale: Reg | None) -> Reg:
    """Merging the two multiplies would overflow for scales above 2."""
    pair = tiny.call("fly.multiply_pairs", (127 + 126) * BOTH_EXPONENTS, dtype="bf16")
    if scale is None:
        return pair
    # A top mantissa bit turns the exponent 0 into 2^-127, and 255 into NaN.
    factor = scale * BOTH_EXPONENTS | (scale - 1).compare("uge", 254).select(scale.like(0x00400040), 0)
    return pair.call("fly.multiply_pairs", factor, dtype="bf16")
