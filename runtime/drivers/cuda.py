"""NVIDIA's driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from flydsl.errors import ToolchainError
from flydsl.lowering.nvidia import OLDEST_CUDA, assembler
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import TensorMap, ThreadProgram
from flydsl.runtime.calls.grid import Grid
from flydsl.runtime.drivers import cuda_api, interface
from flydsl.runtime.drivers.cuda_api import DeviceAttribute, JitOption, MapSwizzle, Status
from flydsl.runtime.drivers.interface import ParameterBlock

LIBRARY = "libcuda.so.1"

_WRONG_CONTEXT = (Status.INVALID_CONTEXT, Status.INVALID_HANDLE)
_LOG_BYTES = 8192  # for the assembler's errors
_KEPT_MAPS = 256  # for each plan
# By the width of a swizzled row.
_SWIZZLES = {16: MapSwizzle.NONE, 32: MapSwizzle.BYTES_32, 64: MapSwizzle.BYTES_64, 128: MapSwizzle.BYTES_128}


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

    def assemble(self, assembly: str, target: Target) -> bytes:
        """The driver's own linker makes code for this very GPU, however much newer than the target it is."""
        if self._version() < OLDEST_CUDA:
            raise ToolchainError(
                f"NVIDIA's driver is that of {_release(self._version())}, which is too old to read flydsl's PTX: "
                f"install that of {_release(OLDEST_CUDA)} or later, or run from a bundle that `flydsl build` has made"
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

    def launcher(
        self, function: Any, program: ThreadProgram, grid: Grid, parameters: ParameterBlock
    ) -> Callable[..., None]:
        """Every warm launch ends in the function that this returns, so all that can be is looked up beforehand."""
        index = self.index
        launch_kernel = self._cuda.cuLaunchKernelEx
        _, current_stream = interface.torch_hooks()
        function = c_void_p.from_param(function.value)  # or ctypes converts it on every call
        maps = _TensorMaps(self, program.tensor_maps, parameters) if program.tensor_maps else None
        idle: list[tuple[Any, ...]] = []  # a launch has its structures to itself, as other threads may be launching

        def new_frame() -> tuple[Any, ...]:
            config = _launch_config(program, grid)
            data, extra = parameters.allocate(cuda_api.END_OF_EXTRA)
            pack = functools.partial(parameters.changing.pack_into, data, 0)
            if maps:
                return config, byref(config), pack, maps.listings(data), None
            if program.cooperative:  # which the driver documents only with a list
                return config, byref(config), pack, parameters.listing(data), None
            return config, byref(config), pack, None, byref(extra)

        def launch(*values: Any) -> None:
            try:
                frame = idle.pop()
            except IndexError:
                frame = new_frame()
            config, reference, pack, listing, extra = frame
            pack(*values)
            if maps:  # the list depends on them
                listing = listing(maps.addresses(values))
            config.stream = current_stream(index)
            if status := launch_kernel(reference, function, listing, extra):
                if status in _WRONG_CONTEXT:  # another GPU is current, or this thread has yet to use one
                    with self._current():
                        status = launch_kernel(reference, function, listing, extra)
                self._check(f"launching {program.symbol}", status)
            idle.append(frame)

        return launch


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


class _TensorMaps:
    """A plan's tensor maps. Only the driver knows where it aligns them, so it gets a list of the parameters."""

    def __init__(self, driver: CudaDriver, maps: Sequence[TensorMap], parameters: ParameterBlock) -> None:
        self._driver = driver
        self._maps = maps
        self._parameters = parameters
        # From a launch's values to each map's tensor. The repeat makes the result a tuple even for one map.
        self.addresses = operator.itemgetter(*(each.parameter for each in maps), maps[0].parameter)

    def listings(self, data: Any) -> Callable[[tuple[int, ...]], Any]:
        """From a launch's `addresses` to its list. A model's layers share a plan, and each has its own weights."""
        others = [ctypes.addressof(data) + offset for offset in self._parameters.offsets]
        encode = functools.lru_cache(_KEPT_MAPS)(self._encode)

        @functools.lru_cache(_KEPT_MAPS)
        def listing(starts: tuple[int, ...]) -> Any:
            encoded = [encode(index, starts[index]) for index in range(len(self._maps))]
            listed = _array(c_void_p, [*others, *map(ctypes.addressof, encoded)])
            listed.referents = encoded  # which must live as long as their addresses do
            return byref(listed)

        return listing

    def _encode(self, index: int, start: int) -> Any:
        tensor_map = self._maps[index]
        if tensor_map.is_empty(self._parameters.values):
            address = interface.spare_memory(self._driver.index).data_ptr()
        else:
            address = start + tensor_map.offset
        sizes, strides = tensor_map.geometry(self._parameters.values)
        rank = len(tensor_map.box)
        encoded = _aligned_buffer(cuda_api.TENSOR_MAP_BYTES)
        with self._driver._current():
            self._driver._call(
                "cuTensorMapEncodeTiled",
                encoded,
                cuda_api.MapDataType.UINT8,
                rank,
                c_void_p(address),
                (c_uint64 * rank)(*sizes),
                (c_uint64 * rank)(*strides),  # one fewer, as the first axis has none
                _array(c_uint, tensor_map.box),
                _array(c_uint, [1] * rank),  # the steps between the elements that are copied
                cuda_api.MapInterleave.NONE,
                _SWIZZLES[tensor_map.swizzle],
                cuda_api.MapL2Promotion.BYTES_128,
                cuda_api.MapFill.ZEROS,
            )
        return encoded


def _aligned_buffer(size: int) -> Any:
    """Its address is a multiple of its size."""
    storage = ctypes.create_string_buffer(2 * size)
    padding = -ctypes.addressof(storage) % size
    return (ctypes.c_char * size).from_buffer(storage, padding)
