"""The small launches around `gate_up`, for rows in sorted order: gathering its inputs, and quantising its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.formats import fp8, paired
from flydsl.kernels.routing.routes import SortedRoutes, Sorting, choice_of, token_unless_padding

ROWS_AT_ONCE = 16  # at most
_GATHERED_COLUMNS = 512
_QUANTIZED_BLOCKS = 2


class SortedRows(NamedTuple):
    """What a kernel is compiled for, that has a block for each one of a sort's and for each stretch of the columns."""

    block_size: int
    topk: int

    @property
    def at_once(self) -> int:
        return math.gcd(self.block_size, ROWS_AT_ONCE)

    @fly.func
    def for_each(self, routes: SortedRoutes[fly.Tensor], early: bool, run: Callable[[fly.Tile], None]) -> None:
        """On the block's rows, a few at a time. Those that are all padding are left out."""
        start = fly.block_id(0) * self.block_size
        end = fly.minimum(start + self.block_size, fly.load(routes.counts, 0, early=early))
        fly.release_dependents(before_wait=early)
        for first in range(start, end, self.at_once):
            if choice_of(routes.entries[first]) < self.topk:
                run(first + fly.arange(self.at_once)[:, None])


@fly.kernel(threads=256, dependent_launch=True)
def gather_rows(
    x: fly.Tensor, routes: tuple[fly.Tensor, ...], out: fly.Tensor, sorted_rows: fly.Constexpr[SortedRows]
) -> None:
    sorted_routes = SortedRoutes(*routes)
    columns = fly.block_id(1) * _GATHERED_COLUMNS + fly.arange(_GATHERED_COLUMNS)

    def gather(rows: fly.Tile) -> None:
        tokens = token_unless_padding(sorted_routes.entries[rows], sorted_rows.topk)
        # Left where they are loaded, the reordered values would be stored four bytes at a time.
        out[rows, columns] = fly.with_layout(paired.as_if_paired(x[tokens, columns]), "r4 t4@64, t64@1 r8")

    sorted_rows.for_each(sorted_routes, False, gather)


def gathered(x: torch.Tensor, sorting: Sorting, topk: int, blocks: int) -> Tokens:
    """A reordered row of x for each route in so many sorted blocks."""
    routes, block_size = sorting
    width = x.shape[1]
    out = x.new_empty(blocks * block_size, width)
    gather_rows[blocks, fly.cdiv(width, _GATHERED_COLUMNS)](x, tuple(routes), out, SortedRows(block_size, topk))
    return Tokens(out)


@fly.kernel(threads=256, dependent_launch=True)
def quantize_rows(
    hidden: fly.Tensor,
    routes: tuple[fly.Tensor, ...],
    out: fly.Tensor,
    out_scales: fly.Tensor,
    sorted_rows: fly.Constexpr[SortedRows],
) -> None:
    blocks = fly.block_id(1) * _QUANTIZED_BLOCKS + fly.arange(_QUANTIZED_BLOCKS)[:, None]
    columns = blocks * fp8.BLOCK + fly.arange(fp8.BLOCK)

    def quantize(rows: fly.Tile) -> None:
        rows = rows[..., None]
        out[rows, columns], out_scales[rows, blocks] = fp8.quantize_blocks(hidden[rows, columns], out.dtype)

    sorted_rows.for_each(SortedRoutes(*routes), True, quantize)


def quantize_sorted(hidden: torch.Tensor, sorting: Sorting, topk: int, out: Tokens) -> None:
    """For activations in sorted order. It must follow the kernel that makes them, which has waited for the sort."""
    routes, block_size = sorting
    grid = hidden.shape[0] // block_size, fly.cdiv(hidden.shape[1], _QUANTIZED_BLOCKS * fp8.BLOCK)
    assert out.scales is not None
    quantize_rows[grid](hidden, tuple(routes), out.values, out.scales, SortedRows(block_size, topk))
