"""Philox 4x32-10 in NumPy, and the ways in which Triton turns its words into floats."""

import numpy as np

_WORD = np.uint64(0xFFFFFFFF)


def philox(counter, key):
    """Of four words and two, each of which may be an array."""
    x = [np.asarray(word, np.uint64) for word in counter]
    for turn in range(10):
        keys = [
            (np.asarray(word, np.uint64) + turn * step) & _WORD for word, step in zip(key, (0x9E3779B9, 0xBB67AE85))
        ]
        products = x[2] * np.uint64(0xCD9E8D57), x[0] * np.uint64(0xD2511F53)
        x = [word for p, odd, k in zip(products, x[1::2], keys) for word in (p >> 32 ^ odd ^ k, p & _WORD)]
    return [word.astype(np.uint32) for word in x]


def words(seed, offset):
    """Of NumPy integers, whose types matter."""
    key = np.asarray(seed).astype(np.uint64)
    offset = np.asarray(offset)
    high = offset.astype(np.uint64) >> 32 if offset.itemsize == 8 else 0
    return philox((offset.astype(np.uint32), high, 0, 0), (key & _WORD, key >> 32))


def uniform(word):
    return np.where(word >> 31, ~word, word).astype(np.float32) * np.float32(4.6566127342e-10)


def normals(first, second):
    """In f64, from the f32 angle."""
    radius = np.sqrt(-2 * np.log(np.maximum(first, np.float32(1e-7)).astype(np.float64)))
    angle = (np.float32(2 * np.pi) * second).astype(np.float64)
    return radius * np.cos(angle), radius * np.sin(angle)
