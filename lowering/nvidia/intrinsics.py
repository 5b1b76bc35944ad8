"""NVIDIA's side of `thread.intrinsics`."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.lowering.nvidia import fp4, primitives
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Builder, Reg
from flydsl.lowering.thread.primitives import FENCE

_FP8_FORMATS = {dtypes.f8e4m3fn: "e4m3", dtypes.f8e5m2: "e5m2"}
_AND_THEN_XOR = 0x6A  # lop3's table for `a & b ^ c`


class NvidiaIntrinsics:
    fp4_order = fp4.FP4_ORDER

    def __init__(self, target: Target, builder: Builder) -> None:
        self._has = target.instructions | target.features
        self._builder = builder

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return word.call(primitives.SHUFFLE, lane, mode="idx")

    def butterfly(self, word: Reg, distance: int) -> Reg:
        return word.call(primitives.SHUFFLE, distance, mode="bfly")

    def reduce_wave(self, kind: ops.Combiner, word: Reg, signed: bool) -> Reg | None:
        if kind == "mul" or "redux" not in self._has:
            return None
        return word.call(primitives.REDUX, kind=kind if signed or kind == "add" else f"u{kind}")

    def extreme(self, kind: ops.Combiner, values: Sequence[Reg]) -> Reg | None:
        return None

    def uniform(self, reg: Reg) -> Reg:
        return reg

    def pinned(self, reg: Reg) -> Reg:
        return reg

    def release(self, scope: ops.Scope) -> None:
        """PTX's fence is cumulative: it also covers what other threads did before the barrier."""
        self._builder.barrier()
        self._builder.create(FENCE, scope=scope, order="release")

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        pass  # PTX has no way to tell ptxas

    def mask_and_flip(self, word: Reg, mask: int, flips: int) -> Reg:
        return word.call(primitives.LOP3, mask, flips, table=_AND_THEN_XOR)  # ptxas would not join two constants

    def narrow_pair(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        if dtype is dtypes.f4e2m1 and "native_fp4" in self._has:
            return self._builder.pure(primitives.NARROW_TO_FP4, [high, low], "i32")
        if dtype not in _FP8_FORMATS or "fp8_conversions" not in self._has:
            return None
        return self._builder.pure(primitives.NARROW_TO_FP8, [high, low], "i32", format=_FP8_FORMATS[dtype])

    def widen_fp8(self, word: Reg) -> Reg | None:
        return word.call(primitives.WIDEN_FP8) if "fp8_conversions" in self._has else None

    def widen_fp4(self, word: Reg) -> Reg | None:
        return word.call(primitives.WIDEN_FP4) if "native_fp4" in self._has else None

    def fp8_to_f32(self, word: Reg, byte: int, dtype: DType) -> Reg | None:
        return None

    def are_usual_scales(self, codes: Sequence[Reg]) -> Reg:
        return fp4.are_usual_scales(codes) if "bf16_pairs" in self._has else self._builder.truth(False)

    def decode_fp4(self, word: Reg, scale: Reg | None, is_usual: bool) -> list[Reg]:
        return fp4.decode_word(word, scale, is_usual)
