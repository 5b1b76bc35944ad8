"""Where a kernel runs: a GPU through its vendor's driver, or the CPU through the emulator."""

from __future__ import annotations

import dataclasses
import functools
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch

from flydsl.errors import CompileError, ToolchainError
from flydsl.ir import Parameter
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import target_named, targets
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.arguments import parameter_value
from flydsl.runtime.calls.grid import Grid
from flydsl.runtime.calls.tensors import span_bytes
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.drivers.interface import Driver, ParameterBlock
from flydsl.runtime.launch.fast_launch import Launch

if TYPE_CHECKING:
    from flydsl.runtime.bundles.entries import Entry


class Loaded(Protocol):
    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        """A function that launches on tensors shaped like these, given just the pointers and scalars."""


class Cpu:
    def target(self) -> Target:
        return settings.chosen_target() or target_named("sm_90")

    def load(self, compiled: CompiledKernel) -> Loaded:
        return _Emulated(compiled)

    def while_valid(self, unchanged: Callable[[], bool]) -> Callable[[], bool]:
        """Here there is time to look at the environment on every launch."""

        def environment() -> list[str | None]:
            return [os.environ.get(name) for name in ("FLYDSL_TARGET", "FLYDSL_DISABLE")]

        before = environment()
        return lambda: unchanged() and environment() == before and not dry_run.recorder


class _Emulated:
    def __init__(self, compiled: CompiledKernel) -> None:
        from flydsl.runtime.emulator.machine import Emulator  # a GPU host never needs it

        self._emulator = Emulator(compiled._thread_program, compiled._target)

    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        from flydsl.runtime.emulator.machine import HostTensor

        geometry = [parameter_value(parameter, arguments) for parameter in parameters if parameter.is_geometry]
        tensors = [parameter.argument for parameter in parameters if parameter.part == "pointer"]
        spans = {name: span_bytes(arguments[name]) for name in tensors}

        def for_the_emulator(parameter: Parameter, value: Any) -> Any:
            if parameter.part == "pointer":
                return HostTensor(parameter.argument, value, spans[parameter.argument])
            packed = struct.pack(_format(parameter), value)
            kind = f"{'f' if parameter.dtype.is_float else 'u'}{len(packed)}"
            return np.frombuffer(packed, kind).reshape(1, 1)

        def launch(*values: Any) -> None:
            self._emulator.launch(grid, list(map(for_the_emulator, parameters, [*values, *geometry])))

        return launch


def _format(parameter: Parameter) -> str:
    """Its letter for `struct`. A long has 64 bits on Linux, and packs in half the time of a pointer or a long long."""
    is_wide = parameter.dtype.bits == 64
    if parameter.dtype.is_float:
        return "d" if is_wide else "f"
    return "l" if is_wide else "i"


class Gpu:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._targets: dict[object, Target] = {}
        self._bundled: dict[int, tuple[Entry, Loaded]] = {}  # what is loaded stays so, and is not loaded twice

    def target(self) -> Target:
        state = settings.dispatch_state()
        if state not in self._targets:
            self._targets[state] = self._choose_target()
        return self._targets[state]

    def _choose_target(self) -> Target:
        """The newest target that this GPU runs, unless FLYDSL_TARGET names an older one."""
        driver = self.driver
        runnable = [target for target in targets().values() if self._can_run(target)]
        if not runnable:
            raise ToolchainError(
                f"this GPU is a {driver.architecture}, and the supported targets are {', '.join(targets())}"
            )
        chosen = settings.chosen_target() or max(runnable, key=lambda target: target.generation)
        if chosen not in runnable:
            raise ValueError(f"FLYDSL_TARGET is {chosen.name}, which this {driver.architecture} GPU cannot run")
        if chosen.name == driver.architecture:
            return chosen
        room = min(chosen.shared_bytes, driver.shared_bytes)  # so that stages shrink to what this GPU has
        return dataclasses.replace(chosen.without(chosen.exclusive), shared_bytes=room)

    def _can_run(self, target: Target) -> bool:
        driver = self.driver
        if target.vendor != driver.vendor:
            return False
        return target.name == driver.architecture or (target.portable and target.generation <= driver.generation)

    def load(self, compiled: CompiledKernel) -> Loaded:
        if compiled.shared_bytes > self.driver.shared_bytes:
            raise CompileError(
                f"{compiled.name} needs {compiled.shared_bytes:,} bytes of shared memory, and this "
                f"{self.driver.architecture} GPU has {self.driver.shared_bytes:,}: use smaller tiles",
                compiled._program.location,
            )
        binary = compiled._assembled(self.driver)
        return _OnGpu(self.driver, compiled._thread_program, binary)

    def load_bundled(self, entry: Entry) -> Loaded:
        """Under `locks.compiling`."""
        if id(entry) in self._bundled:
            _, known = self._bundled[id(entry)]
            return known
        driver = self.driver
        if entry.program.shared_bytes > driver.shared_bytes:
            raise ToolchainError(
                f"the bundle's {entry.name} needs {entry.program.shared_bytes:,} bytes of shared memory, and this "
                f"{driver.architecture} GPU has {driver.shared_bytes:,}"
            )
        binary = entry.binary
        if entry.target != driver.architecture and entry.assembly is not None:
            binary = driver.assemble(entry.assembly.decode(), target_named(entry.target))
        loaded = _OnGpu(driver, entry.program, binary)
        self._bundled[id(entry)] = entry, loaded  # while the entry is kept, no other gets its id
        return loaded

    def while_valid(self, unchanged: Callable[[], bool]) -> Callable[[], bool]:
        return unchanged


class _OnGpu:
    def __init__(self, driver: Driver, program: ThreadProgram, binary: bytes) -> None:
        self._driver = driver
        self._program = program
        self._function = driver.load(binary, program)

    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        changing = [parameter for parameter in parameters if not parameter.is_geometry]
        block = ParameterBlock(
            formats="".join(map(_format, parameters)),
            values=[parameter_value(parameter, arguments) for parameter in parameters],
            changing=struct.Struct("".join(map(_format, changing))),
        )
        return self._driver.launcher(self._function, self._program, grid, block)


def open_device(device: torch.device) -> Cpu | Gpu:
    if dry_run.recorder and device.type == "meta":  # a build's tensors, whose target FLYDSL_TARGET gives
        return Cpu()
    return _open(device)


@functools.cache
def _open(device: torch.device) -> Cpu | Gpu:
    if device.type == "cpu":
        return Cpu()
    if device.type != "cuda":
        raise ValueError(f"kernels run on CUDA, ROCm and CPU tensors, not on {device}")
    from flydsl.runtime.drivers import cuda, hip

    index = torch.cuda.current_device() if device.index is None else device.index
    return Gpu(hip.HipDriver(index) if torch.version.hip else cuda.CudaDriver(index))


def is_capturing(device: torch.device) -> bool:
    """Whether launches on this device are going into a graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def target_of(device: torch.device | str = "cpu") -> str:
    """The name of the target that kernels on this device are compiled for: a key for tuned constants."""
    return open_device(torch.device(device)).target().name
