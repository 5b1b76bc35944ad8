"""A traced kernel: its parameters, its options and its body."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.ir.graph import Block
from flydsl.ir.printer import Printer
from flydsl.layouts import Shape


@dataclass(frozen=True)
class Buffer:
    """The memory behind a tensor argument or a shared tile."""

    name: str
    space: Literal["global", "shared"]
    number: int  # of the kernel's parameter for a tensor; distinct for each shared tile
    aliases: int  # the number of the first buffer that starts at the same address
    alignment: int  # in bytes
    max_bytes: int | None  # an upper bound on its size, if one is known

    @property
    def candidates(self) -> tuple[Buffer, ...]:
        """The arguments, or the shared tile, that it may be."""
        return (self,)


@dataclass(frozen=True)
class ChosenBuffer(Buffer):
    """One of several tensor arguments. Each view of it has the run-time index that says which."""

    members: tuple[Buffer, ...]

    @property
    def candidates(self) -> tuple[Buffer, ...]:
        return self.members


class Parameter(NamedTuple):
    """One parameter of the compiled kernel, and the part of an argument that fills it."""

    argument: str
    part: Literal["pointer", "value", "size", "stride"]
    dtype: DType
    axis: int = 0

    @property
    def is_geometry(self) -> bool:
        """A launch's plan fixes the sizes and strides. Each call passes the rest."""
        return self.part in ("size", "stride")

    def __str__(self) -> str:
        return f"{self.argument}.{self.part}{self.axis or ''}: {self.dtype}"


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
    cooperative: bool = False
    cluster: int = 1
    neighbours: int = 1


@dataclass
class Program:
    name: str
    location: Location
    options: Options
    parameters: list[Parameter]
    body: Block
    # Bytes that a contiguous tensor argument must hold, because a view of fixed shape spans them.
    required_bytes: dict[str, int] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)

    def clone(self) -> Program:
        """With a body of its own, for passes to rewrite."""
        return dataclasses.replace(self, body=self.body.clone({}))

    def __str__(self) -> str:
        """Everything that determines the generated code. The cache key is a hash of this text."""
        heading = f"kernel {self.name}({', '.join(map(str, self.parameters))}) {self.options}"
        return "\n".join([heading, *Printer().lines(self.body, "  "), ""])
