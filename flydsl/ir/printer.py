"""The tile IR as text, which follows from each op's declaration."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from flydsl.ir.graph import Block, Op, Value


class Printer:
    """Numbers each value where it first appears."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            results = f"{self._typed(op.results)} = " if op.results else ""
            where = ":".join(map(str, op.location))
            yield f"{indent}{results}{op.name}({', '.join(self._fields(op))})  # {where}"
            for name, inner in zip(op.block_fields, op.blocks):
                yield f"{indent}  {name}({self._typed(inner.arguments)}):"
                yield from self.lines(inner, indent + "    ")
                yield f"{indent}    yield({self._named(inner.yields)})"

    def inline(self, block: Block) -> str:
        """On one line. It has no blocks inside."""
        heading = f"({self._typed(block.arguments)})"
        steps = [f"{self._named(op.results)} = {op.name}({', '.join(self._fields(op))})" for op in block.ops]
        return f"{heading} {{{'; '.join([*steps, f'yield({self._named(block.yields)})'])}}}"

    def _fields(self, op: Op) -> Iterator[str]:
        for name in op.operand_fields:
            operand = getattr(op, name)
            if isinstance(operand, list):
                yield f"{name}=[{self._named(operand)}]"
            elif operand is not None:
                yield f"{name}=%{self._numbers[operand]}"
        for name in op.attribute_fields:
            attribute = getattr(op, name)
            if attribute is not op.name:  # as `Binary` is printed under the name of its kind
                yield f"{name}={attribute}"

    def _named(self, values: list[Value]) -> str:
        return ", ".join(f"%{self._numbers[value]}" for value in values)

    def _typed(self, values: list[Value]) -> str:
        return ", ".join(f"%{self._numbers[value]}: {value.type}" for value in values)
