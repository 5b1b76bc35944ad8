"""A kernel that is loaded on the CPU."""

from __future__ import annotations

import contextlib
import math
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flydsl.errors import ToolchainError
from flydsl.ir import Parameter, ops
from flydsl.runtime.calls.arguments import parameter_format, parameter_value
from flydsl.runtime.calls.grid import Grid, check_resident
from flydsl.runtime.calls.tensors import span_bytes
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.emulator.machine import Emulator
from flydsl.runtime.emulator.memory import Contents, HostTensor
from flydsl.runtime.launch.plans import Launch


class Emulated:
    def __init__(self, compiled: CompiledKernel) -> None:
        self._compiled = compiled
        self._emulator = Emulator(compiled._thread_program, compiled._target)
        # An early load is checked against earlier writes to the same tensor, which a reused address is not.
        self.needs_tensors = self._emulator.releases or any(op.early for op in compiled._program.body.find(ops.Load))

    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        if self._emulator.program.cooperative:
            self._check_resident(grid)
        geometry = [parameter_value(parameter, arguments) for parameter in parameters if parameter.is_geometry]
        tensors = [parameter.argument for parameter in parameters if parameter.part == "pointer"]
        spans = {name: span_bytes(arguments[name]) for name in tensors}
        contents = {name: _contents(arguments[name]) for name in tensors if self.needs_tensors}

        def for_the_emulator(parameter: Parameter, value: Any) -> Any:
            if parameter.part == "pointer":  # a replay repeats this launch on other tensors, whose contents are unknown
                name = parameter.argument
                return HostTensor(name, value, spans[name], contents.pop(name, None))
            packed = struct.pack(parameter_format(parameter), value)
            kind = f"{'f' if parameter.dtype.is_float else 'u'}{len(packed)}"
            return np.frombuffer(packed, kind).reshape(1, 1)

        def launch(*values: Any) -> None:
            self._emulator.launch(grid, list(map(for_the_emulator, parameters, [*values, *geometry])))

        return launch

    def _check_resident(self, grid: Grid) -> None:
        """On the target's usual card. It takes the vendor's tools to count the registers, if they are there."""
        compiled = self._compiled
        multiprocessors = compiled._target.multiprocessors
        registers = 0
        if math.prod(grid) > multiprocessors:
            with contextlib.suppress(ToolchainError):
                registers = compiled.registers
        check_resident(grid, compiled._thread_program, compiled._blocks_per_sm_with(registers), multiprocessors)


def _contents(tensor: torch.Tensor) -> Contents:
    return Contents(weakref.ref(tensor.untyped_storage()), None if tensor.is_inference() else tensor._version)
