"""The language's tiles and functions, computed at once by NumPy."""

import builtins
import functools
import math
from fractions import Fraction

import numpy as np

from . import formats
from .formats import bits, convert, is_float


def _operator(function, **options):
    return (lambda a, b: apply(function, a, b, **options)), (lambda a, b: apply(function, b, a, **options))


def _shift(function):
    def shift(tile, count):
        count = np.asarray(_values(count))
        inside = (count >= 0) & (count < bits(tile.dtype))
        beyond = function(function(tile.values, bits(tile.dtype) - 1), 1)
        return Tile(np.where(inside, function(tile.values, count.astype(tile.values.dtype)), beyond), tile.dtype)

    return shift


def _comparison(function):
    def compare(a, b):
        dtype = _common_type(a, b)
        x, y = (_widen(v if isinstance(v, Tile) else Tile(v, dtype), dtype) for v in (a, b))
        return Tile(function(x, y), "bool")

    return compare


class Tile:
    __array_ufunc__ = None

    def __init__(self, values, dtype):
        self.values = convert(values, dtype)
        self.dtype = dtype
        self.shape = self.values.shape
        self.ndim = self.values.ndim

    def to(self, dtype):
        return self if dtype == self.dtype else Tile(self.values, dtype)

    def view(self, dtype):
        codes = formats.encode(self.values, self.dtype)
        if bits(dtype) != bits(self.dtype):
            codes = formats.regroup(np.atleast_1d(codes), self.dtype, dtype)
        return exactly(formats.decode(codes, dtype), dtype)

    def reshape(self, *shape):
        return exactly(self.values.reshape(*shape), self.dtype)

    def permute(self, *order):
        return exactly(self.values.transpose(*order), self.dtype)

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        if not isinstance(items[-1], Tile):
            return exactly(self.values[key], self.dtype)
        return _gather(np.take, self, items[-1], len(items) - 1)

    def __bool__(self):
        return builtins.bool(self.values)

    def __index__(self):
        return int(self.values)

    def __neg__(self):
        return Tile(-self.values, self.dtype)

    def __invert__(self):
        return Tile(~self.values, self.dtype)

    def __pow__(self, exponent):
        return Tile(functools.reduce(np.multiply, [self.values] * exponent), self.dtype)

    __add__, __radd__ = _operator(np.add)
    __sub__, __rsub__ = _operator(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide, floating=True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide)
    __mod__, __rmod__ = _operator(np.mod)
    __and__, __rand__ = _operator(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor)
    __lshift__ = _shift(np.left_shift)
    __rshift__ = _shift(np.right_shift)
    __lt__, __le__, __eq__ = map(_comparison, (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = map(_comparison, (np.greater, np.greater_equal, np.not_equal))


def exactly(values, dtype):
    """A tile of values that the type already has, such as an infinity of f8e5m2, which a conversion would saturate."""
    tile = Tile(np.zeros(np.shape(values), builtins.bool), "bool")
    tile.values = np.asarray(values, formats.holder(dtype))
    tile.dtype = dtype
    return tile


def _values(x):
    return x.values if isinstance(x, Tile) else x


def _common_type(*operands):
    types = {x.dtype for x in operands if isinstance(x, Tile)}
    if floats := set(filter(is_float, types)):
        return floats.pop() if len(floats) == 1 else "f64" if "f64" in floats else "f32"
    if builtins.any(isinstance(x, float) for x in operands):
        return "f32"
    if integers := types - {"bool"}:
        return builtins.max(integers, key=bits)
    return "i32" if int in map(type, operands) else "bool"


def _widen(x, dtype):
    return convert(_values(x), formats.working(dtype))


def apply(function, *operands, floating=False):
    dtype = _common_type(*operands)
    dtype = "f32" if floating and not is_float(dtype) else dtype
    return Tile(function(*(_widen(x, dtype) for x in operands)), dtype)


def _quiet(function):
    """The C library's extremes do not skip a signalling NaN, and the language's do."""
    return lambda *arrays, **options: function(*(x * 1 if hasattr(x, "dtype") else x for x in arrays), **options)


def _fused_by_fractions(a, b, c):
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if builtins.abs(exact) < 2**1024 - 2**970 else math.inf if exact > 0 else -math.inf


def _fused(a, b, c):
    """For f32, the sum in f64 is rounded to odd, so that rounding it again does no harm."""
    if a.dtype == np.float64:
        return np.vectorize(_fused_by_fractions, [np.float64])(a, b, c)
    product = np.float64(a) * b
    c = np.float64(c)
    total = np.asarray(product + c)
    share = total - product
    error = (product - (total - share)) + (c - share)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total).astype(np.float32)


minimum, maximum = (functools.partial(apply, function) for function in (np.minimum, np.maximum))
fmin, fmax = (functools.partial(apply, _quiet(function)) for function in (np.fmin, np.fmax))
abs = functools.partial(apply, np.abs)
fma, sqrt, copysign, floor, ceil, trunc, round = (
    functools.partial(apply, function, floating=True)
    for function in (_fused, np.sqrt, np.copysign, np.floor, np.ceil, np.trunc, np.rint)
)


def isnan(x):
    return Tile(np.isnan(x.values), "bool")


def isinf(x):
    return Tile(np.isinf(x.values), "bool")


def cdiv(a, b):
    return a // b + (a % b != 0)


def where(condition, a, b):
    dtype = _common_type(a, b)
    a, b = (x.to(dtype) if isinstance(x, Tile) else Tile(x, dtype) for x in (a, b))
    return exactly(np.where(condition.values, a.values, b.values), dtype)


def arange(*bounds):
    return Tile(np.arange(*bounds), "i32")


def full(shape, value, dtype):
    return broadcast_to(Tile(value, dtype), shape)


def broadcast_to(x, shape):
    return exactly(np.broadcast_to(x.values, shape), x.dtype)


def concatenate(tiles, axis):
    return exactly(np.concatenate([tile.values for tile in tiles], axis), tiles[0].dtype)


def stack(tiles, axis):
    return exactly(np.stack([tile.values for tile in tiles], axis), tiles[0].dtype)


def with_layout(x, layout):
    return x


def _gather(take, x, indices, axis):
    """A position outside the axis finds zero bits."""
    size = x.shape[axis]
    zero = formats.decode(np.zeros((), formats.code_type(x.dtype)), x.dtype)
    padded = np.pad(x.values, [(0, int(n == axis)) for n in range(x.ndim)], constant_values=zero)
    positions = indices.values.astype(np.int64)
    return exactly(take(padded, np.where((positions >= 0) & (positions < size), positions, size), axis), x.dtype)


take_along_axis = functools.partial(_gather, np.take_along_axis)


def _accumulating(function):
    def accumulate(x, axis=None, **options):
        dtype = formats.working(x.dtype)
        dtype = dtype if bits(dtype) >= 32 else "u32" if "u" in dtype else "i32"
        return Tile(function(x.values, axis, dtype=formats.holder(dtype), **options), dtype)

    return accumulate


def _reducing(function, dtype=None):
    return lambda x, axis=None, **options: Tile(function(x.values, axis, **options), dtype or x.dtype)


sum, prod, cumsum, cumprod = map(_accumulating, (np.sum, np.prod, np.cumsum, np.cumprod))
min, max, cummin, cummax = map(_reducing, (np.min, np.max, np.minimum.accumulate, np.maximum.accumulate))
nanmin, nanmax = (_reducing(_quiet(function.reduce)) for function in (np.fmin, np.fmax))
any = _reducing(np.any, "bool")
all = _reducing(np.all, "bool")
argmin = _reducing(np.argmin, "i32")
argmax = _reducing(np.argmax, "i32")


def topk(x, k, axis):
    order = np.argsort(-x.values if is_float(x.dtype) else ~x.values, axis, kind="stable").take(range(k), axis)
    return exactly(np.take_along_axis(x.values, order, axis), x.dtype), Tile(order, "i32")


def dot(a, b, acc=None, *, a_scale=None, b_scale=None, precision="exact"):
    def scaled(x, scale, axis):
        factors = 1 if scale is None else np.repeat(scale.values, x.shape[axis] // scale.shape[axis], axis)
        return x.values.astype(np.float64) * factors

    product = scaled(a, a_scale, -1) @ scaled(b, b_scale, -builtins.min(b.ndim, 2))
    types = {x.dtype for x in (a, b, acc) if x is not None}
    sums = "f64" if "f64" in types else "f32" if builtins.any(map(is_float, types)) else "i32"
    return Tile(product + (0.0 if acc is None else acc.values), sums)
