"""AMD's HIP runtime. It is tested against HIP's headers, but has not run on an AMD GPU."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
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
from flydsl.runtime.drivers.interface import ParameterBlock, Slot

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

    def slot(self, function: Any, program: ThreadProgram, grid: Grid, parameters: ParameterBlock) -> Slot:
        hip = self._hip
        data, extra = parameters.allocate(_END_OF_EXTRA)
        pack, pack_geometry = parameters.packers(data)
        launch_kernel = hip.hipModuleLaunchCooperativeKernel if program.cooperative else hip.hipModuleLaunchKernel
        stream = c_void_p()
        handover = (parameters.listing(data),) if program.cooperative else (None, extra)
        rest = program.threads, 1, 1, program.shared_bytes, stream, *handover
        current_device, _ = interface.torch_hooks()

        def go() -> int:
            if current_device() != self.index:
                with torch.cuda.device(self.index):
                    return go()
            status: int = launch_kernel(function, *grid, *rest)
            return status

        def resize(sizes: Grid, geometry: Sequence[int]) -> None:
            nonlocal grid
            grid = sizes
            pack_geometry(*geometry)

        recover = functools.partial(self._check, f"launching {program.symbol}")
        return Slot(pack, (), functools.partial(setattr, stream, "value"), go, recover, resize)
