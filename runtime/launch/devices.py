"""Where a kernel runs: a GPU through its vendor's driver, or the CPU through the emulator."""

from __future__ import annotations

import dataclasses
import functools
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

from flydsl.errors import CompileError, ToolchainError
from flydsl.ir import Parameter
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import scope_of, target_named, targets
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.arguments import parameter_format, parameter_value
from flydsl.runtime.calls.grid import Grid, check_resident
from flydsl.runtime.compiling import locks
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.drivers.interface import Driver, ParameterBlock, Slot, launcher
from flydsl.runtime.launch.plans import Launch

if TYPE_CHECKING:
    from flydsl.runtime.bundles.entries import Entry


class Loaded(Protocol):
    needs_tensors: bool  # themselves, at each launch, so that the fast path will not do

    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        """A function that launches on tensors shaped like these, given just the pointers and scalars."""


class Cpu:
    def target(self) -> Target:
        return settings.chosen_target() or target_named("sm_90")

    def load(self, compiled: CompiledKernel) -> Loaded:
        from flydsl.runtime.launch.emulated import Emulated  # a GPU host never needs it

        return Emulated(compiled)

    def while_valid(self, unchanged: Callable[[], bool]) -> Callable[[], bool]:
        """Here there is time to look at the environment on every launch."""

        def environment() -> list[str | None]:
            return [os.environ.get(name) for name in ("FLYDSL_TARGET", "FLYDSL_DISABLE")]

        before = environment()
        return lambda: unchanged() and environment() == before and not dry_run.recorder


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
        """The target that suits this GPU best, unless FLYDSL_TARGET names an older one."""
        driver = self.driver
        runnable = [target for target in targets().values() if self._can_run(target)]
        if not runnable:
            raise ToolchainError(
                f"this GPU is a {driver.architecture}, and the supported targets are {', '.join(targets())}. "
                f"{scope_of(driver.vendor)}"
            )
        chosen = settings.chosen_target() or self._usable(max(runnable, key=self._fit))
        if chosen not in runnable:
            raise ValueError(f"FLYDSL_TARGET is {chosen.name}, which this {driver.architecture} GPU cannot run")
        if chosen.name == driver.architecture:
            return chosen
        room = min(chosen.shared_bytes, driver.shared_bytes)  # so that stages shrink to what this GPU has
        return dataclasses.replace(chosen.without(chosen.exclusive), shared_bytes=room)

    def _fit(self, target: Target) -> tuple[bool, int, int]:
        """A newer target may be a smaller one, which would leave some of this GPU's shared memory unused."""
        driver = self.driver
        return target.name == driver.architecture, min(target.shared_bytes, driver.shared_bytes), target.generation

    def _usable(self, target: Target) -> Target:
        """It runs as its former target where the bundles have only that, or the driver is too old for its own."""
        if target.formerly is None:
            return target
        built = _bundled_targets()
        if target.name not in built and (target.formerly in built or not self.driver.reads(target)):
            return target_named(target.formerly)
        return target

    def _can_run(self, target: Target) -> bool:
        driver = self.driver
        if target.vendor != driver.vendor:
            return False
        return target.name == driver.architecture or (target.portable and target.generation <= driver.generation)

    def answer_for(self, compiled: CompiledKernel) -> None:
        """Has the driver say how many of its blocks fit, when that is first asked."""

        @functools.cache
        def ask() -> int:
            with locks.compiling:
                return self.load(compiled).blocks_per_sm

        if not compiled._ask_driver:
            compiled._ask_driver = ask

    def load(self, compiled: CompiledKernel) -> OnGpu:
        if compiled.shared_bytes > self.driver.shared_bytes:
            raise CompileError(
                f"{compiled.name} needs {compiled.shared_bytes:,} bytes of shared memory, and this "
                f"{self.driver.architecture} GPU has {self.driver.shared_bytes:,}: use smaller tiles",
                compiled._program.location,
            )
        binary = compiled._assembled(self.driver)
        return OnGpu(self.driver, compiled._thread_program, binary)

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
        loaded = OnGpu(driver, entry.program, binary)
        self._bundled[id(entry)] = entry, loaded  # while the entry is kept, no other gets its id
        return loaded

    def while_valid(self, unchanged: Callable[[], bool]) -> Callable[[], bool]:
        return unchanged


def _bundled_targets() -> set[str]:
    if not settings.bundles():
        return set()
    from flydsl.runtime.bundles.lookup import opened  # only a process with bundles needs it

    return {entry.target for path in settings.bundles() for entry in opened(path).entries}


class OnGpu:
    needs_tensors = False

    def __init__(self, driver: Driver, program: ThreadProgram, binary: bytes) -> None:
        self._driver = driver
        self._program = program
        self._function = driver.load(binary, program)

    @functools.cached_property
    def blocks_per_sm(self) -> int:
        return self._driver.blocks_per_sm(self._function, self._program)

    def bind(self, grid: Grid, parameters: Sequence[Parameter], arguments: Mapping[str, Any]) -> Launch:
        self.check_grid(grid)
        values = [parameter_value(parameter, arguments) for parameter in parameters]
        return launcher(self.slots(grid, parameters, values), self._driver.index)

    def check_grid(self, grid: Grid) -> None:
        if self._program.cooperative:
            check_resident(grid, self._program, self.blocks_per_sm, self._driver.multiprocessors())

    def slots(self, grid: Grid, parameters: Sequence[Parameter], values: Sequence[Any]) -> Callable[[], Slot]:
        """What makes a slot that starts with this grid and these values."""
        changing = sum(not parameter.is_geometry for parameter in parameters)
        formats = "".join(map(parameter_format, parameters))
        block = ParameterBlock(formats, values, struct.Struct(formats[:changing]))
        return functools.partial(self._driver.slot, self._function, self._program, grid, block)


def with_index(device: torch.device) -> torch.device:
    """A GPU that is named without one is the current GPU, which may change. A tensor's device has its index."""
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device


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

    index = with_index(device).index
    return Gpu(hip.HipDriver(index) if torch.version.hip else cuda.CudaDriver(index))


def is_capturing(device: torch.device) -> bool:
    """Whether launches on this device are going into a graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def target_of(device: torch.device | str = "cpu") -> str:
    """The name of the target that kernels on this device are compiled for: a key for tuned constants."""
    return open_device(with_index(torch.device(device))).target().name
