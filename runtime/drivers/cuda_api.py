"""The constants and structures of `cuda.h` that the driver's binding uses."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_uint, c_void_p
from enum import IntEnum

END_OF_EXTRA = 0  # CU_LAUNCH_PARAM_END
TENSOR_MAP_BYTES = 128  # the size of a CUtensorMap, which is also as much alignment as any driver asks of one


class Status(IntEnum):
    """CUresult."""

    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400


class DeviceAttribute(IntEnum):
    MULTIPROCESSOR_COUNT = 16
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class FunctionAttribute(IntEnum):
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class JitOption(IntEnum):
    ERROR_LOG_BUFFER = 5
    ERROR_LOG_BUFFER_SIZE_BYTES = 6
    GENERATE_LINE_INFO = 13


class JitInput(IntEnum):
    PTX = 1


class LaunchAttributeId(IntEnum):
    COOPERATIVE = 2
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class MapDataType(IntEnum):
    UINT8 = 0


class MapInterleave(IntEnum):
    NONE = 0


class MapSwizzle(IntEnum):
    NONE = 0
    BYTES_32 = 1
    BYTES_64 = 2
    BYTES_128 = 3


class MapL2Promotion(IntEnum):
    BYTES_128 = 2


class MapFill(IntEnum):
    """What a copy reads outside the tensor."""

    ZEROS = 0


class LaunchAttribute(ctypes.Structure):
    _fields_ = (
        ("id", c_int),
        ("padding", c_int),
        ("value", c_int * 16),
    )


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )
