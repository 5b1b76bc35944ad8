"""Where a tile comes from, before there are layouts."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from flydsl.ir import Value, ops
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.analysis.probe import Probe


class Origin(NamedTuple):
    op: ops.Dot | ops.Load
    axes: list[int]  # for each of its result's, that of the tile that comes from it

    @property
    def axis(self) -> int:
        """That of the tile along which a thread is likely to hold neighbours."""
        op = self.op
        if isinstance(op, ops.Dot):
            return self.axes[-1]
        return self.axes[max(range(len(self.axes)), key=lambda axis: (Probe().vector(op, axis), axis))]


def origin_of(tile: Value) -> Origin | None:
    """The nearest dot or load that it is worked out from, element by element."""
    pending = deque([(tile, list(range(len(tile.shape))))])  # with the tile's axis for each of the value's
    seen = set()
    while pending:
        value, axes = pending.popleft()
        if value in seen:
            continue
        seen.add(value)
        match op := value.op:
            case ops.Dot() | ops.Load():
                return Origin(op, axes)
            case ops.Permute():
                pending.append((op.x, [axes[op.order.index(axis)] for axis in range(len(axes))]))
            case ops.If():
                pending.append((op.then.yields[op.results.index(value)], axes))
            case ops.Elementwise():
                pending += [(operand, axes) for operand in op.operands if operand.shape == value.shape]
    return None


def depth_axes(operand: Value, load: ops.Load) -> set[int]:
    """The axes of a load along which a dot's operand moves from the first element of its depth to the second."""
    found: set[int] = set()
    pending = [(operand, [0] * (len(operand.shape) - 1) + [1])]
    seen = set()
    while pending:
        value, position = pending.pop()
        op = value.op
        if op is load:
            found.update(axis for axis, step in enumerate(position) if step)
        elif isinstance(op, ops.Elementwise | ops.Rearrangement) and value not in seen:
            seen.add(value)
            pending += [(source, source_coordinates(op, source, position)) for source in op.operands]
    return found
