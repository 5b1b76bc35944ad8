"""The ops of the tile IR, and the checks that a program is made of them properly.

A failure here is a fault in the compiler: authors' mistakes are caught while tracing.
"""

from __future__ import annotations

import math

from flydsl import dtypes
from flydsl.ir import Block, Op, Program, Value

# Operands of these are scalars or have the result's rank, and axes of size 1 broadcast.
ARITHMETIC = {"add", "sub", "mul", "min", "max", "neg", "abs"}  # of integers or f32; `lowering.pairs` adds 16-bit mul
INTEGER = {"floordiv", "mod", "and", "or", "xor", "shl", "shr"}  # and, or and xor also take bools
FLOAT = {"div", "fma", "sqrt", "floor", "ceil", "round", "trunc", "exp2", "log2", "rcp", "rsqrt"}  # the last 4 roughly
COMPARISONS = {"lt", "le", "eq", "ne"}
ELEMENTWISE = ARITHMETIC | INTEGER | FLOAT | COMPARISONS | {"select", "cast", "bitcast", "broadcast"}

# reshape(x), permute(x) order=, slice(x) axis= start= step=. Where a slice leaves x, its elements are arbitrary.
REARRANGEMENTS = {"reshape", "permute", "slice"}

# load(view, mask, *indices), store(view, mask, *indices, value), atomic(view, mask, *indices, *values) kind=.
# Each has the shape= of its operands broadcast together.
ACCESSES = {"load", "store", "atomic"}

# `lowering.staging` adds these: prepare_ring(), open_ring(), next_slot() and commit(), each with ring=, and
# copy(view, mask, *indices, wanted, slot) tile=, which is a load into that slot of the ring. With the same
# operands, prefetch is a hint that such a copy will follow.
STAGING = {"prepare_ring", "open_ring", "next_slot", "commit", "copy", "prefetch"}

EFFECTS = {"store", "atomic", "assume", "release_dependents"} | STAGING

OTHERS = {
    "constant",  # value=
    "iota",  # 0, 1, 2, ... along its one axis
    "parameter",  # slot= limits= divisor=
    "block_id",  # axis=
    "num_blocks",  # axis=
    "view",  # (offset, limit, *sizes, *strides) buffer= limited=: offsets from `limit` up are masked, if limited
    "accessible",  # (view, mask, *indices) check=: where a load with these operands would read
    "pack",  # (x): the bits along the last axis become one element
    "unpack",  # (x): the one element on the last axis becomes several
    "with_layout",  # (x) layout=
    "reduce",  # (x) axis= kind=: the axis stays, with size 1
    "scan",  # (x) axis= kind=: inclusive
    # a and b are [..., rows, K], `scaled` lists those with a scale, and if `swapped` the author sees the transpose.
    "dot",  # (a, b, start, *scales) compute= scaled= swapped=
    "staged",  # (slot, parity) tile=: what was copied for this iteration
    "if",  # (condition): two blocks, which yield the results
    "loop",  # (trips, go, *initial) stages= ahead=: block(iteration, go, *carried) runs while iteration < trips and go
}


def verify(program: Program) -> None:
    _verify_block(program.body, set())


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.arguments)
    for op in block.ops:
        if not visible.issuperset(op.operands) or not _is_well_formed(op):
            raise AssertionError(f"malformed {op}")
        for inner in op.blocks:
            _verify_block(inner, visible)
        visible.update(op.results)
    if not visible.issuperset(block.yields):
        raise AssertionError("a block yields a value that it cannot see")
    visible.difference_update(block.arguments, *(op.results for op in block.ops))


def _types(values: list[Value]) -> list[tuple[dtypes.DType, tuple[int, ...]]]:
    return [(value.dtype, value.shape) for value in values]


def _is_well_formed(op: Op) -> bool:
    if op.name in ELEMENTWISE:
        shape = op.result.shape
        tiles = [value.shape for value in op.operands if value.shape]
        if any(len(tile) != len(shape) or any(n not in (1, m) for n, m in zip(tile, shape)) for tile in tiles):
            return False
        types = {value.dtype for value in op.operands[op.name == "select" :]}
        if op.name in FLOAT:
            return types == {dtypes.f32}
        return len(types) == 1
    if op.name == "reshape":
        return math.prod(op.operands[0].shape) == math.prod(op.result.shape)
    if op.name in ACCESSES:
        view, mask = op.operands[:2]
        return view.op is not None and view.op.name == "view" and mask.dtype is dtypes.bool
    if op.name == "if":
        return all(_types(block.yields) == _types(op.results) for block in op.blocks)
    if op.name == "loop":
        (body,) = op.blocks
        return _types(op.operands[1:]) == _types(body.arguments[1:]) == _types(body.yields) == _types(op.results)
    return op.name in REARRANGEMENTS | EFFECTS | OTHERS
