"""A dot's operand in shared memory, in the panels from which `wgmma` and `ldmatrix` read without conflicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.ir import Value, ops
from flydsl.lowering.analysis.origins import origin_of
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import CopiedTile, SharedTile
from flydsl.lowering.rewrite.ring_ops import Ring


@dataclass(frozen=True)
class SharedOperand:
    tile: SharedTile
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


class Source(NamedTuple):
    """The tile that an operand is a transpose of, if it is one, and which of its axes are the operand's."""

    value: Value
    row_axis: int
    depth_axis: int


def source_of(operand: Value) -> Source:
    source = Source(operand, 0, 1)
    while earlier := _before(source):
        source = earlier
    return source


def _before(source: Source) -> Source | None:
    value, row_axis, depth_axis = source
    match op := value.op:
        case ops.Permute():
            return Source(op.x, op.order[row_axis], op.order[depth_axis])
        case ops.Reshape():
            long_axes = [axis for axis, size in enumerate(op.x.shape) if size > 1]
            if len(long_axes) == 2 and [op.x.shape[axis] for axis in long_axes] == [n for n in op.shape if n > 1]:
                return Source(op.x, *sorted(long_axes, reverse=row_axis > depth_axis))
    return None


def staged_operand(operand: Value, rings: Sequence[Ring], rows: int = 0) -> SharedOperand | None:
    """`rows` is how many one instruction takes, if that must be whole panels."""
    source = source_of(operand)
    tile = next((tile for ring in rings for tile in ring.tiles if tile.load is source.value.op), None)
    return _in_panels(tile, source, rows) if tile else None


def copied_operand(operand: Value, rows: int) -> SharedOperand | None:
    """It lies as the threads are likely to hold it, if the unit can read it so."""
    source = source_of(operand)
    origin = origin_of(source.value)
    inner_axes = [origin.axis if origin else max(source.row_axis, source.depth_axis), source.depth_axis]
    options = (_in_panels(CopiedTile(source.value, axis), source, rows) for axis in inner_axes)
    return next(filter(None, options), None)


def _in_panels(tile: SharedTile, source: Source, rows: int) -> SharedOperand | None:
    panels = tile.in_panels()
    if not panels:
        return None
    layout = panels.layout.with_rows(panels.width)
    found = SharedOperand(tile, source.row_axis, source.depth_axis, layout, panels.width)
    can_transpose = tile.dtype.bits == 16 and 2 * rows % found.width == 0
    return found if can_transpose or not found.is_transposed else None
