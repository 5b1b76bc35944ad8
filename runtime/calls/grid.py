"""Checks a launch's grid."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

from flydsl.ir import Options
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.calls.symbols import Symbol

Grid = tuple[int, int, int]


def check_grid(grid: Any, target: Target, options: Options) -> Grid:
    """Returns it with all three axes."""
    sizes = _sizes(grid)
    x, y, z = [*sizes, 1, 1][:3]
    is_empty = 0 in sizes
    most_x, most_y, most_z = target.max_grid
    limits = min(most_x, target.max_grid_threads // options.threads), most_y, most_z
    if not is_empty and any(size > limit for size, limit in zip(sizes, limits)):
        raise ValueError(f"the grid {grid!r} is past the limit of {limits} on {target.name}")
    if not is_empty and x % options.cluster:
        raise ValueError(f"with cluster={options.cluster}, the grid's first size must be a multiple of that, got {x}")
    return x, y, z


def cannot_change(grid: Any) -> bool:
    """Only such a grid may be kept in a plan. A list, or a size that is held in a tensor, may be changed in place."""
    sizes = grid if isinstance(grid, tuple) else (grid,)
    return all(isinstance(size, numbers.Integral | Symbol) for size in sizes)


def check_resident(grid: Grid, program: ThreadProgram, blocks_per_sm: int, multiprocessors: int) -> None:
    """The blocks of a cooperative grid may wait for each other, so those that did not fit would never start."""
    blocks = math.prod(grid)
    if blocks > blocks_per_sm * multiprocessors:
        raise ValueError(
            f"{program.name} is cooperative, so its {blocks:,} blocks must all be resident at once, and only "
            f"{blocks_per_sm * multiprocessors:,} fit: {blocks_per_sm} on each of {multiprocessors} multiprocessors. "
            "Launch fewer, and let each loop over the work"
        )


def _sizes(grid: Any) -> list[Any]:
    if callable(grid):
        raise TypeError("the grid must be an int or a tuple of ints, not a function: work it out before the launch")
    given = grid if isinstance(grid, tuple | list) else [grid]
    try:
        sizes = [size if isinstance(size, Symbol) else operator.index(size) for size in given]
    except TypeError:
        raise TypeError(f"the grid must be an int or a tuple of up to three ints, got {grid!r}") from None
    if not 1 <= len(sizes) <= 3 or any(size < 0 for size in sizes):
        raise ValueError(f"the grid must have one to three sizes, none negative, got {grid!r}")
    return sizes
