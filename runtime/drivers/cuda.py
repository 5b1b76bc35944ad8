"""NVIDIA's driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from flydsl.errors import ToolchainError
from flydsl.lowering.nvidia import OLDEST_CUDA, assembler
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.calls.grid import Grid
from flydsl.runtime.drivers import cuda_api
from flydsl.runtime.drivers.cuda_api import DeviceAttribute, JitOption, Status
from flydsl.runtime.drivers.interface import ParameterBlock, Slot
from flydsl.runtime.drivers.tensor_maps import MapInSlot

LIBRARY = "libcuda.so.1"

_WRONG_CONTEXT = (Status.INVALID_CONTEXT, Status.INVALID_HANDLE)
_LOG_BYTES = 8192  # for the assembler's errors
_pack_grid = struct.Struct("3I").pack_into  # which a launch's configuration starts with


def _release(version: tuple[int, int]) -> str:
    return f"CUDA {version[0]}.{version[1]}"


class CudaDriver:
    vendor = "nvidia"

    def __init__(self, index: int) -> None:
        try:
            self._cuda = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise ToolchainError(f"cannot load NVIDIA's driver: {error}") from None
        self.index = index
        self._call("cuInit", 0)
        self._device = c_int()
        self._call("cuDeviceGet", byref(self._device), index)
        self._context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        major = self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR)
        self.generation = 10 * major + minor
        self.architecture = f"sm_{self.generation}"
        self.shared_bytes = self._attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)

    def _call(self, name: str, *arguments: Any) -> None:
        self._check(name, getattr(self._cuda, name)(*arguments))

    def _check(self, what: str, status: int, detail: str = "") -> None:
        if status:
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            meaning = (text.value or b"unknown").decode()
            raise ToolchainError(f"{what} failed with CUDA error {status}: {meaning}{detail}")

    def _attribute(self, attribute: DeviceAttribute) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _version(self) -> tuple[int, int]:
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        major, rest = divmod(version.value, 1000)  # 12010 is 12.1
        return major, rest // 10

    def identity(self) -> str:
        return f"{_release(self._version())} for {self.architecture}"

    def reads(self, target: Target) -> bool:
        return self._version() >= OLDEST_CUDA[target.assembly_version]

    def assemble(self, assembly: str, target: Target) -> bytes:
        """The driver's own linker makes code for this very GPU, however much newer than the target it is."""
        if not self.reads(target):
            oldest = _release(OLDEST_CUDA[target.assembly_version])
            raise ToolchainError(
                f"NVIDIA's driver is that of {_release(self._version())}, which is too old to read flydsl's PTX: "
                f"install that of {oldest} or later, or run from a bundle that `flydsl build` has made"
            )
        if "setmaxnreg" in assembly:  # which the driver ignores, as it cannot know that nothing else will be linked in
            return assembler.assemble(assembly, target)
        ptx = assembly.encode() + b"\0"
        log = ctypes.create_string_buffer(_LOG_BYTES)
        with self._current(), self._linker(log) as linker:
            source = cuda_api.JitInput.PTX, ptx, c_size_t(len(ptx)), b"kernel"
            status = self._cuda.cuLinkAddData_v2(linker, *source, 0, None, None)  # with no options of its own
            cubin = c_void_p()
            size = c_size_t()
            if not status:
                status = self._cuda.cuLinkComplete(linker, byref(cubin), byref(size))
            self._check("assembling PTX", status, f"\n{log.value.decode(errors='replace')}")
            return ctypes.string_at(cubin, size.value)

    @contextlib.contextmanager
    def _linker(self, log: Any) -> Iterator[c_void_p]:
        """It owns the binary that it makes, and writes its errors to `log`."""
        options = {
            JitOption.ERROR_LOG_BUFFER: ctypes.addressof(log),
            JitOption.ERROR_LOG_BUFFER_SIZE_BYTES: len(log),
            JitOption.GENERATE_LINE_INFO: 1,
        }
        names = _array(c_int, list(options))
        values = _array(c_void_p, list(options.values()))
        linker = c_void_p()
        self._call("cuLinkCreate_v2", len(options), names, values, byref(linker))
        try:
            yield linker
        finally:
            self._cuda.cuLinkDestroy(linker)

    def load(self, binary: bytes, program: ThreadProgram) -> Any:
        with self._current():
            module = c_void_p()
            self._call("cuModuleLoadData", byref(module), binary)
            function = c_void_p()
            self._call("cuModuleGetFunction", byref(function), module, program.symbol.encode())
            shared_limit = cuda_api.FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, shared_limit, program.shared_bytes)
        return function

    def multiprocessors(self) -> int:
        return self._attribute(DeviceAttribute.MULTIPROCESSOR_COUNT)

    def blocks_per_sm(self, function: Any, program: ThreadProgram) -> int:
        blocks = c_int()
        block = program.threads, c_size_t(program.shared_bytes)
        with self._current():
            self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(blocks), function, *block)
        return blocks.value

    def encode_tensor_map(self, *arguments: Any) -> None:
        if self._cuda.cuTensorMapEncodeTiled(*arguments):  # most likely, this thread has yet to use a GPU
            with self._current():
                self._call("cuTensorMapEncodeTiled", *arguments)

    def slot(self, function: Any, program: ThreadProgram, grid: Grid, parameters: ParameterBlock) -> Slot:
        config = _launch_config(program, grid)
        data, extra = parameters.allocate(cuda_api.END_OF_EXTRA)
        pack, pack_geometry = parameters.packers(data)
        maps: list[MapInSlot] = []
        handover: tuple[Any, Any] = None, byref(extra)
        # Only the driver knows where it aligns a map, and it documents a cooperative launch only with a list.
        if program.tensor_maps or program.cooperative:
            listing = parameters.listing(data, spare=len(program.tensor_maps))
            places = enumerate(program.tensor_maps, len(parameters.formats))
            maps = [MapInSlot(self, each, parameters, listing, position) for position, each in places]
            handover = byref(listing), None
        handle = c_void_p.from_param(function.value)  # or ctypes converts it on every call
        go = functools.partial(self._cuda.cuLaunchKernelEx, byref(config), handle, *handover)

        def recover(status: int) -> None:
            if status in _WRONG_CONTEXT:  # another GPU is current, or this thread has yet to use one
                with self._current():
                    status = go()
            self._check(f"launching {program.symbol}", status)

        def resize(sizes: Grid, geometry: Sequence[int]) -> None:
            _pack_grid(config, 0, *sizes)
            pack_geometry(*geometry)
            for each in maps:
                each.resize(geometry)

        use_stream = functools.partial(setattr, config, "stream")
        return Slot(pack, [(each.parameter, each.place) for each in maps], use_stream, go, recover, resize)


def _array(kind: Any, items: Sequence[int]) -> Any:
    return (kind * len(items))(*items)


def _launch_config(program: ThreadProgram, grid: Grid) -> cuda_api.LaunchConfig:
    """Each launch fills in its stream."""
    ids = cuda_api.LaunchAttributeId
    manner = ids.COOPERATIVE if program.cooperative else ids.PROGRAMMATIC_STREAM_SERIALIZATION
    return cuda_api.LaunchConfig(
        grid=grid,
        block=(program.threads, 1, 1),
        shared_bytes=program.shared_bytes,
        attributes=ctypes.pointer(cuda_api.LaunchAttribute(id=manner, value=(1,))),
        attribute_count=1 if program.cooperative or program.dependent_launch else 0,
    )
