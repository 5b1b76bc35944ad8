"""NVIDIA's side of `emit.context.Primitives`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.lowering.emit.builder import Builder, Reg
from flydsl.lowering.emit.context import Fp4Decoder
from flydsl.lowering.target import Target

_BOTH_EXPONENTS = 0x00800080  # one step of the exponent, in each half of a bf16 pair
_LARGEST_MERGED_SCALE = 128  # times 2^126, this is bf16's largest power of two


class Primitives:
    fp4_order = (0, 4, 1, 5, 2, 6, 3, 7)

    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder, self._target = builder, target

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return word.call("nv.shfl", lane, mode="idx")

    def butterfly(self, word: Reg, distance: int) -> Reg:
        return word.call("nv.shfl", distance, mode="bfly")

    def reduce_wave(self, kind: str, word: Reg, signed: bool) -> Reg | None:
        return None if kind == "mul" else word.call("nv.redux", kind=kind if signed or kind == "add" else f"u{kind}")

    def narrow_to_fp8(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        name = {dtypes.f8e4m3fn: "e4m3", dtypes.f8e5m2: "e5m2"}.get(dtype)
        if name is None or self._target.generation < 90:
            return None
        return self._builder.pure("nv.cvt.satfinite", [high, low], "i32", format=name)

    def with_fp4_decoder(
        self, scales: Sequence[Reg], types: Sequence[str], body: Callable[[Fp4Decoder], list[Reg]]
    ) -> list[Reg]:
        """Decoding leaves values 2^126 too small. For scales up to 2, as weights have, one multiply does both jobs."""
        if not scales:
            return body(_decode_small_scale)
        largest = functools.reduce(lambda a, b: a.call("arith.maxui", b), scales)
        large = self._builder.pure("fly.ballot", [largest.compare("ugt", _LARGEST_MERGED_SCALE)], "i32")
        return self._builder.branch(
            large.compare("eq", 0), types, lambda: body(_decode_small_scale), lambda: body(_decode_any_scale)
        )


def _tiny_pairs(word: Reg) -> list[Reg]:
    """Values j and j + 4 of a word as bf16 pairs, times 2^-126, which makes 0.5 a subnormal in both formats.

    bf16 wants the sign six places further from the magnitude than FP4 has it. One bitwise choice between two shifts
    of the word opens that gap for two values in each half, and a shift and a mask then pick each out.
    """
    magnitudes = word.like(0x01DC01DC)
    halves = [magnitudes.call("nv.lop3", a, b, table=0xCA) for a, b in ((word << 2, word << 8), (word >> 6, word))]
    return [half << shift & 0x81C081C0 for half in halves for shift in (4, 0)]


def _decode_small_scale(word: Reg, scale: Reg) -> list[Reg]:
    factor = scale * _BOTH_EXPONENTS + 126 * _BOTH_EXPONENTS
    return [pair.call("nv.mul.bf16x2", factor) for pair in _tiny_pairs(word)]


def _decode_any_scale(word: Reg, scale: Reg) -> list[Reg]:
    # A top mantissa bit turns the exponent 0 into 2^-127, and 255 into NaN.
    factor = scale * _BOTH_EXPONENTS | (scale - 1).compare("uge", 254).select(scale.like(0x00400040), 0)
    return [pair.call("nv.mul.bf16x2", factor) for pair in _decode_small_scale(word, scale.like(127))]
