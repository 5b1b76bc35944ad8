"""AMD's side of `emit.context.Primitives`."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.dtypes import DType
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Builder, Reg

# The DPP controls that take each lane to `lane ^ distance`: quad_perm, row_half_mirror and row_ror.
_DPP = {1: (0xB1,), 2: (0x4E,), 4: (0x141, 0x1B), 8: (0x128,)}


class Primitives:
    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder = builder
        self._converts_fp4 = self._swaps_rows = target.generation >= 950
        self.fp4_order = tuple(range(8)) if self._converts_fp4 else (0, 2, 4, 6, 1, 3, 5, 7)

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return (lane << 2).call("amd.ds_bpermute", word)

    def butterfly(self, word: Reg, distance: int) -> Reg:
        if distance not in _DPP and self._swaps_rows:  # one result is this lane's own word, and one the other's
            first, second = self._builder.effect("amd.permlane_swap", [word, word], ["i32"] * 2, lanes=distance)
            return first ^ second ^ word
        if distance not in _DPP:
            return self.exchange(word, (self._builder.pure("fly.thread_id", [], "i32") & 63) ^ distance)
        for control in _DPP[distance]:
            word = word.call("amd.dpp", control=control)
        return word

    def reduce_wave(self, kind: str, word: Reg, signed: bool) -> Reg | None:
        return None

    def uniform(self, reg: Reg) -> Reg:
        """LLVM cannot tell that lanes agree on, say, a sum. It would branch by masking lanes, which MFMA ignores."""
        return reg if reg.constant is not None else reg.call("amd.readfirstlane")

    def release(self, scope: str) -> None:
        """A fence waits only for its own wave's stores, so every wave makes one before any goes on."""
        self._builder.create("fly.fence", scope=scope, order="release")
        self._builder.create("gpu.barrier")

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        self._builder.create("amd.scheduling_barrier", values)

    def narrow_to_fp8(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        return None  # whether the hardware saturates depends on a mode bit

    def widen_fp8(self, word: Reg) -> Reg | None:
        return None

    def decode_fp4(self, word: Reg, scale: Reg | None) -> list[Reg]:
        if not self._converts_fp4:
            return _look_up_fp4(word, scale or word.like(127))
        factor = ((scale or word.like(127)) << 23).bitcast("f32")  # the instruction reads just the exponent, as e8m0
        return [self._builder.pure("amd.cvt.scalef32.pk.bf16.fp4", [word, factor], "i32", byte=n) for n in range(4)]


def _pick(first: Reg, second: Reg, selector: Reg | int) -> Reg:
    """Each byte of the selector names one of eight bytes, those of `first` being 0 to 3."""
    return second.call("amd.perm", first, selector)


def _look_up_fp4(word: Reg, scale: Reg) -> list[Reg]:
    """Scales the eight magnitudes once, and looks the two bytes of each bf16 up among them, four values at a time."""
    # A top mantissa bit turns the exponent 0 into 2^-127, and 255 into NaN.
    factor = (scale << 23 | (scale - 1).compare("uge", 254).select(scale.like(0x400000), 0)).bitcast("f32")
    values = [(factor * magnitude).bitcast("i32") for magnitude in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
    twos = [_pick(a, b, 0x07030602) for a, b in zip(values[::2], values[1::2])]  # two low bytes, then two high
    lows, highs = ([_pick(twos[n], twos[n + 1], selector) for n in (0, 2)] for selector in (0x05040100, 0x07060302))
    pairs = []
    for codes in (word, word >> 4):
        low, high = (_pick(first, second, codes & 0x07070707) for first, second in (lows, highs))
        high = high | codes << 4 & 0x80808080
        pairs += [_pick(low, high, 0x05010400), _pick(low, high, 0x07030602)]
    return pairs
