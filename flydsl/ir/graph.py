"""Values, the ops that make them, and the blocks that hold the ops.

An op is declared as a subclass of `Op`, in the manner of a dataclass:

    class Permute(Op):
        x: Value
        order: tuple[int, ...]

        def result_types(self) -> list[Type]:
            require(sorted(self.order) == list(range(len(self.x.shape))), "the order names each axis once")
            return [Type(self.x.dtype, tuple(self.x.shape[axis] for axis in self.order))]

Fields of type `Value`, `Value | None` or `list[Value]` are its operands. Those of type `Block` are its blocks, and the
rest are its attributes. The builder, the printer, the verifier and `clone` need nothing more.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.layouts import Shape

_OPERAND_TYPES = ("Value", "Value | None", "list[Value]")


class Malformed(AssertionError):
    """A fault in the compiler. Authors' mistakes are caught by the builtins, in the author's own terms."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise Malformed(rule)


class Type(NamedTuple):
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.shape else str(self.dtype)


@dataclass(eq=False)
class Value:
    """A tile, or a scalar if the shape is empty. The result of a `View` stands for memory, and is neither."""

    dtype: DType
    shape: Shape
    block: Block = field(repr=False)
    op: Op | None = field(default=None, repr=False)  # None for a block's argument

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)


@dataclass_transform(eq_default=False)
class Op:
    operand_fields: ClassVar[tuple[str, ...]]
    block_fields: ClassVar[tuple[str, ...]]
    attribute_fields: ClassVar[tuple[str, ...]]
    has_effects: ClassVar[bool] = False  # it must stay, even if nothing reads its results
    _name: ClassVar[str]

    # An op gets these when it is placed in a block.
    location: Location
    results: list[Value]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclass(cls, eq=False, repr=False))  # type: ignore[arg-type]
        cls.operand_fields = tuple(each.name for each in fields if each.type in _OPERAND_TYPES)
        cls.block_fields = tuple(each.name for each in fields if each.type == "Block")
        cls.attribute_fields = tuple(each.name for each in fields if each.type not in (*_OPERAND_TYPES, "Block"))
        cls._name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    def result_types(self) -> list[Type]:
        """Raises `Malformed` if the operands and attributes do not fit together."""
        return []

    @property
    def name(self) -> str:
        return self._name

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def operands(self) -> list[Value]:
        """In the order of their declaration."""
        found = []
        for name in self.operand_fields:
            operand = getattr(self, name)
            if isinstance(operand, list):
                found += operand
            elif operand is not None:
                found.append(operand)
        return found

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_fields]

    def replace_operands(self, replacement: Callable[[Value], Value]) -> None:
        for name in self.operand_fields:
            operand = getattr(self, name)
            if isinstance(operand, list):
                setattr(self, name, list(map(replacement, operand)))
            elif operand is not None:
                setattr(self, name, replacement(operand))

    def place(self, block: Block, location: Location) -> Self:
        """Gives the op its results. The caller then puts it among the block's ops."""
        self.location = location
        self.results = [Value(dtype, shape, block, self) for dtype, shape in self.result_types()]
        return self

    def take_over(self, value: Value, location: Location) -> Self:
        """Makes this the op that gives an existing value, so that the value's users need not change."""
        self.location = location
        self.results = [value]
        value.op = self
        return self

    def clone(self, block: Block, copies: dict[Value, Value]) -> Self:
        """A copy for another block. It reads the `copies` of its operands, if any, and adds those of its results."""
        op = copy.copy(self)
        op.replace_operands(lambda value: copies.get(value, value))
        for name in self.block_fields:
            setattr(op, name, getattr(self, name).clone(copies))
        op.results = [Value(value.dtype, value.shape, block, op) for value in self.results]
        copies.update(zip(self.results, op.results))
        return op


OpKind = TypeVar("OpKind", bound=Op)


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def add(self, op: Op, location: Location) -> Value:
        """Appends an op that has one result."""
        self.ops.append(op.place(self, location))
        return op.result

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, each before those inside it."""
        for op in self.ops:
            yield op
            for name in op.block_fields:
                yield from getattr(op, name).walk()

    def find(self, kind: type[OpKind]) -> list[OpKind]:
        """Every op of one kind, in the order of `walk`."""
        return [op for op in self.walk() if isinstance(op, kind)]

    def clone(self, copies: dict[Value, Value]) -> Block:
        block = Block()
        block.arguments = [Value(value.dtype, value.shape, block) for value in self.arguments]
        copies.update(zip(self.arguments, block.arguments))
        block.ops = [op.clone(block, copies) for op in self.ops]
        block.yields = [copies.get(value, value) for value in self.yields]
        return block
