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
from flydsl.lowering.nvidia import OLDEST_CUDA
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import TensorMap, ThreadProgram
from flydsl.runtime.drivers import interface
from flydsl.runtime.drivers.interface import ParameterBlock

LIBRARY = "libcuda.so.1"

# CUdevice_attribute.
_MAJOR = 75
_MINOR = 76
_MAX_SHARED_OPT_IN = 97
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
# CUjit_option.
_ERROR_LOG = 5
_ERROR_LOG_SIZE = 6
_LINE_INFO = 13
_PTX = 1  # CUjitInputType
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_END_OF_EXTRA = 0
_WRONG_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE
_MAP_BYTES = 128  # of a CUtensorMap
_KEPT_MAPS = 256  # for each plan
# A tensor map's data type and modes.
_BYTES = 0
_NO_INTERLEAVE = 0
_PROMOTE_TO_128_BYTES = 2
_ZERO_FILL = 0


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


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
        self._device = c_int()
        self._context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.generation = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        self.architecture = f"sm_{self.generation}"
        self.shared_bytes = self._attribute(_MAX_SHARED_OPT_IN)

    def _call(self, name: str, *arguments: Any) -> None:
        self._check(name, getattr(self._cuda, name)(*arguments))

    def _check(self, what: str, status: int, detail: str = "") -> None:
        if status:
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            raise ToolchainError(
                f"{what} failed with CUDA error {status}: {(text.value or b'unknown').decode()}{detail}"
            )

    def _attribute(self, attribute: int) -> int:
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
        return version.value // 1000, version.value % 1000 // 10

    def identity(self) -> str:
        return f"{_release(self._version())} for {self.architecture}"

    def assemble(self, assembly: str, target: Target) -> bytes:
        """The driver's own linker makes code for this very GPU, however much newer than the target it is."""
        if self._version() < OLDEST_CUDA:
            raise ToolchainError(
                f"NVIDIA's driver is that of {_release(self._version())}, which is too old to read flydsl's PTX: "
                f"install that of {_release(OLDEST_CUDA)} or later, or run from a bundle that `flydsl build` has made"
            )
        log = ctypes.create_string_buffer(8192)
        state = c_void_p()
        cubin = c_void_p()
        size = c_size_t()
        options = (c_int * 3)(_ERROR_LOG, _ERROR_LOG_SIZE, _LINE_INFO)
        values = (c_void_p * 3)(ctypes.addressof(log), len(log), 1)
        ptx = assembly.encode() + b"\0"
        with self._current():
            self._call("cuLinkCreate_v2", len(options), options, values, byref(state))
            try:
                status = self._cuda.cuLinkAddData_v2(state, _PTX, ptx, c_size_t(len(ptx)), b"kernel", 0, None, None)
                status = status or self._cuda.cuLinkComplete(state, byref(cubin), byref(size))
                self._check("assembling PTX", status, f"\n{log.value.decode(errors='replace')}")
                return ctypes.string_at(cubin, size.value)
            finally:
                self._cuda.cuLinkDestroy(state)

    def load(self, binary: bytes, program: ThreadProgram) -> Any:
        module = c_void_p()
        function = c_void_p()
        with self._current():
            self._call("cuModuleLoadData", byref(module), binary)
            self._call("cuModuleGetFunction", byref(function), module, program.symbol.encode())
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, program.shared_bytes)
        return function

    def launcher(
        self, function: Any, program: ThreadProgram, grid: tuple[int, int, int], parameters: ParameterBlock
    ) -> Callable[..., None]:
        index = self.index
        launch_kernel = self._cuda.cuLaunchKernelEx
        current_stream = interface.torch_hooks()[1]
        overlap = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        function = c_void_p.from_param(function.value)  # or ctypes converts it on every call
        idle: list[tuple[Any, ...]] = []  # a launch has its structures to itself, as other threads may be launching
        maps = _TensorMaps(self, program.tensor_maps, parameters) if program.tensor_maps else None

        def new_frame() -> tuple[Any, ...]:
            block = (program.threads, 1, 1)
            config = _Config(grid, block, program.shared_bytes, None, overlap, program.dependent_launch)
            data, extra = parameters.allocate(_END_OF_EXTRA)
            pack = functools.partial(parameters.changing.pack_into, data, 0)
            return config, byref(config), pack, maps and maps.listings(data), None if maps else byref(extra)

        def launch(*values: Any) -> None:
            try:
                config, reference, pack, listings, extra = frame = idle.pop()
            except IndexError:
                config, reference, pack, listings, extra = frame = new_frame()
            pack(*values)
            listing = maps and listings(maps.addresses(values))
            config.stream = current_stream(index)
            if status := launch_kernel(reference, function, listing, extra):
                if status in _WRONG_CONTEXT:  # another GPU is current, or this thread has yet to use one
                    with self._current():
                        status = launch_kernel(reference, function, listing, extra)
                self._check(f"launching {program.symbol}", status)
            idle.append(frame)

        return launch


class _TensorMaps:
    """A plan's tensor maps. Only the driver knows where it aligns them, so it gets a list of the parameters."""

    def __init__(self, driver: CudaDriver, maps: Sequence[TensorMap], parameters: ParameterBlock) -> None:
        self._driver = driver
        self._maps = maps
        self._geometry = [each.geometry(parameters.values) for each in maps]
        self._are_empty = [each.is_empty(parameters.values) for each in maps]
        self._offsets = parameters.offsets
        self.addresses = operator.itemgetter(*(each.parameter for each in maps), maps[0].parameter)  # always a tuple

    def listings(self, data: Any) -> Callable[[tuple[int, ...]], Any]:
        """From a launch's `addresses` to its list. A model's layers share a plan, and each has its own weights."""
        others = [ctypes.addressof(data) + offset for offset in self._offsets]
        encode = functools.lru_cache(_KEPT_MAPS)(self._encode)

        @functools.lru_cache(_KEPT_MAPS)
        def listing(starts: tuple[int, ...]) -> Any:
            encoded = [encode(index, starts[index]) for index in range(len(self._maps))]
            listed: Any = (c_void_p * (len(others) + len(encoded)))(*others, *map(ctypes.addressof, encoded))
            listed.referents = encoded
            return byref(listed)

        return listing

    def _encode(self, index: int, start: int) -> Any:
        storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(storage, -ctypes.addressof(storage) % _MAP_BYTES)
        address = start + self._maps[index].offset
        if self._are_empty[index]:
            address = interface.spare_memory(self._driver.index).data_ptr()
        sizes, strides = self._geometry[index]
        box = self._maps[index].box
        wide = c_uint64 * len(box)
        narrow = c_uint * len(box)
        axes = len(box), c_void_p(address), wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * len(box))
        modes = _NO_INTERLEAVE, (self._maps[index].swizzle // 16).bit_length() - 1, _PROMOTE_TO_128_BYTES, _ZERO_FILL
        with self._driver._current():
            self._driver._call("cuTensorMapEncodeTiled", encoded, _BYTES, *axes, *modes)
        return encoded
