"""An author's inline assembly, for one element."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.lowering.emit.context import Context
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, word_count


def emit(context: Context, op: ops.Assembly, operands: Sequence[Element], meant: Sequence[Element]) -> Element:
    """The primitive is also given the results that are `meant`. The emulator passes those on, and LLVM drops them."""
    text = op.text_for(context.schedule.target.name, context.schedule.target.vendor)
    if text is None:
        return meant[op.index]
    scalars = context.scalars
    taken = [value.dtype for value in op.arguments]
    given = op.meaning.result_dtypes
    values = zip([*operands[: len(taken)], *meant], [*taken, *given], strict=True)
    words = [word for element, dtype in values for word in scalars.pack([element], dtype)]
    counts = list(map(word_count, given))

    def run() -> list[Reg]:
        context.note("runs inline assembly")
        attributes = {"text": text, "takes": _spelled(taken), "gives": _spelled(given)}
        return context.builder.effect(primitives.ASSEMBLY, words, ["i32"] * sum(counts), **attributes)

    # Each result is an op of its own, and they share one instruction.
    results = context.builder.once(("assembly", op.meaning, *words), run)
    first = sum(counts[: op.index])
    return scalars.unpack(results[first : first + counts[op.index]], op.result.dtype, 1)[0]


def _spelled(dtypes: Sequence[DType]) -> str:
    """As LLVM's types. A 16-bit float goes as its bits."""
    return " ".join(dtype.name if dtype.is_wide_float else f"i{dtype.bits}" for dtype in dtypes)
