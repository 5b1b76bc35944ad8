"""What the runtime needs of a driver, and the part of a launch that the drivers share."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch

from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import SPARE_BYTES, ThreadProgram
from flydsl.runtime.calls.grid import Grid


class _ExtraKey(IntEnum):
    """In a launch's `extra` list. They are the same in CUDA and HIP, but the marker of its end is not."""

    BUFFER_POINTER = 1
    BUFFER_SIZE = 2


@dataclass(frozen=True)
class ParameterBlock:
    """A kernel's parameters, laid out as in a C structure."""

    formats: str  # one of `struct`'s letters for each parameter
    values: Sequence[Any]  # of the first launch
    changing: struct.Struct  # its start, which each launch rewrites

    @property
    def offsets(self) -> list[int]:
        """To `struct`, a count of zero means the padding before that type and nothing more."""
        return [struct.calcsize(f"{self.formats[:index]}0{kind}") for index, kind in enumerate(self.formats)]

    def packers(self, data: Any) -> tuple[Callable[..., None], Callable[..., None]]:
        """What writes the changing parameters into a copy of the block, and what writes the others and spoils those."""
        blanks = [0] * len(self.changing.format)
        whole = struct.Struct(self.formats)
        return functools.partial(self.changing.pack_into, data, 0), functools.partial(whole.pack_into, data, 0, *blanks)

    def allocate(self, end_marker: int) -> tuple[Any, Any]:
        """A copy of the block, and the `extra` list that hands it to a launch."""
        initial = struct.pack(self.formats, *self.values)
        data = ctypes.create_string_buffer(initial, len(initial))
        size = ctypes.c_size_t(len(initial))
        entries = [
            _ExtraKey.BUFFER_POINTER,
            ctypes.addressof(data),
            _ExtraKey.BUFFER_SIZE,
            ctypes.addressof(size),
            end_marker,
        ]
        extra: Any = (ctypes.c_void_p * len(entries))(*entries)
        extra.referents = data, size  # which must live as long as their addresses do
        return data, extra

    def listing(self, data: Any, spare: int = 0) -> Any:
        """The address of each parameter in a copy of the block, for a launch that takes no `extra`."""
        addresses = [ctypes.addressof(data) + offset for offset in self.offsets]
        listed: Any = (ctypes.c_void_p * (len(addresses) + spare))(*addresses)
        listed.referents = data
        return listed


class Slot(NamedTuple):
    """The structures of one launch, which one thread at a time may use. Warm calls go through them, so most are C's."""

    pack: Callable[..., None]  # takes the changing parameters
    maps: Sequence[tuple[int, Callable[[int], None]]]  # each then takes the one with that number, a tensor's address
    use_stream: Callable[[int], None]
    go: Callable[[], int]  # launches, and returns the driver's status
    recover: Callable[[int], None]  # from a status other than zero, or raises
    resize: Callable[[Grid, Sequence[int]], None]  # takes a grid and the other parameters, before `pack`


class Driver(Protocol):
    """One GPU. Nothing here synchronises, so all of it may happen while a graph is being captured."""

    vendor: str  # of the targets that it runs
    index: int  # as torch counts
    architecture: str
    generation: int
    shared_bytes: int

    def identity(self) -> str | None:
        """Changes whenever `assemble` might give another binary. None if this host lacks the tools for that."""

    def reads(self, target: Target) -> bool:
        """Whether it is new enough to `assemble` that target's code."""

    def assemble(self, assembly: str, target: Target) -> bytes: ...

    def load(self, binary: bytes, program: ThreadProgram) -> Any:
        """A function handle. It stays loaded for good, as a captured graph may refer to it."""

    def multiprocessors(self) -> int: ...

    def blocks_per_sm(self, function: Any, program: ThreadProgram) -> int:
        """How many of its blocks a multiprocessor holds at once."""

    def slot(self, function: Any, program: ThreadProgram, grid: Grid, parameters: ParameterBlock) -> Slot: ...


def launcher(new_slot: Callable[[], Slot], gpu: int) -> Callable[..., None]:
    """Takes the changing parameters, and launches on torch's current stream for that GPU."""
    _, current_stream = torch_hooks()
    idle = [tuple(new_slot())]  # a launch has a slot to itself, as other threads may be launching

    def launch(*values: Any) -> None:
        try:
            slot: Any = idle.pop()
        except IndexError:
            slot = tuple(new_slot())
        pack, maps, use_stream, go, recover, _ = slot
        pack(*values)
        for number, place in maps:
            place(values[number])
        use_stream(current_stream(gpu))
        if status := go():
            recover(status)
        idle.append(slot)

    return launch


@functools.cache
def spare_memory(index: int) -> torch.Tensor:
    """An empty tensor has no address, and the copy engine needs a real one even where it reads nothing."""
    return torch.empty(SPARE_BYTES, dtype=torch.uint8, device=torch.device("cuda", index))


def torch_hooks() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device and its current stream, as torch's compiler reads them: the public way is slow."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
