"""Builds the mock drivers, and makes CPU tensors launch on the mock H100, which notes a launch and runs nothing."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flydsl.lowering.vendors import vendor_of
from flydsl.runtime.drivers import cuda, interface
from flydsl.runtime.launch import devices

STREAMS = 0x4400000000


class Seen(ctypes.Structure):
    _fields_ = (
        ("geometry", ctypes.c_uint * 7),
        ("dependent", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("parameters", ctypes.c_ubyte * 256),
        ("symbol", ctypes.c_char * 64),
        ("listing", ctypes.POINTER(ctypes.c_void_p)),
        ("cooperative", ctypes.c_size_t),
        ("encodings", ctypes.c_size_t),
        ("launches", ctypes.c_size_t),
    )


def build_mock(name, header, roots, folder):
    includes = [root / "include" for root in map(Path, roots) if (root / "include" / header).exists()]
    if not includes or not shutil.which("cc"):
        pytest.skip(f"needs a C compiler and {header}")
    source = Path(__file__).with_name("mock_drivers") / f"{name}.c"
    library = folder / f"{name}.so"
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-D__HIP_PLATFORM_AMD__", f"-I{includes[0]}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return str(library), Seen.in_dll(ctypes.CDLL(str(library)), "seen")


def build_cuda(folder):
    roots = [
        *(Path(each, "nvidia", "cuda_runtime") for each in sys.path),
        os.environ.get("CUDA_HOME", "/usr/local/cuda"),
    ]
    return build_mock("cuda", "cuda.h", roots, folder)


def use_cuda(library, patch):
    patch.setattr(cuda, "LIBRARY", library)
    patch.setattr(cuda.CudaDriver, "identity", lambda self: "mock")
    patch.setattr(cuda.CudaDriver, "assemble", lambda self, *code: vendor_of(code[1]).assembler.assemble(*code))


def stand_in_for_the_cpu(library, patch, index=1):
    """Returns what the driver saw of the last launch.

    A kernel remembers what it was launched on, so a test that does this needs kernels, or a process, of its own.
    """
    use_cuda(library, patch)
    patch.setattr(interface, "torch_hooks", lambda: (lambda: index, lambda index: STREAMS + index))
    gpu = devices.Gpu(cuda.CudaDriver(index))
    patch.setattr(devices, "_open", lambda device: gpu)
    return Seen.in_dll(ctypes.CDLL(library), "seen")
