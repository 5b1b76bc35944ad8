"""Who uses each value, and what a block writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from flydsl.ir import Block, Op, Value, ops


def all_blocks(body: Block) -> list[Block]:
    """Outer ones before those inside them."""
    return [body, *(block for op in body.walk() for block in op.blocks)]


def uses(body: Block) -> Iterator[Value]:
    """Each use of a value, as an operand or as what a block yields."""
    yield from body.yields
    for op in body.walk():
        yield from op.operands
        for block in op.blocks:
            yield from block.yields


def count_uses(body: Block) -> Counter[Value]:
    return Counter(uses(body))


def is_global_access(op: Op) -> bool:
    return isinstance(op, ops.Access) and op.buffer.space == "global"


def written_buffers(body: Block) -> set[int]:
    """The `aliases` number of each tensor that is stored to or updated."""
    writes = (op for op in body.walk() if isinstance(op, ops.Store | ops.Atomic))
    return {op.buffer.aliases for op in writes if op.buffer.space == "global"}
