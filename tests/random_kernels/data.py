"""A program's arguments, for NumPy and for torch."""

from typing import NamedTuple

import numpy as np
import torch

from . import formats
from .memory import Tensor, Tensors
from .model import Tile

_MARGIN = 32  # elements after a tensor's last, which no store may change


class Data(NamedTuple):
    dtype: str
    shape: tuple
    strides: tuple
    offset: int
    fill: str  # "poison", "small" (whole numbers up to 3), "scales", "plain", or "wild" (any bits, and the extremes)
    seed: int

    def codes(self):
        """Of the whole allocation."""
        count = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) + _MARGIN
        count += count % 2
        rng = np.random.default_rng(self.seed)
        dtype = self.dtype
        width = 1 if dtype == "bool" else formats.bits(dtype)
        if self.fill == "poison":
            return np.full(count, 0xA5A5A5A5A5A5A5A5 % (1 << width), formats.code_type(dtype))
        if self.fill == "wild" or dtype == "bool":
            top = 1 << width - 1
            extremes = np.array([0, 1, top - 1, top, 2 * top - 1], np.uint64)
            if formats.is_float(dtype):
                special = formats.convert([np.inf, -np.inf, -0.0, 0.5, 1], dtype)
                extremes = np.concatenate([extremes, formats.encode(special, dtype)])
            codes = np.where(
                rng.random(count) < 0.2, rng.choice(extremes, count), rng.integers(0, 2 * top, count, "u8")
            )
            return codes.astype(formats.code_type(dtype))
        if self.fill == "scales":
            values = 2.0 ** rng.integers(-1, 2, count)
        elif self.fill == "small":
            values = rng.integers(0 if dtype in formats.UNSIGNED else -3, 4, count)
        else:
            values = rng.normal(0, 3, count) if formats.is_float(dtype) else rng.integers(-20, 100, count)
        return formats.encode(formats.convert(values, dtype), dtype)

    def on(self, device):
        """The allocation's bytes, and the tensor within it."""
        memory = torch.from_numpy(formats.regroup(self.codes(), self.dtype, "u8")).to(device, copy=True)
        shape = self.shape
        strides = self.strides
        offset = self.offset
        if self.dtype == "f4e2m1":
            shape = *shape[:-1], shape[-1] // 2
            strides = *(n // 2 for n in strides[:-1]), 1
            offset = offset // 2
        return memory, memory.view(formats.torch_type(self.dtype)).as_strided(shape, strides, offset)


def flattened(arguments):
    """With each member of a list of tensors in its place, under a name such as `xs[0]`."""
    found = {}
    for name, value in arguments.items():
        found |= {f"{name}[{at}]": each for at, each in enumerate(value)} if isinstance(value, list) else {name: value}
    return found


def for_numpy(argument):
    """A tensor is described by the fields of `Data`, and a scalar by itself. A list has tensors."""
    if isinstance(argument, list):
        return Tensors(map(for_numpy, argument))
    if not isinstance(argument, tuple):
        return Tile(argument, {bool: "bool", int: "i64", float: "f32"}[type(argument)])
    data = Data(*argument)
    return Tensor(data.codes(), data.dtype, data.shape, data.strides, data.offset)
