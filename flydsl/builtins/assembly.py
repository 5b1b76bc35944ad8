"""`fly.inline_asm`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.builtins.functions import trace_function
from flydsl.builtins.operands import aligned, as_tile
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import ops
from flydsl.tile import Operand, emit

__all__ = ["inline_asm"]

_REFERENCE = re.compile(r"\$(\$|\d+|)")


def inline_asm(meaning: Callable[..., Any], *operands: Operand, **texts: str) -> Any:
    """`meaning` of each element of the operands, by way of assembly where there is a text for the target.

    Each keyword names a vendor or a target, as in `nvidia="..."` or `gfx950="..."`. A text has `$0` and so on for the
    results, and then for the operands. It must do what `meaning` does, and nothing else: the emulator and the other
    targets run that function. The result is a tile, or a tuple of them if the function returns several values.
    """
    if not operands:
        raise CompileError("fly.inline_asm needs at least one operand, after the function that gives its meaning")
    if not texts:
        raise CompileError('fly.inline_asm needs a text for some vendor or target, as in nvidia="..."')
    tiles = [as_tile(operand) for operand in operands]
    function, captured = trace_function(meaning, "the meaning of assembly", [tile.dtype for tile in tiles])
    registers = [*function.result_dtypes, *(tile.dtype for tile in tiles)]
    _check_types(registers)
    for name, text in texts.items():
        _check_text(name, text, len(registers))
    arguments = aligned(*tiles)
    listed = tuple(sorted(texts.items()))
    results = [
        emit(ops.Assembly(list(arguments), list(captured), function, listed, index))
        for index in range(len(function.result_dtypes))
    ]
    return tuple(results) if len(results) > 1 else results[0]


def _check_types(dtypes: Sequence[DType]) -> None:
    for dtype in dtypes:
        if dtype.bits < 16:
            raise CompileError(
                f"assembly takes and gives 16, 32 or 64 bits, not {dtype}: "
                "convert with .to(...), or pack neighbours with .view(fly.u32)"
            )


def _check_text(name: str, text: object, registers: int) -> None:
    if not isinstance(text, str) or not text.isascii() or "\0" in text:
        raise CompileError(f"the assembly for {name} must be ASCII text, not {text!r}")
    for reference in _REFERENCE.findall(text):
        if reference != "$" and not (reference and int(reference) < registers):
            raise CompileError(
                f"the assembly for {name} has ${reference}, but its results and operands are $0 to ${registers - 1}, "
                "and a dollar sign is $$"
            )
