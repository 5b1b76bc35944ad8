"""Puts a copy of a tile in shared memory, for the dots whose plans read it there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from flydsl.ir import Block, Op, ops
from flydsl.lowering.analysis.staged_tiles import CopiedTile
from flydsl.lowering.rewrite.ring_ops import Share
from flydsl.lowering.rewrite.stageable import is_pure


def share_operands(readers: Mapping[CopiedTile, Sequence[ops.Dot]]) -> None:
    """A tile that is loaded, or that several dots read, is copied at once, which frees its registers.

    Any other waits for its first reader.
    """
    for tile, dots in readers.items():
        block = tile.value.block
        first = next(op for op in block.ops if op in dots or any(_holds(op, dot) for dot in dots))
        source = tile.value.op
        if isinstance(source, ops.Load):
            position = _after_small_loads(source, block)
        elif source and len(dots) > 1:
            position = block.ops.index(source) + 1
        else:
            position = block.ops.index(first)
        share = Share(tile.value, tile, is_for_block=first not in dots)
        block.ops.insert(position, share.place(block, dots[0].location))


def _after_small_loads(load: ops.Load, block: Block) -> int:
    """The copy waits for its load, so smaller ones that follow should be on their way by then."""
    end = start = block.ops.index(load) + 1
    for position, op in enumerate(block.ops[start:], start + 1):
        if isinstance(op, ops.Load) and 2 * math.prod(op.shape) <= math.prod(load.shape):
            end = position
        elif not is_pure(op):
            break
    return end


def _holds(op: Op, dot: ops.Dot) -> bool:
    return any(dot in block.walk() for block in op.blocks)
