"""The primitives that every target has. Each vendor declares its own beside these."""

from __future__ import annotations

import math

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import instructions
from flydsl.layouts import Factors, extent
from flydsl.lowering.target import MatrixInstruction, Target
from flydsl.lowering.thread.dialects import Many, Primitive

THREAD_ID = Primitive("fly.thread_id", results=["i32"])
BLOCK_ID = Primitive("fly.block_id", results=["i32"], attributes={"axis": int})
NUM_BLOCKS = Primitive("fly.num_blocks", results=["i32"], attributes={"axis": int})

# An access goes to a pointer, plus a run-time offset in bytes, plus a constant one, if its mask is true.
# `site` is the same for the instructions of one op, so that the emulator can tell a race from an op's own overlap.
_ACCESS = ["global|shared", "i32|i64", "i1"]
ADDRESS: dict[str, type[int | str]] = {"constant": int, "signed": int, "bytes": int, "site": int}
SHARED = Primitive("fly.shared", results=["shared"], attributes={"offset": int, "bytes": int})
# A `bounded` access is of a tile, and stays within 2 GiB of its pointer. Such a load may have one more offset, which
# is common to the block. Neither is then negative. A `fixed` load is of a scalar that stays as the kernel found it.
# A `hint` serves only prefetches, so the emulator lets it race.
LOAD = Primitive(
    "fly.load",
    [*_ACCESS, Many("i32")],
    [Many("i32")],
    {**ADDRESS, "cache": str, "early": int, "bounded": int, "fixed": int, "hint": int},
)
STORE = Primitive("fly.store", [*_ACCESS, Many("i32")], [], {**ADDRESS, "cache": str, "bounded": int})
# On a GPU an atomic is relaxed, and the fences beside it order it. Its own `order` is for the emulator's checks.
_ATOMIC: dict[str, type[int | str]] = {**ADDRESS, "scope": str, "order": str}
ATOMIC = Primitive("fly.atomic", [*_ACCESS, Many("i32|i64")], [Many("i32|i64")], {**_ATOMIC, "kind": str, "dtype": str})
ATOMIC_LOAD = Primitive("fly.atomic_load", _ACCESS, ["i32|i64"], _ATOMIC)
ATOMIC_STORE = Primitive("fly.atomic_store", [*_ACCESS, "i32|i64"], [], _ATOMIC)
GRID_COUNTER = Primitive("fly.grid_counter", results=["global"])  # the word that a driver gives a cooperative launch
FENCE = Primitive("fly.fence", attributes={"scope": str, "order": str})
CHECK_OVERFLOW = Primitive("fly.check_overflow", ["i1"], attributes={"dtype": str})  # only the emulator heeds it

WAIT_FOR_PRODUCER = Primitive("fly.wait_for_producer")
RELEASE_DEPENDENTS = Primitive("fly.release_dependents", attributes={"before_wait": int})

BALLOT = Primitive("fly.ballot", ["i1"], ["i32|i64"])
PERMUTE_BYTES = Primitive("fly.permute_bytes", ["i32", "i32"], ["i32"], {"selector": int})  # a nibble for each byte
NARROW_PAIR = Primitive("fly.narrow_pair", ["f32", "f32"], ["i32"], {"dtype": str})
PAIRWISE = Primitive("fly.pairwise", ["i32", "i32"], ["i32"], {"kind": str, "dtype": str})  # on two 16-bit floats
WIDEN_F16 = Primitive("fly.widen_f16", ["i32"], ["f32"])
FMIN = Primitive("fly.fmin", ["f32|f64"] * 2, ["f32|f64"])  # these two skip NaN
FMAX = Primitive("fly.fmax", ["f32|f64"] * 2, ["f32|f64"])
TO_INTEGER = Primitive("fly.to_integer", ["f32|f64"], ["i32|i64"], {"signed": int})  # it saturates, and NaN gives 0
# The operands' words, and then those of the results that the text should give. `takes` and `gives` list their types.
ASSEMBLY = Primitive("fly.assembly", [Many("i32")], [Many("i32")], {"text": str, "takes": str, "gives": str})

_TYPED: dict[str, type[int | str]] = {"a": str, "b": str}  # of a matrix instruction that takes several types


def register_type(dtype: DType) -> str:
    """Narrow integers ride in an i32, and so do the bits of narrow floats."""
    if dtype is dtypes.bool:
        return "i1"
    return dtype.name if dtype.is_wide_float else f"i{max(dtype.bits, 32)}"


def _of_instruction(instruction: instructions.Instruction) -> Primitive:
    operands = [register_type(dtype) for dtype in instruction.operands]
    return Primitive(instruction.primitive, operands, [register_type(instruction.result)])


def registers_in(*axes: Factors) -> int:
    """How many elements of an instruction's operand one lane holds."""
    return math.prod(extent(factor for factor in factors if not factor.stride) for factors in axes)


def of_matrix_instructions(target: Target) -> list[Primitive]:
    return [_of_matrix_instruction(each) for each in target.matrix_instructions if not each.name.startswith("llvm.")]


def _of_matrix_instruction(instruction: MatrixInstruction) -> Primitive:
    """It takes A's registers, then B's, then the sums. A scaled one has the two scales before the sums."""
    sums = [register_type(instruction.sum_dtype)] * registers_in(instruction.c_rows, instruction.c_columns)
    if instruction.scaled:
        return Primitive(instruction.primitive, [Many("i32"), *sums], sums, _TYPED)
    rows = registers_in(instruction.a_rows) + registers_in(instruction.b_columns)
    words = [register_type(instruction.dtype)] * (rows * instruction.run * instruction.dtype.bits // 32)
    return Primitive(instruction.primitive, [*words, *sums], sums, _TYPED if instruction.is_typed else {})


_DECLARED = [value for value in globals().values() if isinstance(value, Primitive)]
PORTABLE = (*_DECLARED, *map(_of_instruction, instructions.DECLARED.values()))
