"""Integer instructions that Python has no operator for."""

from __future__ import annotations

import numpy as np

from flydsl.builtins.arithmetic import execute
from flydsl.builtins.operands import as_tile, common_dtype
from flydsl.dtypes import i32, u32, u64
from flydsl.errors import CompileError
from flydsl.ir.instructions import declare
from flydsl.tile import Operand, Tile

__all__ = ["mulhi", "popcount"]


def _high_word(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = np.int64 if a.dtype.kind == "i" else np.uint64
    return a.astype(wide) * b.astype(wide) >> 32


POPCOUNT_32 = declare("popcount_32", operands=(u32,), result=u32, model=np.bitwise_count)
POPCOUNT_64 = declare("popcount_64", operands=(u64,), result=u64, model=np.bitwise_count)
MULHI_I32 = declare("mulhi_i32", operands=(i32, i32), result=i32, model=_high_word)
MULHI_U32 = declare("mulhi_u32", operands=(u32, u32), result=u32, model=_high_word)


def popcount(x: Operand) -> Tile:
    """How many bits are set, as i32. A negative number has those of its two's complement, in its own width."""
    x = as_tile(x)
    if not x.dtype.is_integer:
        raise CompileError(f"popcount needs integers, not {x.dtype}: .to(...) converts, and .view(...) gives the bits")
    if x.dtype.bits < 32:
        x = x.to(u32) & (1 << x.dtype.bits) - 1  # without the copies of its sign
    return execute(POPCOUNT_64 if x.dtype.bits == 64 else POPCOUNT_32, x).to(i32)


def mulhi(a: Operand, b: Operand) -> Tile:
    """The high 32 bits of the 64-bit product of two i32, or of two u32."""
    a_type, b_type = (x.dtype if isinstance(x, Tile) else common_dtype([a, b]) for x in (a, b))
    if a_type is not b_type or a_type not in (i32, u32):
        raise CompileError(f"mulhi needs two i32 or two u32, not {a_type} and {b_type}: convert with .to(...)")
    return execute(MULHI_I32 if a_type is i32 else MULHI_U32, a, b)
