"""The tile IR: what a traced kernel is, before any thread exists. `flydsl.verifier` lists the ops."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.layouts import Shape


@dataclass(eq=False)
class Value:
    """A tile; a scalar if the shape is empty. The result of a `view` op stands for memory, and is neither."""

    dtype: DType
    shape: Shape
    block: Block = field(repr=False)
    op: Op | None = field(default=None, repr=False)  # None for a block's argument


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    attrs: dict[str, Any]
    location: Location
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    @staticmethod
    def make(
        block: Block, location: Location, name: str, operands: Sequence[Value], dtype: DType, shape: Shape, **attrs: Any
    ) -> Op:
        """An op with one result, for the caller to put in `block`."""
        op = Op(name, list(operands), attrs, location)
        op.results = [Value(dtype, shape, block, op)]
        return op

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, each before those inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Buffer:
    """The memory behind a tensor argument or a shared tile."""

    name: str
    space: Literal["global", "shared"]
    number: int  # of the kernel's slot for a tensor; distinct for each shared tile
    aliases: int  # the number of the first buffer that starts at the same address
    alignment: int  # in bytes
    max_bytes: int | None  # an upper bound on its size, if one is known


class Slot(NamedTuple):
    """One parameter of the compiled kernel, and the part of an argument that fills it."""

    argument: str
    part: Literal["pointer", "value", "size", "stride"]
    dtype: DType
    axis: int = 0

    @property
    def is_geometry(self) -> bool:
        """A launch's plan fixes the sizes and strides. Each call passes the rest."""
        return self.part in ("size", "stride")


class Message(NamedTuple):
    """What a `fly.print` or a failed assertion says."""

    location: Location
    parts: tuple[str | tuple[str, Shape], ...]  # text, or the type and shape of a tile
    is_failure: bool


@dataclass(frozen=True)
class Options:
    threads: int = 128
    blocks_per_sm: int | None = None
    dependent_launch: bool = False
    max_registers: int | None = None


@dataclass
class Program:
    name: str
    location: Location
    options: Options
    slots: list[Slot]
    body: Block
    # Bytes that a contiguous tensor argument must hold, because a view of fixed shape spans them.
    required_bytes: dict[str, int] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)

    def __str__(self) -> str:
        """Everything that determines the generated code. The cache key is a hash of this text."""
        numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

        def names(values: list[Value]) -> str:
            return ", ".join(f"%{numbers[value]}" for value in values)

        def typed(values: list[Value]) -> str:
            return ", ".join(f"%{numbers[value]}: {value.dtype}{list(value.shape) or ''}" for value in values)

        def lines(block: Block, indent: str) -> Iterator[str]:
            for op in block.ops:
                results = f"{typed(op.results)} = " if op.results else ""
                attrs = "".join(f" {key}={value}" for key, value in op.attrs.items())
                yield f"{indent}{results}{op.name}({names(op.operands)}){attrs}  # {':'.join(map(str, op.location))}"
                for inner in op.blocks:
                    yield f"{indent}  block({typed(inner.arguments)}):"
                    yield from lines(inner, indent + "    ")
                    yield f"{indent}    yield({names(inner.yields)})"

        slots = ", ".join(f"{slot.argument}.{slot.part}{slot.axis or ''}: {slot.dtype}" for slot in self.slots)
        return "\n".join([f"kernel {self.name}({slots}) {self.options}", *lines(self.body, "  "), ""])
