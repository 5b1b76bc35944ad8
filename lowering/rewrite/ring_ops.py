"""A pipelined loop's *ring*, and the ops that the rewrites add to work it and other tiles in shared memory.

A ring is shared memory with room for each staged tile of a few iterations. Each iteration's part is a *stage*, and the
iterations use the stages in turn.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.ir import Block, Op, Type, Value, ops
from flydsl.lowering.analysis.staged_tiles import CopiedTile, StagedTile


@dataclass(frozen=True, eq=False)
class Ring:
    loop: ops.Loop
    tiles: tuple[StagedTile, ...]
    stages: int
    is_whole: bool  # every iteration has a stage of its own, so none is refilled
    accumulating: tuple[ops.Dot, ...]  # the dots whose results only their next iteration reads
    overlapped: tuple[ops.Dot, ...] = ()  # those of them that may still be running when that iteration begins
    has_producer: bool = False
    held: tuple[StagedTile, ...] = ()  # loaded an iteration ahead into registers, and not staged
    always_copies: bool = False  # beyond the last iteration it copies zeros, as masked loads cost less than a branch

    @property
    def bytes(self) -> int:
        return self.stages * sum(tile.stage_bytes for tile in self.tiles)

    @property
    def ahead(self) -> int:
        """How many iterations' copies are under way."""
        if self.has_producer:
            return self.stages
        if self.is_whole:
            return min(self.stages, self.loop.ahead)
        being_read = 2 if self.overlapped else 1
        return max(min(self.stages - being_read, self.loop.ahead), 1)  # with one stage, it waits in registers

    @property
    def barriers(self) -> int:
        return self.stages * (2 * len(self.tiles) if self.has_producer else 1)

    @property
    def summary(self) -> str:
        if self.stages == 1 and not self.is_whole:
            return "has 1 stage, and loads 1 ahead into registers"
        filling = "a producer wave fills them" if self.has_producer else f"copies {self.ahead} ahead"
        return f"has {self.stages} stages, and {filling}"

    def start_of(self, tile: StagedTile) -> int:
        """The byte at which its first stage begins. A tile's stages lie side by side."""
        return self.stages * sum(each.stage_bytes for each in self.tiles[: self.tiles.index(tile)])

    def __str__(self) -> str:
        return f"line {self.loop.location.line}"


class Step(Op):
    """An op that helps to get tiles into shared memory, and out again."""

    has_effects: ClassVar[bool] = True


class RingOp(Step):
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


class ReadStaged(Step):
    """The tile that was copied for this iteration. It waits for the copy."""

    stage: Value
    parity: Value  # of the number of turns that the loop has made round the ring
    tile: StagedTile

    def result_types(self) -> list[Type]:
        return [Type(self.tile.dtype, self.tile.shape)]


class Blank(Step):
    """Where a staged tile's mask is false, puts zeros in its stage. The copy engine knows nothing of masks."""

    x: Value  # the tile, as `ReadStaged` gives it
    mask: Value
    parts: list[Value]  # if all of these are true throughout, so is the mask
    tile: StagedTile


class Roles(Step):
    """Runs its blocks side by side: the first in the producer, and the second in the author's threads."""

    producer: Block
    consumers: Block


class AwaitRoom(Step):
    """Has the producer wait until the consumers have released a tile's stage from the turn before this one."""

    stage: Value
    parity: Value
    tile: StagedTile


class Share(Step):
    """Copies a tile that the threads hold to shared memory, where it stays until its last dot has read it."""

    x: Value
    tile: CopiedTile
    is_for_block: bool  # its readers are inside an `if` or a loop, and need no barrier there if one comes first
