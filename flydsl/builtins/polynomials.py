"""What the maths functions of every precision are made from."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.builtins.arithmetic import fma
from flydsl.builtins.casts import convert
from flydsl.tile import Tile


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """The lowest power's coefficient comes first."""
    total = convert(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
