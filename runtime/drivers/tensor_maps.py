"""A plan's tensor maps on NVIDIA. A new token count needs new ones, so all that can be is made beforehand."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any, Protocol

from flydsl.lowering.thread.program import SPARE_BYTES, TensorMap
from flydsl.runtime.drivers import cuda_api, interface
from flydsl.runtime.drivers.cuda_api import TENSOR_MAP_BYTES, MapSwizzle
from flydsl.runtime.drivers.interface import ParameterBlock

_KEPT = 1024  # of each map, and of the lists
# By the width of a swizzled row.
_SWIZZLES = {16: MapSwizzle.NONE, 32: MapSwizzle.BYTES_32, 64: MapSwizzle.BYTES_64, 128: MapSwizzle.BYTES_128}
_Memory = ctypes.c_char * (2 * TENSOR_MAP_BYTES)  # with room to align a map to its size


class _Driver(Protocol):
    index: int

    def encode_tensor_map(self, *arguments: Any) -> None: ...


class TensorMaps:
    """Only the driver knows where it aligns them among the parameters, so it gets a list of those."""

    def __init__(self, driver: _Driver, maps: Sequence[TensorMap], parameters: ParameterBlock) -> None:
        self._parameters = parameters
        self._encoders = [_Encoder(driver, each) for each in maps]
        # From a launch's values to each map's tensor. The repeat makes the result a tuple even for one map.
        self.addresses = operator.itemgetter(*(each.parameter for each in maps), maps[0].parameter)

    def extents(self, values: Sequence[int]) -> tuple[Any, ...]:
        """For each map, the sizes and strides that it reads among all the parameters' values."""
        return tuple([encoder.read(values) for encoder in self._encoders])

    def listings(self, data: Any) -> Callable[[tuple[int, ...], tuple[Any, ...]], Any]:
        """From a launch's `addresses` and `extents` to its list. A model's layers share a plan, but no weights."""
        others = [ctypes.addressof(data) + offset for offset in self._parameters.offsets]
        kind = c_void_p * (len(others) + len(self._encoders))
        blank = kind(*others)

        @functools.lru_cache(_KEPT)
        def listing(starts: tuple[int, ...], extents: tuple[Any, ...]) -> Any:
            listed: Any = kind.from_buffer_copy(blank)
            listed.referents = []  # which must live as long as their addresses do
            for index, encoder in enumerate(self._encoders):
                listed[len(others) + index], memory = encoder.encode(starts[index], extents[index])
                listed.referents.append(memory)
            return byref(listed)

        return listing


class _Encoder:
    def __init__(self, driver: _Driver, tensor_map: TensorMap) -> None:
        self._driver = driver
        self._map = tensor_map
        quantities = *tensor_map.sizes, *tensor_map.strides
        self._numbers = [number for number, _, _ in quantities if number is not None]
        self.read: Any = operator.itemgetter(*self._numbers, self._numbers[0]) if self._numbers else lambda values: ()
        self.encode = functools.lru_cache(_KEPT)(self._encode)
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

    def _encode(self, tensor_start: int, extents: tuple[int, ...]) -> tuple[int, Any]:
        """The map's address, and the memory that it lies in."""
        values: Any = dict(zip(self._numbers, extents))  # which the map indexes as it would the whole list
        sizes, strides = self._map.geometry(values)
        start = tensor_start + self._map.offset
        if sizes[0] == SPARE_BYTES and self._map.is_empty(values):
            start = interface.spare_memory(self._driver.index).data_ptr()
        memory = _Memory()
        address = (ctypes.addressof(memory) + TENSOR_MAP_BYTES) & -TENSOR_MAP_BYTES
        tensor = self._rank, c_void_p(start), self._pack(*sizes), self._pack(*strides, 0)  # the first axis has none
        self._driver.encode_tensor_map(c_void_p(address), cuda_api.MapDataType.UINT8, *tensor, *self._format)
        return address, memory
