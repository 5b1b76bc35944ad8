"""Ways to run a function of tiles as a kernel, and to compare the result."""

import dataclasses
import mmap
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import flydsl as fly
from flydsl.lowering.vendors import target_named
from flydsl.runtime.calls.arguments import parameter_value
from flydsl.runtime.calls.tensors import span_bytes
from flydsl.runtime.emulator.machine import Emulator, HostTensor

_MAP_NORESERVE = 0x4000  # Linux's, which `mmap` names only from Python 3.13


def only_on(*names):
    """Gives a test's `device` these targets in place of the usual ones."""
    targets = [pytest.param(name, marks=pytest.mark.gpu if name.startswith("gpu") else ()) for name in names]
    return pytest.mark.parametrize("device", targets, indirect=True)


def poisoned(shape, dtype, device="cpu"):
    """Bytes that read as NaN in the float types."""
    out = torch.empty(shape, dtype=dtype, device=device)
    out.reshape(-1).view(torch.uint8).fill_(0xFF if dtype.is_floating_point else 1 if dtype is torch.bool else 0xA5)
    return out


def indices(shape):
    return tuple(fly.arange(n).reshape(n, *[1] * (len(shape) - 1 - axis)) for axis, n in enumerate(shape))


def elements(tensor):
    return (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype is torch.float4_e2m1fn_x2 else tuple(tensor.shape)


@fly.kernel
def _apply(out, a, b, c, d, e, function: fly.Constexpr, shapes: fly.Constexpr, shape: fly.Constexpr):
    result = function(*(fly.load(x, indices(size)) for x, size in zip((a, b, c, d, e), shapes)))
    assert result.shape == shape, f"the result has shape {result.shape}, not {shape}"
    assert result.dtype is out.dtype, f"the result is {result.dtype}, not {out.dtype}"
    fly.store(out, indices(shape), result)


def to_device(tensor, device):
    """With its strides, its offset and whatever lies between its elements, which `Tensor.to` would drop."""
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).to(device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run(function, *inputs, like, device="cpu", threads=128):
    """Loads each input as one tile, and returns `function` of them, which must have the shape and type of `like`."""
    out = poisoned(like.shape, like.dtype, device)
    tensors = [*(to_device(x, device) for x in inputs), *[None] * (5 - len(inputs))]
    _apply.options(threads=threads)[1](out, *tensors, function, [elements(x) for x in inputs], elements(like))
    return to_device(out, "cpu")


def check(function, *inputs, expected, device="cpu", threads=128, tolerance=0.0):
    actual = run(function, *inputs, like=expected, device=device, threads=threads)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def emulate_without(name, compiled, tensors):
    """Runs one block of a kernel with every op of that name cut out, as if the compiler had forgotten them."""
    edited = dataclasses.replace(compiled._thread_program, mlir=re.sub(f".*{name}.*\n", "", compiled.mlir))
    arguments = [HostTensor(name, tensor.data_ptr(), span_bytes(tensor)) for name, tensor in tensors.items()]
    geometry = compiled._program.parameters[len(tensors) :]
    arguments += [np.full((1, 1), parameter_value(parameter, tensors), np.uint32) for parameter in geometry]
    Emulator(edited, target_named(compiled.target)).launch((1, 1, 1), arguments)


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected.cpu()).norm() / expected.norm().cpu()).item()


def python(source, folder, name="script.py", **options):
    """Runs a script in a new process."""
    (folder / name).write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, name], cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def with_helpers(**variables):
    """The environment for a new process that imports the modules of this folder."""
    folders = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders), **variables}


def huge(size, device):
    """Bytes that cost nothing on the CPU until they are touched."""
    if device.type == "cuda":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8)
