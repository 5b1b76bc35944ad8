"""The parts of the IR's views and accesses, which the passes and the emitter all take apart."""

from __future__ import annotations

from flydsl.ir import Block, Buffer, Op, Value


def view_parts(view: Op) -> tuple[Value, Value, list[Value], list[Value]]:
    """Its offset, limit, sizes and strides."""
    offset, limit, *rest = view.operands
    return offset, limit, rest[: len(rest) // 2], rest[len(rest) // 2 :]


def view_of(access: Op) -> Op:
    view = access.operands[0].op
    assert view is not None
    return view


def indices_of(access: Op) -> list[Value]:
    return access.operands[2 : 2 + len(view_parts(view_of(access))[2])]


def shape_of(op: Op) -> tuple[int, ...]:
    return op.attrs.get("shape") or (op.result.shape if op.results else ())


def buffer_of(op: Op) -> Buffer:
    """The memory that a view or an access refers to."""
    buffer: Buffer = (op if op.name == "view" else view_of(op)).attrs["buffer"]
    return buffer


def written_buffers(block: Block) -> set[int]:
    return {buffer_of(op).aliases for op in block.walk() if op.name in ("store", "atomic") and is_global(op)}


def is_global(op: Op) -> bool:
    return buffer_of(op).space == "global"
