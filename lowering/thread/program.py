"""A kernel after lowering. Using one imports neither MLIR nor LLVM."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.errors import Location

SPARE_BYTES = 256
SLOW = "slow: "


class Quantity(NamedTuple):
    """A size or a stride that the host works out: a parameter's value, or else 1, times a fraction."""

    parameter: int | None
    times: int = 1
    over: int = 1

    def scaled(self, times: int, over: int = 1) -> Quantity:
        return Quantity(self.parameter, self.times * times, self.over * over)


class TensorMap(NamedTuple):
    """How the copy engine sees a tensor. The first axis counts bytes, and has no stride."""

    parameter: int  # the number of the tensor's pointer
    offset: int
    sizes: Sequence[Quantity]
    strides: Sequence[Quantity]
    box: Sequence[int]
    swizzle: int  # the width of a swizzled row in bytes, or 16 for none

    def is_empty(self, parameters: Sequence[int]) -> bool:
        return 0 in _values(self.sizes, parameters)

    def geometry(self, parameters: Sequence[int]) -> tuple[list[int], list[int]]:
        """Sizes and strides. The hardware has no empty tensor: one is mapped as `SPARE_BYTES`, which are never read."""
        if self.is_empty(parameters):
            return [SPARE_BYTES, *[1] * len(self.strides)], [SPARE_BYTES] * len(self.strides)
        return _values(self.sizes, parameters), _values(self.strides, parameters)


def _values(quantities: Sequence[Quantity], parameters: Sequence[int]) -> list[int]:
    return [(1 if number is None else parameters[number]) * times // over for number, times, over in quantities]


class Note(NamedTuple):
    """Something that the compiler made of a line of source."""

    file: str
    line: int
    text: str

    @staticmethod
    def advising(location: Location, text: str) -> Note:
        """One that says what costs speed there, and what to do about it."""
        return Note(location.file, location.line, f"{SLOW}{text}")


class SlowBuild(NamedTuple):
    """Why a kernel takes long to build, and the line that is most to blame."""

    file: str
    line: int
    text: str

    def warn(self) -> None:
        warnings.warn_explicit(self.text, RuntimeWarning, self.file, self.line)


@dataclass(frozen=True)
class ThreadProgram:
    mlir: str  # what one thread runs, with the target's primitives as named ops
    symbol: str
    threads: int
    shared_bytes: int
    blocks_per_sm: int | None
    dependent_launch: bool
    tensor_maps: tuple[TensorMap, ...] = ()  # the kernel's last parameters
    max_registers: int | None = None
    cooperative: bool = False
    notes: Sequence[Note] = ()
    slow: SlowBuild | None = None
    producer_threads: int = 0  # the last of the `threads`
    cluster: int = 1  # blocks
    wastes_registers: bool = False  # the assembler is likely to, unless it is given a limit
    schedule: str = ""  # as it prints

    @property
    def name(self) -> str:
        return self.symbol.removeprefix("fly_")
