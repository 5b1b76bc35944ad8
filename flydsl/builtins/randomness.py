"""Random numbers that are a pure function of a seed and an offset: Philox 4x32-10, used as Triton uses it.

The generator is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011). The seed is
its key, and the offset is the low half of its counter.
"""

from __future__ import annotations

import math
import numbers

from flydsl.builtins.arithmetic import maximum, sqrt
from flydsl.builtins.maths import log, sine_and_cosine
from flydsl.builtins.operands import as_tile, constant, natural_dtype
from flydsl.dtypes import f32, i32, u32, u64
from flydsl.errors import CompileError
from flydsl.tile import Tile

__all__ = ["rand", "rand4x", "randint", "randint4x", "randn", "randn4x"]

Four = tuple[Tile, Tile, Tile, Tile]

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_UNIT = 2.0**-31 * (1 - 2.0**-24)  # the largest f32 by which 2^31 stays below 1
_LEAST_UNIFORM = 1e-7  # that a logarithm is taken of


def philox(counter: Four, key: tuple[Tile, Tile]) -> Four:
    """All are u32, and the lowest word comes first."""
    for _ in range(_ROUNDS):
        low, high = _halves(counter[0].to(u64) * _MULTIPLIERS[0])
        other_low, other_high = _halves(counter[2].to(u64) * _MULTIPLIERS[1])
        counter = other_high ^ counter[1] ^ key[0], other_low, high ^ counter[3] ^ key[1], low
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return counter


def _halves(x: Tile) -> tuple[Tile, Tile]:
    return x.to(u32), (x >> 32).to(u32)


def _integer(value: Tile | int, what: str) -> Tile:
    if not natural_dtype(value).is_integer:
        raise CompileError(f"{what} must be an integer, not {natural_dtype(value)}")
    is_huge = isinstance(value, numbers.Integral) and int(value) >= 1 << 63
    return constant(value, u64) if is_huge else as_tile(value)


def randint4x(seed: Tile | int, offset: Tile | int) -> Four:
    """Four independent tiles of u32, for the cost of one. The seed and the offset broadcast together.

    A negative seed is extended to 64 bits by its sign. A negative offset of 32 bits is not.
    """
    key = _halves(_integer(seed, "a seed").to(u64))
    offset = _integer(offset, "an offset")
    zero = constant(0, u32)
    low, high = _halves(offset) if offset.dtype.bits == 64 else (offset.to(u32), zero)
    return philox((low, high, zero, zero), key)


def randint(seed: Tile | int, offset: Tile | int) -> Tile:
    """The first of `randint4x`."""
    return randint4x(seed, offset)[0]


def _uniform(word: Tile) -> Tile:
    signed = word.view(i32)
    return (signed ^ signed >> 31).to(f32) * _UNIT


def rand4x(seed: Tile | int, offset: Tile | int) -> Four:
    """Four tiles of f32, uniform in [0, 1)."""
    a, b, c, d = map(_uniform, randint4x(seed, offset))
    return a, b, c, d


def rand(seed: Tile | int, offset: Tile | int) -> Tile:
    """The first of `rand4x`."""
    return _uniform(randint(seed, offset))


def _normal_pair(first: Tile, second: Tile) -> tuple[Tile, Tile]:
    """Box and Muller's transform of two uniform numbers."""
    radius = sqrt(-2.0 * log(maximum(first, _LEAST_UNIFORM)))
    sine, cosine = sine_and_cosine(second * math.tau)
    return radius * cosine, radius * sine


def randn4x(seed: Tile | int, offset: Tile | int) -> Four:
    """Four tiles of f32 from the standard normal distribution."""
    a, b, c, d = rand4x(seed, offset)
    return *_normal_pair(a, b), *_normal_pair(c, d)


def randn(seed: Tile | int, offset: Tile | int) -> Tile:
    """The first of `randn4x`."""
    a, b, _, _ = randint4x(seed, offset)
    return _normal_pair(_uniform(a), _uniform(b))[0]
