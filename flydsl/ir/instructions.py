"""Hardware instructions that work on one element at a time.

A builtin that needs one declares it beside itself, as `flydsl.builtins.maths` does for `EXP2`. The declaration is all
that the tile IR, the emitter, MLIR's verifier and the emulator need. Each vendor's `expansions.py` then says how that
vendor spells it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType

_REGISTER_TYPES = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64, dtypes.f32, dtypes.f64)


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[DType, ...]
    result: DType
    model: Callable[..., Any]  # for the emulator: from a NumPy array of each operand's type to the results

    @property
    def primitive(self) -> str:
        """Its name in a thread's MLIR, and in a vendor's `EXPANSIONS`."""
        return f"fly.{self.name}"

    def __str__(self) -> str:
        return self.name


DECLARED: dict[str, Instruction] = {}  # by the name of each one's primitive


def declare(name: str, operands: tuple[DType, ...], result: DType, model: Callable[..., Any]) -> Instruction:
    instruction = Instruction(name, operands, result, model)
    if any(dtype not in _REGISTER_TYPES for dtype in (*operands, result)):
        raise TypeError(f"{name} must work on whole registers, of the types {_REGISTER_TYPES}: convert in the builtin")
    if DECLARED.setdefault(instruction.primitive, instruction) is not instruction:
        raise ValueError(f"there is already an instruction called {name}")
    return instruction
