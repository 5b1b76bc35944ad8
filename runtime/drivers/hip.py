"""AMD's HIP runtime. It is tested against HIP's headers, but has not run on an AMD GPU."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from flydsl.errors import ToolchainError
from flydsl.lowering.amd import TARGETS, assembler
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.calls.grid import Grid
from flydsl.runtime.drivers import interface
from flydsl.runtime.drivers.interface import ParameterBlock, Shape

_END_OF_EXTRA = 3  # HIP_LAUNCH_PARAM_END
_OLDEST_ROCM = ". The code object needs a torch that was built for ROCm 6.3 or later, or 7.0 or later on gfx950"


def find_library() -> str:
    """The copy that torch has loaded: a second one would know nothing of torch's streams."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = line.split(maxsplit=5)[-1]
        if "libamdhip64.so" in path:
            return path
    return "libamdhip64.so"


class HipDriver:
    vendor = "amd"

    def __init__(self, index: int) -> None:
        self.index = index
        with_features = str(torch.cuda.get_device_properties(index).gcnArchName)  # such as gfx950:sramecc+:xnack-
        self.architecture = with_features.partition(":")[0]
        self.generation = 0  # no code is portable between AMD's generations
        self.shared_bytes = {target.name: target.shared_bytes for target in TARGETS}.get(self.architecture, 0)
        try:
            self._hip = ctypes.CDLL(find_library())
        except OSError as error:
            raise ToolchainError(f"cannot load AMD's HIP runtime: {error}") from None
        self._hip.hipGetErrorString.restype = c_char_p
        self._binaries: list[bytes] = []  # HIP keeps pointers into them

    def _check(self, what: str, status: int, detail: str = "") -> None:
        if status:
            meaning = self._hip.hipGetErrorString(status).decode()
            raise ToolchainError(f"{what} failed with HIP error {status}: {meaning}{detail}")

    def identity(self) -> str | None:
        return assembler.identity()

    def reads(self, target: Target) -> bool:
        return True  # it is given a finished binary

    def assemble(self, assembly: str, target: Target) -> bytes:
        return assembler.assemble(assembly, target)

    def load(self, binary: bytes, program: ThreadProgram) -> Any:
        self._binaries.append(binary)
        with torch.cuda.device(self.index):
            module = c_void_p()
            status = self._hip.hipModuleLoadData(byref(module), binary)
            self._check("hipModuleLoadData", status, _OLDEST_ROCM)
            function = c_void_p()
            status = self._hip.hipModuleGetFunction(byref(function), module, program.symbol.encode())
            self._check("hipModuleGetFunction", status)
        return function

    def multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self.index).multi_processor_count)

    def blocks_per_sm(self, function: Any, program: ThreadProgram) -> int:
        blocks = c_int()
        ask = self._hip.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
        with torch.cuda.device(self.index):
            self._check(ask.__name__, ask(byref(blocks), function, program.threads, c_size_t(program.shared_bytes)))
        return blocks.value

    def launcher(
        self, function: Any, program: ThreadProgram, grid: Grid, parameters: ParameterBlock
    ) -> Callable[..., None]:
        index = self.index
        pack = struct.Struct(parameters.formats).pack_into
        own_shape = grid, parameters.values[len(parameters.changing.format) :]
        hip = self._hip
        launch_kernel = hip.hipModuleLaunchCooperativeKernel if program.cooperative else hip.hipModuleLaunchKernel
        current_device, current_stream = interface.torch_hooks()
        block = program.threads, 1, 1, program.shared_bytes
        idle: list[tuple[Any, Any]] = []  # a launch has its block to itself, as other threads may be launching

        def new_frame() -> tuple[Any, Any]:
            """A block of parameters, and the launch's last arguments, which hand it over."""
            data, extra = parameters.allocate(_END_OF_EXTRA)
            return data, (parameters.listing(data),) if program.cooperative else (None, extra)

        def launch(*values: Any, shape: Shape | None = None) -> None:
            if current_device() != index:
                with torch.cuda.device(index):
                    launch(*values, shape=shape)
                return
            try:
                frame = idle.pop()
            except IndexError:
                frame = new_frame()
            data, handover = frame
            sizes, geometry = shape or own_shape
            pack(data, 0, *values, *geometry)
            status = launch_kernel(function, *sizes, *block, c_void_p(current_stream(index)), *handover)
            idle.append(frame)
            if status:
                self._check(f"launching {program.symbol}", status)

        return launch
