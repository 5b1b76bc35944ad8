"""Checks whom an author's inline assembly is for. A misspelt name would leave it unused, with no sign of that."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.errors import CompileError
from flydsl.ir import Block, ops


def check_addressees(block: Block, names: Sequence[str]) -> None:
    for op in block.walk():
        if isinstance(op, ops.Combining):
            check_addressees(op.combine.body, names)
        if not isinstance(op, ops.Assembly):
            continue
        check_addressees(op.meaning.body, names)
        for name, _ in op.texts:
            if name not in names:
                raise CompileError(f"assembly is for one of {', '.join(names)}, not for {name!r}", op.location)
