"""What `functions` writes, computed by NumPy."""

import functools
import itertools

import numpy as np

from . import philox
from .model import Tile, apply, exactly


def associative_scan(tiles, axis, combine, reverse=False):
    step = -1 if reverse else 1
    arrays = [np.moveaxis(values, axis, 0)[::step] for values in np.broadcast_arrays(*(x.values for x in tiles))]
    columns = [[exactly(values, x.dtype) for values, x in zip(column, tiles)] for column in zip(*arrays)]

    def joined(left, right):
        result = combine(*left, *right)
        return result if isinstance(result, tuple) else [result]

    prefixes = list(itertools.accumulate(columns, joined))[::step]
    return [exactly(np.stack([x.values for x in each], axis), each[0].dtype) for each in zip(*prefixes)]


def reduce(tiles, axis, combine, keepdims=False):
    arrays = np.broadcast_arrays(*(x.values for x in tiles))
    shape = np.zeros(arrays[0].shape).sum(axis, keepdims=keepdims).shape
    rows = [exactly(values.ravel() if axis is None else values, x.dtype) for values, x in zip(arrays, tiles)]
    scanned = associative_scan(rows, axis or 0, combine)
    return [exactly(x.values.take(-1, axis or 0).reshape(shape), x.dtype) for x in scanned]


def inline_asm(meaning, *operands, **texts):
    return meaning(*operands)


def randint4x(seed, offset):
    return [Tile(word, "u32") for word in philox.words(getattr(seed, "values", seed), offset.values)]


def rand4x(seed, offset):
    return [Tile(philox.uniform(word.values), "f32") for word in randint4x(seed, offset)]


def randn4x(seed, offset):
    a, b, c, d = (x.values for x in rand4x(seed, offset))
    return [Tile(x, "f32") for x in (*philox.normals(a, b), *philox.normals(c, d))]


def _first(four):
    return lambda seed, offset: four(seed, offset)[0]


randint, rand, randn = map(_first, (randint4x, rand4x, randn4x))
log, log1p, expm1, pow, softplus = (
    functools.partial(apply, function)
    for function in (np.log, np.log1p, np.expm1, np.power, lambda x: np.logaddexp(x, 0))
)
