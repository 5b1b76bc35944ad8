"""AMD's side of `thread.intrinsics`."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.lowering.amd import primitives
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Builder, Reg
from flydsl.lowering.thread.primitives import FENCE, THREAD_ID

# The DPP controls that take each lane to `lane ^ distance`: quad_perm, row_half_mirror and row_ror.
_DPP = {1: (0xB1,), 2: (0x4E,), 4: (0x141, 0x1B), 8: (0x128,)}
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_UNIT_SCALE = 127


class AmdIntrinsics:
    def __init__(self, target: Target, builder: Builder) -> None:
        self._has = target.instructions
        self._builder = builder
        self.fp4_order = tuple(range(8)) if "fp4_conversions" in self._has else (0, 2, 4, 6, 1, 3, 5, 7)

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        return (lane << 2).call(primitives.BPERMUTE, word)

    def butterfly(self, word: Reg, distance: int) -> Reg:
        if distance in _DPP:
            for control in _DPP[distance]:
                word = word.call(primitives.DPP, control=control)
            return word
        if "permlane_swap" in self._has:  # one result is this lane's own word, and one the other's
            first, second = self._builder.effect(primitives.PERMLANE_SWAP, [word, word], ["i32"] * 2, lanes=distance)
            return first ^ second ^ word
        lane = self._builder.pure(THREAD_ID, [], "i32") & 63
        return self.exchange(word, lane ^ distance)

    def reduce_wave(self, kind: ops.Combiner, word: Reg, signed: bool) -> Reg | None:
        return None

    def extreme(self, kind: ops.Combiner, values: Sequence[Reg]) -> Reg | None:
        if "nan_extremes" in self._has or len(values) < 3:
            return None
        return self._builder.pure(primitives.EXTREME, values, "f32", kind=kind)

    def uniform(self, reg: Reg) -> Reg:
        """LLVM cannot tell that lanes agree on, say, a sum. It would branch by masking lanes, which MFMA ignores."""
        return reg if reg.constant is not None else reg.call(primitives.READ_FIRST_LANE)

    def pinned(self, reg: Reg) -> Reg:
        return reg.call(primitives.PIN)

    def release(self, scope: ops.Scope) -> None:
        """A fence waits only for its own wave's stores, so every wave makes one before any goes on."""
        self._builder.create(FENCE, scope=scope, order="release")
        self._builder.barrier()

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        self._builder.create(primitives.SCHEDULING_BARRIER, values)

    def mask_and_flip(self, word: Reg, mask: int, flips: int) -> Reg:
        return word & mask ^ flips

    def narrow_pair(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        """Whether the instruction saturates depends on a mode bit, so it is given nothing that is out of range."""
        if f"{dtype}_conversions" not in self._has:
            return None
        assert dtype.format is not None
        largest = dtype.format.largest
        clamped = [value.call(primitives.MEDIAN, -largest, largest) for value in (low, high)]
        codes = self._builder.pure(primitives.NARROW_TO_FP8, clamped, "i32", dtype=dtype.name)
        low_nan = low.compare("ne", low).select(codes.like(0xFF), 0)
        high_nan = high.compare("ne", high).select(codes.like(0xFF00), 0)
        nans = low_nan | high_nan
        return codes & ~nans | nans & dtype.format.nan * 0x0101

    def widen_fp8(self, word: Reg) -> Reg | None:
        return word.call(primitives.FP8_TO_F16) if "f8e4m3fn_conversions" in self._has else None

    def fp8_to_f32(self, word: Reg, byte: int, dtype: DType) -> Reg | None:
        if f"{dtype}_conversions" not in self._has:
            return None
        half, which = divmod(byte, 2)

        def widen_half() -> list[Reg]:
            return self._builder.effect(primitives.WIDEN_FP8, [word], ["f32"] * 2, half=half, dtype=dtype.name)

        return self._builder.once((primitives.WIDEN_FP8, word, half, dtype), widen_half)[which]

    def widen_fp4(self, word: Reg) -> Reg | None:
        return None

    def are_usual_scales(self, codes: Sequence[Reg]) -> Reg:
        return self._builder.truth(False)

    def decode_fp4(self, word: Reg, scale: Reg | None, is_usual: bool) -> list[Reg]:
        scale = scale or word.like(_UNIT_SCALE)
        if "fp4_conversions" not in self._has:
            return _look_up_fp4(word, scale)
        factor = (scale << 23).bitcast("f32")  # the instruction reads just the exponent, as e8m0
        return [self._builder.pure(primitives.DECODE_FP4, [word, factor], "i32", byte=byte) for byte in range(4)]


def _pick(first: Reg, second: Reg, selector: Reg | int) -> Reg:
    """Each byte of the selector names one of eight bytes, those of `first` being 0 to 3."""
    return second.call(primitives.PERM, first, selector)


def _look_up_fp4(word: Reg, scale: Reg) -> list[Reg]:
    """Scales the eight magnitudes once, and looks the two bytes of each bf16 up among them, four values at a time."""
    exponent = scale << 23
    is_special = (scale - 1).compare("uge", 254)  # a top mantissa bit turns 0 into 2^-127, and 255 into NaN
    factor = (exponent | is_special.select(scale.like(0x400000), 0)).bitcast("f32")
    values = [(factor * magnitude).bitcast("i32") for magnitude in _FP4_MAGNITUDES]
    twos = [_pick(a, b, 0x07030602) for a, b in zip(values[::2], values[1::2])]  # two low bytes, then two high
    low_bytes = _pick(twos[0], twos[1], 0x05040100), _pick(twos[2], twos[3], 0x05040100)
    high_bytes = _pick(twos[0], twos[1], 0x07060302), _pick(twos[2], twos[3], 0x07060302)
    pairs = []
    for codes in (word, word >> 4):
        magnitudes = codes & 0x07070707
        low = _pick(*low_bytes, magnitudes)
        high = _pick(*high_bytes, magnitudes) | ((codes << 4) & 0x80808080)
        pairs += [_pick(low, high, 0x05010400), _pick(low, high, 0x07030602)]
    return pairs
