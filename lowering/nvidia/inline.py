"""Inline PTX, for what LLVM cannot be asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir.dialects import llvm

from flydsl.lowering.binary.expansion import Expansion, members, struct

BYTE_TYPES = {"i8": "s8", "u8": "u8", "f8e4m3fn": "e4m3", "f8e5m2": "e5m2"}  # as PTX spells them
_LETTERS = {"i1": "b", "i16": "h", "i32": "r", "f32": "f", "f64": "d"}  # anything else has 64 bits


def letter(kind: Any) -> str:
    return _LETTERS.get(str(kind), "l")


def assembly(
    text: str, inputs: Sequence[Any] = (), types: Sequence[Any] = (), initial: Sequence[Any] = (), pure: bool = False
) -> list[Any]:
    """The text has `$0` and so on for the results, and then for the inputs. The results may have `initial` values.

    An instruction that lanes execute together needs an intrinsic in its block: only those stop LLVM splitting it.
    """
    constraints = [f"={letter(kind)}" for kind in types]
    constraints += [letter(value.type) for value in inputs]
    constraints += [str(index) for index in range(len(initial))]
    if not pure:
        constraints.append("~{memory}")
    result = struct(types) if len(types) > 1 else next(iter(types), None)
    op = llvm.InlineAsmOp(result, [*inputs, *initial], text, ",".join(constraints), has_side_effects=not pure)
    return members(op.result, types) if len(types) > 1 else list(op.results)


def instruction(mnemonic: str) -> Expansion:
    """The expansion into one instruction that takes the same operands, gives the one result, and does nothing else."""
    return lambda op: assembly(f"{mnemonic} {names(0, 1 + len(op.operands))};", op.operands, op.types, pure=True)


def statement(text: str) -> Expansion:
    """The expansion into an instruction with effects, and no operands. The text may name attributes in braces."""
    return lambda op: assembly(text.format(**op.attrs))


def names(first: int, count: int) -> str:
    return ", ".join(f"${index}" for index in range(first, first + count))


def braced(first: int, count: int) -> str:
    return "{" + names(first, count) + "}"
