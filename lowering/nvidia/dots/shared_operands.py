"""A dot's operand as a staged tile, in the panels from which `wgmma` and `ldmatrix` read without conflicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from flydsl.ir import Value, ops
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.rewrite.ring_ops import Ring


@dataclass(frozen=True)
class SharedOperand:
    tile: StagedTile
    row_axis: int
    depth_axis: int
    layout: SharedLayout
    width: int  # of its panels, in bytes

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory are in different rows."""
        return self.layout.modes[0].axis == self.row_axis

    @property
    def strided_axis(self) -> int:
        return self.depth_axis if self.is_transposed else self.row_axis


def shared_operand(value: Value, rings: Sequence[Ring], rows: int = 0) -> SharedOperand | None:
    """`rows` is how many one instruction takes, if that must be whole panels."""
    row_axis = 0
    depth_axis = 1
    op = value.op
    while isinstance(op, ops.Permute | ops.Reshape):
        if isinstance(op, ops.Permute):
            row_axis = op.order[row_axis]
            depth_axis = op.order[depth_axis]
        else:
            long_axes = [axis for axis, size in enumerate(op.x.shape) if size > 1]
            if len(long_axes) != 2 or [op.x.shape[axis] for axis in long_axes] != [n for n in op.shape if n > 1]:
                return None
            row_axis, depth_axis = sorted(long_axes, reverse=row_axis > depth_axis)
        op = op.x.op
    tile = next((tile for ring in rings for tile in ring.tiles if tile.load is op), None)
    panels = tile.in_panels() if tile else None
    if not tile or not panels:
        return None
    found = SharedOperand(tile, row_axis, depth_axis, panels.layout.with_rows(panels.width), panels.width)
    can_transpose = value.dtype.bits == 16 and 2 * rows % found.width == 0
    return found if can_transpose or not found.is_transposed else None
