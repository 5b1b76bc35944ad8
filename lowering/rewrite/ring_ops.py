"""A pipelined loop's *ring*, and the ops that `pipelining` adds to work it.

A ring is shared memory with room for each staged tile of a few iterations. Each iteration's part is a *stage*, and the
iterations use the stages in turn.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.ir import Op, Type, Value, ops
from flydsl.lowering.analysis.staged_tiles import StagedTile


@dataclass(frozen=True, eq=False)
class Ring:
    loop: ops.Loop
    tiles: tuple[StagedTile, ...]
    stages: int
    is_whole: bool  # every iteration has a stage of its own, so none is refilled
    accumulating: tuple[ops.Dot, ...]  # the dots whose results only their next iteration reads
    overlapped: tuple[ops.Dot, ...] = ()  # those of them that may still be running when that iteration begins

    @property
    def bytes(self) -> int:
        return self.stages * sum(tile.stage_bytes for tile in self.tiles)

    @property
    def ahead(self) -> int:
        """How many iterations' copies are under way."""
        if self.is_whole:
            return min(self.stages, self.loop.ahead)
        being_read = 2 if self.overlapped else 1
        return min(self.stages - being_read, self.loop.ahead)

    def start_of(self, tile: StagedTile) -> int:
        """The byte at which its first stage begins. A tile's stages lie side by side."""
        return self.stages * sum(each.stage_bytes for each in self.tiles[: self.tiles.index(tile)])

    def __str__(self) -> str:
        return f"line {self.loop.location.line}"


class RingOp(Op):
    """One step in working a ring."""

    has_effects: ClassVar[bool] = True

    ring: Ring


class PrepareRing(RingOp):
    """Sets up whatever the copies report to. It comes first of all, so that no copy waits for it."""


class OpenRing(RingOp):
    """From here to the end of the loop, the ring's shared memory is its own."""


class NextStage(RingOp):
    """After this, the iteration's own stage is full, and the one to be refilled has no readers left."""


class Commit(RingOp):
    """Closes one iteration's group of copies."""

    in_loop: bool


class Fetch(ops.Addressing):
    """A staged tile's load, as some iteration would make it."""

    has_effects: ClassVar[bool] = True

    wanted: Value  # whether there is such an iteration
    tile: StagedTile


class Copy(Fetch):
    """Loads the tile into a stage."""

    stage: Value
    early: bool  # it need not wait for the previous kernel


class Prefetch(Fetch):
    """A hint that a `Copy` with the same operands will follow."""


class ReadStaged(Op):
    """The tile that was copied for this iteration."""

    has_effects: ClassVar[bool] = True  # it waits for the copy

    stage: Value
    parity: Value  # of the number of turns that the loop has made round the ring
    tile: StagedTile

    def result_types(self) -> list[Type]:
        return [Type(self.tile.dtype, self.tile.shape)]
