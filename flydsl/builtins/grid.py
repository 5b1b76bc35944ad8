"""A block's place in its launch."""

from __future__ import annotations

from flydsl.builtins.operands import static_axis
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.tile import Tile, emit

__all__ = ["block_id", "grid_barrier", "num_blocks", "release_dependents"]


def block_id(axis: int = 0) -> Tile:
    """This block's position in the grid, as i64."""
    return emit(ops.BlockId(static_axis(axis, 3)))


def num_blocks(axis: int = 0) -> Tile:
    """The size of the grid, as i64."""
    return emit(ops.NumBlocks(static_axis(axis, 3)))


def grid_barrier() -> None:
    """Waits until every block of a cooperative kernel has got here. Each then sees what all have written so far."""
    trace = builder.current()
    if not trace.program.options.cooperative:
        raise CompileError(
            "fly.grid_barrier() needs all the blocks to be running at once: declare @fly.kernel(cooperative=True)"
        )
    trace.append(ops.GridBarrier())


def release_dependents(*, publish: bool = False, before_wait: bool = False) -> None:
    """Lets the next kernel start, if it uses dependent launch, once every block has got here or finished.

    A block that has yet to wait for the previous kernel releases the next one when it has, so that no more than two
    overlap. `before_wait` releases it at once: its early loads must then not read what the previous one writes either.
    With `publish`, those loads see what this block has stored so far.
    """
    builder.current().append(ops.ReleaseDependents(bool(publish), bool(before_wait)))
