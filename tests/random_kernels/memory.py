"""The language's tensors in NumPy, and the `fly` that a program sees when NumPy runs it."""

import functools
import math
import types

import numpy as np

from . import formats, functions_model, model
from .model import Tile, exactly


class Tensor:
    """A view of a flat array of codes. An entry of the shape may be a tuple of digits, most significant first."""

    def __init__(self, codes, dtype, shape, strides, offset=0):
        self.codes = codes
        self.dtype = dtype
        self.offset = int(offset)
        self.digits = [[*zip(*(x if isinstance(x, tuple) else (x,) for x in axis))] for axis in zip(shape, strides)]
        self.shape = tuple(Tile(math.prod(int(size) for size, _ in axis), "i64") for axis in self.digits)

    def as_strided(self, shape, strides, offset=0):
        return Tensor(self.codes, self.dtype, shape, strides, self.offset + int(offset))

    def reshape(self, *shape):
        return self.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    def view(self, dtype):
        """Of a tensor with plain axes, whose last is contiguous."""
        *rows, (size, _) = (digit for (digit,) in self.digits)
        old = formats.bits(self.dtype)
        new = formats.bits(dtype)
        codes = self.codes[: len(self.codes) * old // 64 * 64 // old].view(formats.code_type(dtype))
        if new == 4:  # a copy, which only loads go through
            codes = formats.regroup(self.codes, self.dtype, dtype)
        shape = [*(n for n, _ in rows), size * old // new]
        strides = [*(n * old // new for _, n in rows), 1]
        return Tensor(codes, dtype, shape, strides, self.offset * old // new)

    def places(self, indices, mask, *values):
        """Where each element lies, and whether it is accessed."""
        indices = indices if isinstance(indices, tuple) else (indices,)
        place = np.int64(self.offset)
        inside = getattr(mask, "values", mask)
        for index, size, digits in zip(indices, self.shape, self.digits, strict=True):
            index = np.asarray(getattr(index, "values", index)).astype(np.int64)
            inside = inside & (index >= 0) & (index < int(size))
            for radix, stride in reversed(digits):
                place = place + index % int(radix) * int(stride)
                index = index // int(radix)
        return np.broadcast_arrays(np.where(inside, place, 0), inside, *(self.typed(x).values for x in values))

    def typed(self, value):
        return value.to(self.dtype) if isinstance(value, Tile) else Tile(value, self.dtype)

    def __getitem__(self, indices):
        return load(self, indices)

    def __setitem__(self, indices, value):
        store(self, indices, value)


class Tensors(list):
    """A run-time index that is out of range gives a tensor with no elements."""

    def __getitem__(self, index):
        if not isinstance(index, Tile):
            return super().__getitem__(index)
        if 0 <= int(index) < len(self):
            return self[int(index)]
        first = self[0]
        nothing = Tensor(first.codes, first.dtype, [1] * len(first.shape), [0] * len(first.shape))
        nothing.shape = (Tile(0, "i64"),) * len(first.shape)
        return nothing


def shared(shape, dtype):
    return Tensor(np.zeros(math.prod(shape), formats.code_type(dtype)), dtype, (), ()).reshape(*shape)


def load(tensor, indices, *, mask=True, other=None, cache=None, early=False, check=True):
    place, inside = tensor.places(indices, mask)
    codes = np.where(inside, tensor.codes[place], 0).astype(tensor.codes.dtype)
    loaded = exactly(formats.decode(codes, tensor.dtype), tensor.dtype)
    return loaded if other is None else model.where(Tile(inside, "bool"), loaded, other)


def store(tensor, indices, value, *, mask=True, cache=None, check=True):
    place, inside, values = tensor.places(indices, mask, value)
    tensor.codes[place[inside]] = formats.encode(values[inside], tensor.dtype)


def _atomic(combine, tensor, indices, *operands, mask=True, order=None, scope=None):
    """The result means something only if no two indices are equal."""
    place, inside, *values = tensor.places(indices, mask, *operands)
    held = formats.decode(tensor.codes, tensor.dtype).copy()
    old = np.where(inside, held[place], 0)
    for position, *given in zip(place[inside], *(each[inside] for each in values)):
        held[position] = combine(held[position], *given)
    touched = place[inside]
    tensor.codes[touched] = formats.encode(formats.convert(held[touched], tensor.dtype), tensor.dtype)
    return Tile(old, tensor.dtype)


_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


def namespace():
    """The globals of a program that NumPy runs. `fly.block` is the block whose turn it is."""

    def run_time_range(*bounds, stages=1, ahead=1):
        return (Tile(position, "i64") for position in range(*bounds))

    fly = types.SimpleNamespace(**vars(model), shared=shared, load=load, store=store, block=0)
    vars(fly).update(vars(functions_model))
    vars(fly).update({name: name for name in formats.ALL + formats.NIBBLES}, range=run_time_range, static_range=range)
    vars(fly).update({f"atomic_{name}": functools.partial(_atomic, combine) for name, combine in _ATOMICS.items()})
    fly.kernel = lambda **options: lambda function: function
    fly.release_dependents = lambda publish, before_wait: None
    fly.atomic_load = lambda tensor, indices, mask=True, **manner: load(tensor, indices, mask=mask)
    fly.atomic_store = lambda tensor, indices, value, mask=True, **manner: store(tensor, indices, value, mask=mask)
    fly.grid_barrier = lambda: None  # while the program is written, when there is one block
    fly.block_id = lambda axis: Tile(fly.block, "i64")
    return {"fly": fly, "range": run_time_range, "__name__": "model"}
