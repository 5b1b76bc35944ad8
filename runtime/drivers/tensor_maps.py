"""A launch's tensor maps on NVIDIA. A new token count needs new ones, so all that can be is made beforehand."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any, Protocol

from flydsl.lowering.thread.program import SPARE_BYTES, TensorMap
from flydsl.runtime.drivers import cuda_api, interface
from flydsl.runtime.drivers.cuda_api import TENSOR_MAP_BYTES, MapSwizzle
from flydsl.runtime.drivers.interface import ParameterBlock

_KEPT = 256  # encodings of each map
_BYTES = int(cuda_api.MapDataType.UINT8)
# By the width of a swizzled row.
_SWIZZLES = {16: MapSwizzle.NONE, 32: MapSwizzle.BYTES_32, 64: MapSwizzle.BYTES_64, 128: MapSwizzle.BYTES_128}
_Memory = ctypes.c_char * (2 * TENSOR_MAP_BYTES)  # with room to align a map to its size


class _Driver(Protocol):
    index: int

    def encode_tensor_map(self, *arguments: Any) -> None: ...


class MapInSlot:
    """Keeps one entry of a launch's list of parameters pointing at the right map."""

    def __init__(
        self, driver: _Driver, tensor_map: TensorMap, parameters: ParameterBlock, listing: Any, position: int
    ) -> None:
        self.parameter = tensor_map.parameter
        self._driver = driver
        self._map = tensor_map
        self._listing = listing
        self._position = position
        self._blanks = (0,) * len(parameters.changing.format)
        self._rank = len(tensor_map.box)
        self._pack = struct.Struct(f"{self._rank}Q").pack
        self._format = (
            struct.pack(f"{self._rank}I", *tensor_map.box),
            struct.pack(f"{self._rank}I", *[1] * self._rank),  # the steps between the elements that are copied
            int(cuda_api.MapInterleave.NONE),
            int(_SWIZZLES[tensor_map.swizzle]),
            int(cuda_api.MapL2Promotion.BYTES_128),
            int(cuda_api.MapFill.ZEROS),
        )
        numbers = [number for number, _, _ in (*tensor_map.sizes, *tensor_map.strides) if number is not None]
        self._read = operator.itemgetter(*numbers, self.parameter)
        self._encoded = functools.lru_cache(_KEPT)(self._encode)
        self._values = parameters.values
        self._extents = self._read(self._values)  # all that the map depends on besides its tensor's address
        self._start: int | None = None

    def resize(self, geometry: Sequence[int]) -> None:
        self._values = (*self._blanks, *geometry)
        extents = self._read(self._values)
        if extents != self._extents:
            self._extents = extents
            self._start = None

    def place(self, start: int) -> None:
        """A model's layers share a plan, and each has its own weights."""
        if start != self._start:
            self._listing[self._position], self._memory = self._encoded(start, self._extents)
            self._start = start

    def _encode(self, tensor_start: int, extents: object) -> tuple[int, Any]:
        """The map's address, and the memory that it lies in. The extents are only the cache's key."""
        sizes, strides = self._map.geometry(self._values)
        start = tensor_start + self._map.offset
        if sizes[0] == SPARE_BYTES and self._map.is_empty(self._values):
            start = interface.spare_memory(self._driver.index).data_ptr()
        memory = _Memory()
        address = (ctypes.addressof(memory) + TENSOR_MAP_BYTES) & -TENSOR_MAP_BYTES
        tensor = self._rank, c_void_p(start), self._pack(*sizes), self._pack(*strides, 0)  # the first axis has none
        self._driver.encode_tensor_map(c_void_p(address), _BYTES, *tensor, *self._format)
        return address, memory
