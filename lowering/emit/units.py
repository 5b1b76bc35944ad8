"""The units that a target may have beside its threads, as the emitter sees them. Its vendor supplies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from flydsl.ir import ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.memory import Address
from flydsl.lowering.emit.stages import Place, Stages
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.storage import EngineCopy
from flydsl.lowering.thread.builder import Builder, Reg


class MatrixUnit(Protocol):
    """Ways to run a `dot` that are better than `plan.products`, where they apply."""

    def plan(self, dot: ops.Dot, setting: Setting) -> DotPlan | None: ...

    def multiply(self, context: Context, stages: Stages, dot: ops.Dot, inputs: Sequence[Fragment]) -> Fragment:
        """`inputs` are those for which its plan names a layout."""

    def see_writes(self, builder: Builder) -> None:
        """Makes what this thread has put in shared memory visible to the unit, once a barrier has followed."""

    def end_iteration(self, builder: Builder) -> None:
        """Waits for the overlapping products of the iteration before this one."""

    def end_loop(self, builder: Builder, carried: Sequence[Reg]) -> list[Reg]:
        """Waits for all of them. Returns the loop's results, as they may then be used."""


class Barrier(NamedTuple):
    """A word of shared memory that counts the bytes of a stage as they arrive."""

    pointer: Reg
    offset: Reg


@dataclass(frozen=True)
class Transfer:
    """One iteration's tile, as the copy engine is asked for it."""

    tile: StagedTile
    tensor_map: Reg
    sizes: Sequence[Affine]  # of the view
    indices_at: Callable[[Sequence[int]], list[Affine]]  # where in the view an element of the tile is


class CopyEngine(Protocol):
    """Copies a whole tile into shared memory when one thread asks. That thread runs everything here but `wait`."""

    name: str  # for the report

    def plan(self, tile: StagedTile, layout: SharedLayout) -> EngineCopy | None: ...

    def prepare(self, builder: Builder, tensor_maps: Sequence[Reg], barriers: Sequence[Barrier]) -> None:
        """Each barrier is to expect one tile from each of the maps."""

    def retire(self, builder: Builder, barriers: Sequence[Barrier]) -> None:
        """Lets them be prepared again."""

    def fence(self, builder: Builder) -> None:
        """Orders later copies after the threads' accesses to shared memory, if a barrier has followed those."""

    def copy(self, context: Context, transfer: Transfer, place: Place, barrier: Barrier) -> None: ...

    def prefetch(self, context: Context, transfer: Transfer) -> None: ...

    def wait(self, builder: Builder, barrier: Barrier, parity: Reg) -> None: ...


class AsyncCopies(Protocol):
    """Each thread copies 4 to 16 bytes at a time into shared memory, without holding them in registers."""

    name: str  # for the report

    def copy(self, builder: Builder, source: Address, destination: Address, mask: Reg, size: int, site: int) -> None:
        """Where the mask is false, it writes zeros."""

    def commit(self, builder: Builder) -> None:
        """Closes a group of copies."""

    def wait(self, builder: Builder, pending: int) -> None:
        """Until no more than this many of the thread's groups are under way."""


@dataclass(frozen=True)
class Units:
    matrix_unit: MatrixUnit | None = None
    copy_engine: CopyEngine | None = None
    async_copies: AsyncCopies | None = None
