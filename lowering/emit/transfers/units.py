"""The units that a target may have beside its threads, as the emitter sees them. Its vendor supplies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flydsl.ir import ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.analysis.staged_tiles import AccessedTile, StagedTile
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.stages import Place, Stages, TransposingRead
from flydsl.lowering.plan.dots import DotPlan, DotPlanner, Setting
from flydsl.lowering.plan.producers import ProducerPlan
from flydsl.lowering.plan.shared.engine_stores import EngineStore
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.thread.builder import Builder, Reg


class Destination(NamedTuple):
    """Shared memory whose rows start at multiples of 16 bytes."""

    pointer: Reg
    offset: Callable[[Sequence[Affine]], Affine]  # of a position in the tile, in elements
    inner_axis: int


class MatrixUnit(Protocol):
    """Ways to run a `dot` that are better than `plan.products`, where they apply."""

    def plan(self, dot: ops.Dot, setting: Setting) -> DotPlan | None: ...

    def multiply(self, context: Context, stages: Stages, dot: ops.Dot, inputs: Sequence[Fragment]) -> Fragment:
        """`inputs` are those for which its plan names a layout."""

    def write(self, context: Context, tile: Fragment, to: Destination, site: int) -> bool:
        """Puts a tile in shared memory, if the unit has a better way than plain stores. Returns whether it has."""

    def see_writes(self, builder: Builder) -> None:
        """Makes what this thread has put in shared memory visible to the unit, once a barrier has followed."""

    def wait(self, builder: Builder, pending: int) -> None:
        """Until no more than this many dots are still running."""

    def finished(self, builder: Builder, sums: Sequence[Reg]) -> list[Reg]:
        """The registers of dots that have been waited for, as they may now be used."""


class Barrier(NamedTuple):
    """A word of shared memory that counts the bytes of a stage as they arrive."""

    pointer: Reg
    offset: Reg


@dataclass(frozen=True)
class Transfer:
    """A tile, as the copy engine is asked for it."""

    tile: AccessedTile
    copy: EngineCopy
    tensor_map: Reg
    sizes: Sequence[Affine]  # of the view
    indices_at: Callable[[Sequence[Affine | int]], list[Affine]]  # where in the view an element of the tile is


class CopyEngine(Protocol):
    """Copies a whole tile into shared memory, or out of it, when one thread asks."""

    name: str  # for the report

    def plan(self, tile: StagedTile, layout: SharedLayout) -> EngineCopy | None: ...

    def prepare(self, builder: Builder, tensor_maps: Sequence[Reg], barriers: Sequence[tuple[Barrier, int]]) -> None:
        """Each barrier is to expect so many arrivals. A copy counts as one."""

    def retire(self, builder: Builder, barriers: Sequence[Barrier]) -> None:
        """Lets them be prepared again."""

    def fence(self, builder: Builder) -> None:
        """Orders later copies after the threads' accesses to shared memory, if a barrier has followed those."""

    def expect(self, builder: Builder, barrier: Barrier, size: int) -> None:
        """Arrives for a copy of this many bytes, whichever block makes it."""

    def copy(self, context: Context, transfer: Transfer, place: Place, barrier: Barrier) -> None:
        """A tile that a cluster shares goes to that place, and reports to that barrier, in each of its blocks."""

    def prefetch(self, context: Context, transfer: Transfer) -> None: ...

    def prefetch_run(self, builder: Builder, start: Address, size: Reg) -> None:
        """So many bytes, less any that do not fill a whole vector."""

    def wait(self, builder: Builder, barrier: Barrier, parity: Reg) -> None: ...

    def arrive(self, builder: Builder, barrier: Barrier, is_wanted: Reg) -> None: ...

    def arrive_at(self, builder: Builder, barrier: Barrier, is_wanted: Reg, block: Reg) -> None:
        """At the barrier's counterpart in a block of the cluster."""

    def plan_store(self, tile: AccessedTile, layout: Layout) -> EngineStore | None: ...

    def store(self, context: Context, plan: EngineStore, transfer: Transfer, value: Fragment, slots: Place) -> None:
        """Every thread runs this. `slots` are its wave's."""

    def finish_stores(self, builder: Builder, is_written: bool) -> None:
        """Waits until a wave's stores have left shared memory, or until they are written."""


class Producers(Protocol):
    """Waves that a block has beside its author's."""

    def plan(self, consumers: int) -> ProducerPlan: ...

    def set_registers(self, builder: Builder, held: int, wanted: int) -> None: ...

    def elect(self, builder: Builder) -> Reg:
        """True in one lane of a wave."""

    def barrier(self, builder: Builder, threads: int) -> Any:
        """One for the block's first `threads` alone. Returns the operation."""

    def cluster_barrier(self, builder: Builder, is_first: bool) -> None:
        """For those of a cluster's threads that have not ended. The first orders only the preparing of barriers."""


class AsyncCopies(Protocol):
    """Each thread copies 4 to 16 bytes at a time into shared memory, without holding them in registers."""

    name: str  # for the report

    def copy(self, builder: Builder, source: Address, destination: Address, mask: Reg, size: int, site: int) -> None:
        """Where the mask is false, it writes zeros."""

    def commit(self, builder: Builder) -> None:
        """Closes a group of copies."""

    def wait(self, builder: Builder, pending: int) -> None:
        """Until no more than this many of the thread's groups are under way."""


class DirectLoad(NamedTuple):
    source: Address
    destination: Address  # of the wave's first lane
    mask: Reg  # where this is false, it writes zeros
    bytes: int
    cache: ops.Cache


class DirectLoads(Protocol):
    """Loads into shared memory, where a wave's lanes land side by side. They arrive in order."""

    name: str  # for the report

    @property
    def sizes(self) -> Sequence[int]:
        """The bytes that a lane may load."""

    def load(self, builder: Builder, load: DirectLoad, site: int) -> None: ...

    def wait(self, builder: Builder, pending: int) -> None:
        """Until no more than this many of the wave's loads are under way."""


@dataclass(frozen=True)
class Units:
    matrix_unit: MatrixUnit | None = None
    copy_engine: CopyEngine | None = None
    async_copies: AsyncCopies | None = None
    producers: Producers | None = None
    direct_loads: DirectLoads | None = None
    read_transposed: TransposingRead | None = None
    plan_dot: DotPlanner | None = None  # for a vendor that has no matrix unit, but picks among `plan.products`
