"""All that a vendor supplies for compiling to one of its targets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flydsl.lowering.binary.codegen import LlvmLowering
from flydsl.lowering.emit.transfers.units import Units
from flydsl.lowering.thread.builder import Builder
from flydsl.lowering.thread.dialects import Primitive
from flydsl.lowering.thread.intrinsics import Intrinsics


@dataclass(frozen=True)
class Backend:
    primitives: Sequence[Primitive]  # its own, beside the portable ones
    intrinsics: Callable[[Builder], Intrinsics]
    units: Units
    llvm: LlvmLowering
