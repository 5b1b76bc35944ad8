"""The driver's structures for all of a replay's launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl.runtime.calls.grid import Grid
from flydsl.runtime.drivers.interface import Slot

Shapes = tuple[tuple[Grid, tuple[int, ...]] | None, ...]  # each launch's grid, sizes and strides, if they vary


class Frame:
    """One call at a time has it. A model's layers make many calls with the same shapes and stream, which it keeps."""

    def __init__(self, makers: Sequence[Callable[[], Slot]]) -> None:
        self.slots = [make() for make in makers]
        self.shapes: Shapes | None = None
        self.stream: int | None = None
        self.functions: list[Any] = []  # for each launch: `pack`, each map's function, and `go`
        for slot in self.slots:
            self.functions += [slot.pack, *(place for _, place in slot.maps), slot.go]

    def prepare(self, shapes: Shapes, stream: int) -> None:
        if shapes is not self.shapes:
            for slot, shape in zip(self.slots, shapes):
                if shape:
                    slot.resize(*shape)
            self.shapes = shapes
        if stream != self.stream:
            for slot in self.slots:
                slot.use_stream(stream)
            self.stream = stream
