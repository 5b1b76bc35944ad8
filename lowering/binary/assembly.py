"""Expands an author's inline assembly, whose primitive has every value as words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlir.dialects import llvm

from flydsl.lowering.binary.expansion import (
    Expansion,
    Use,
    as_word,
    elements,
    integer,
    members,
    parse,
    struct,
    truncated,
    vector,
)


def authors_assembly(constraint: Callable[[Any], str]) -> Expansion:
    """`constraint` gives the vendor's letter for the registers that hold a type."""

    def expand(op: Use) -> list[Any]:
        words = iter(op.operands)
        inputs = [_from_words(words, parse(name)) for name in op.attrs["takes"].split()]
        types = [parse(name) for name in op.attrs["gives"].split()]
        # The text may write a result before it has read every operand.
        constraints = [*(f"=&{constraint(kind)}" for kind in types), *(constraint(value.type) for value in inputs)]
        result = struct(types) if len(types) > 1 else types[0]
        made = llvm.InlineAsmOp(result, inputs, op.attrs["text"], ",".join(constraints)).result
        return [word for value in (members(made, types) if len(types) > 1 else [made]) for word in _as_words(value)]

    return expand


def _from_words(words: Iterator[Any], kind: Any) -> Any:
    if kind.width == 16:
        return truncated(next(words), 16)
    return llvm.bitcast(kind, vector([next(words) for _ in range(kind.width // 32)]))


def _as_words(value: Any) -> Sequence[Any]:
    if value.type.width == 64:
        return elements(vector([value], "vector<2xi32>"))
    return [as_word(value) if value.type.width == 16 else llvm.bitcast(integer(32), value)]
