"""Inline PTX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir.dialects import llvm


def assembly(
    text: str, constraints: str, operands: Sequence[Any], types: Sequence[Any], memory: bool = False
) -> list[Any]:
    """An instruction that lanes execute together needs an intrinsic in its block: only those stop LLVM splitting it."""
    result = llvm.StructType.get_literal(list(types)) if len(types) > 1 else types[0] if types else None
    constraints = ",".join(filter(None, [constraints, "~{memory}" * memory]))
    op = llvm.InlineAsmOp(result, list(operands), text, constraints, has_side_effects=memory)
    return members(op.result, types) if len(types) > 1 else list(op.results)


def members(struct: Any, types: Sequence[Any]) -> list[Any]:
    return [llvm.extractvalue(kind, struct, [index]) for index, kind in enumerate(types)]
