"""AMD's side of `emit.context.Primitives`."""

from __future__ import annotations

from flydsl.dtypes import DType
from flydsl.lowering.emit.builder import Builder, Reg
from flydsl.lowering.target import Target

# The DPP controls that take each lane to `lane ^ distance`: quad_perm, row_half_mirror and row_ror.
_DPP = {1: (0xB1,), 2: (0x4E,), 4: (0x141, 0x1B), 8: (0x128,)}


class Primitives:
    fp4_order = tuple(range(8))

    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder = builder

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return (lane << 2).call("amd.ds_bpermute", word)

    def butterfly(self, word: Reg, distance: int) -> Reg:
        if distance not in _DPP:
            return self.exchange(word, (self._builder.pure("fly.thread_id", [], "i32") & 63) ^ distance)
        for control in _DPP[distance]:
            word = word.call("amd.dpp", control=control)
        return word

    def reduce_wave(self, kind: str, word: Reg, signed: bool) -> Reg | None:
        return None

    def narrow_to_fp8(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        return None  # whether the hardware saturates depends on a mode bit

    def decode_fp4(self, word: Reg, scale: Reg | None) -> list[Reg]:
        factor = ((scale or word.like(127)) << 23).bitcast("f32")  # the instruction reads just the exponent, as e8m0
        return [self._builder.pure("amd.cvt.scalef32.pk.bf16.fp4", [word, factor], "i32", byte=n) for n in range(4)]
