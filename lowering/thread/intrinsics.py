"""What every target does, but each vendor in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.lowering.thread.builder import Reg


class Intrinsics(Protocol):
    """A method that may return None has a general fallback."""

    @property
    def fp4_order(self) -> Sequence[int]:
        """Which of a word's eight values `decode_fp4` puts first, second, and so on."""

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        """Another lane's i32."""

    def butterfly(self, word: Reg, distance: int) -> Reg:
        """The i32 of lane `own ^ distance`, for a power of two."""

    def reduce_wave(self, kind: ops.Combiner, word: Reg, signed: bool) -> Reg | None:
        """The reduction of an i32 over the wave, if one instruction does it."""

    def extreme(self, kind: ops.Combiner, values: Sequence[Reg]) -> Reg | None:
        """The "min" or "max" of a thread's f32 values, if there is a better way than two at a time."""

    def uniform(self, reg: Reg) -> Reg:
        """An integer or a truth that every lane has alike, in a form on which a whole wave branches."""

    def pinned(self, reg: Reg) -> Reg:
        """An i32 that every lane has alike, in a form that the optimiser does not take apart."""

    def release(self, scope: ops.Scope) -> None:
        """Orders all of the block's accesses so far before any thread's next atomic."""

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        """Keeps the loads so far, and whatever makes these f32 values, from being put off until they are needed."""

    def mask_and_flip(self, word: Reg, mask: int, flips: int) -> Reg:
        """`word & mask ^ flips`, in one instruction if there is one."""

    def narrow_pair(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        """Two f32 as FP8 or FP4 in the low bits of a word, if the hardware converts them by the language's rules."""

    def widen_fp8(self, word: Reg) -> Reg | None:
        """The two e4m3fn values in the low bytes of a word as an f16 pair, if the hardware converts them."""

    def widen_fp4(self, word: Reg) -> Reg | None:
        """The same for the two FP4 values in its low byte."""

    def fp8_to_f32(self, word: Reg, byte: int, dtype: DType) -> Reg | None:
        """One byte of a word, in either e4m3 format, if the hardware converts it."""

    def are_usual_scales(self, codes: Sequence[Reg]) -> Reg:
        """Whether all the wave's e8m0 scales are among those for which `decode_fp4` has a quicker way."""

    def decode_fp4(self, word: Reg, scale: Reg | None, is_usual: bool) -> list[Reg]:
        """A word of eight FP4 values, times their e8m0 scale, as four words of bf16 pairs."""
