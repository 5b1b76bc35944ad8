"""Views of memory, and the ops that go through them."""

from __future__ import annotations

from typing import ClassVar, Literal

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir.graph import Block, Op, Type, Value, require
from flydsl.ir.ops.elementwise import common_shape
from flydsl.ir.program import Buffer
from flydsl.layouts import Shape

AtomicKind = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas", "load", "store"]
Cache = Literal["default", "stream", "l2"]
Order = Literal["relaxed", "acquire", "release", "acq_rel"]
Scope = Literal["block", "device", "system"]


class View(Op):
    """Strided memory, counted in elements. An axis that the author nests has a size and a stride for each digit."""

    offset: Value
    limit: Value | None  # offsets from here up are masked
    sizes: list[Value]
    strides: list[Value]
    buffer: Buffer
    dtype: DType
    may_overlap: bool = False  # different indices may name one element
    choice: Value | None = None  # among the members of a `ChosenBuffer`. Where it is out of range, accesses are masked

    def result_types(self) -> list[Type]:
        require(len(self.sizes) == len(self.strides), "each size has a stride")
        require(all(value.dtype is dtypes.i64 and not value.shape for value in self.operands), "all are i64 scalars")
        return [Type(self.dtype)]


class Addressing(Op):
    """Picks an element of a view, or none, for each element of a tile."""

    view: Value
    mask: Value
    indices: list[Value]
    shape: Shape  # to which all the operands broadcast
    check: bool  # an index that is outside its axis picks none

    @property
    def memory(self) -> View:
        assert isinstance(self.view.op, View)
        return self.view.op

    @property
    def buffer(self) -> Buffer:
        return self.memory.buffer

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def result_types(self) -> list[Type]:
        require(isinstance(self.view.op, View), "the first operand is a view")
        require(self.mask.dtype is dtypes.bool, "the mask is of bools")
        require(len(self.indices) == len(self.memory.sizes), "each of the view's digits has an index")
        require(all(index.dtype.is_integer for index in self.indices), "the indices are integers")
        shapes = [self.shape, *(value.shape for value in self.operands)]
        require(common_shape(shapes) == self.shape, "the operands broadcast to the shape")
        return []


class Accessible(Addressing):
    """True where a load with these operands would read."""

    def result_types(self) -> list[Type]:
        super().result_types()
        return [Type(dtypes.bool, self.shape)]


class PrefetchRun(Addressing):
    """A hint that `length` elements, which lie side by side from the one that it picks, will soon be read."""

    has_effects: ClassVar[bool] = True

    length: Value

    def result_types(self) -> list[Type]:
        super().result_types()
        require(not self.shape and self.length.type == Type(dtypes.i64), "it takes scalars, and an i64 length")
        return []


class Access(Addressing):
    """Reads or writes what it picks."""

    @property
    def writes(self) -> bool:
        return isinstance(self, Store)


class Load(Access):
    """Gives zero bits where it picks nothing."""

    cache: Cache
    early: bool  # it need not wait for the previous kernel

    def result_types(self) -> list[Type]:
        super().result_types()
        return [Type(self.dtype, self.shape)]


class Store(Access):
    """Where several elements pick one place, any of them may win."""

    has_effects: ClassVar[bool] = True

    value: Value
    cache: Cache = "default"

    def result_types(self) -> list[Type]:
        super().result_types()
        require(self.value.dtype is self.dtype, "the value has the view's type")
        return []


class Atomic(Access):
    """Updates, reads or writes each place indivisibly."""

    has_effects: ClassVar[bool] = True

    values: list[Value]  # one; none for "load"; or for "cas", what is expected and what replaces it
    kind: AtomicKind
    order: Order
    scope: Scope
    returns_old: bool = True  # its result is what each update found

    @property
    def writes(self) -> bool:
        return self.kind != "load"

    @property
    def acquires(self) -> bool:
        return self.order in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.order in ("release", "acq_rel")

    def result_types(self) -> list[Type]:
        super().result_types()
        require(len(self.values) == {"load": 0, "cas": 2}.get(self.kind, 1), "it has the values that its kind takes")
        require(all(value.dtype is self.dtype for value in self.values), "the values have the view's type")
        return [Type(self.dtype, self.shape)] if self.returns_old else []


class GridBarrier(Op):
    """See `fly.grid_barrier`."""

    has_effects: ClassVar[bool] = True


def synchronises(block: Block) -> bool:
    """Whether it may come to see what other blocks have written."""
    return any(isinstance(op, GridBarrier) or (isinstance(op, Atomic) and op.acquires) for op in block.walk())
