"""A block's place in its launch."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins.operands import static_axis
from flydsl.tile import Tile, emit


def block_id(axis: int = 0) -> Tile:
    """This block's position in the grid, as i64."""
    return emit("block_id", [], dtypes.i64, (), axis=static_axis(axis, 3))


def num_blocks(axis: int = 0) -> Tile:
    """The size of the grid, as i64."""
    return emit("num_blocks", [], dtypes.i64, (), axis=static_axis(axis, 3))
