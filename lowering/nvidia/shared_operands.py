"""A dot's operand as a staged tile, in the panels from which `wgmma` and `ldmatrix` read without conflicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from flydsl.ir import Value
from flydsl.lowering.plan.rings import Arrangement, Ring, StagedTile


@dataclass(frozen=True)
class SharedOperand:
    tile: StagedTile
    row_axis: int
    depth_axis: int
    arrangement: Arrangement
    width: int  # of its panels, in bytes

    @property
    def is_transposed(self) -> bool:
        return self.arrangement.modes[0].axis == self.row_axis

    def claim(self) -> None:
        self.tile.arrangement, self.tile.fixed = self.arrangement, True


def shared_operand(value: Value, rings: Sequence[Ring], rows: int = 0) -> SharedOperand | None:
    """`rows` is how many one instruction takes, if that must be whole panels."""
    axes, op = [0, 1], value.op
    while op and op.name in ("permute", "reshape"):
        old, new = op.operands[0].shape, op.result.shape
        if op.name == "permute":
            axes = [op.attrs["order"][axis] for axis in axes]
        elif [size for size in old if size > 1] == [size for size in new if size > 1]:
            axes = sorted((axis for axis, size in enumerate(old) if size > 1), reverse=axes[0] > axes[1])
        else:
            return None
        op = op.operands[0].op
    tile = next((tile for ring in rings for tile in ring.tiles if tile.load is op), None)
    if not tile or not (panels := tile.in_panels()):
        return None
    found = SharedOperand(tile, axes[0], axes[1], panels[0].with_rows(panels[1]), panels[1])
    return None if found.is_transposed and (value.dtype.bits != 16 or 2 * rows % found.width) else found
