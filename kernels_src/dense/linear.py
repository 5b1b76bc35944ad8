"""x·Wᵀ in bf16 at any token count: the loop and the tilings that the dense kernels share.

A block takes one tile of tokens and one of W's rows, and runs through the depth. With few tokens the time is that of
reading W, so a good tiling is one that keeps many bytes on their way from the first moment to the last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

import flydsl as fly

_MAX_GROUP = 16
_PORTABLE_BYTES = 48 << 10  # of stages, which every target has room for


class Tiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    stages: int
    threads: int

    @property
    def name(self) -> str:
        return f"{self.tokens}x{self.columns}x{self.depth}s{self.stages}t{self.threads}"


class Product(NamedTuple):
    tiling: Tiling
    width: int
    group: int  # tiles of tokens that run together, so that they share W in the cache
    early: bool  # W is read while the previous kernel still runs


def variant(tiling: Tiling, least: int, most: float) -> fly.Variant:
    """A tiling that serves from `least` to `most` tokens."""

    def refuse(call: fly.Call) -> str | None:
        size = 2 * (tiling.tokens + tiling.columns) * tiling.depth * tiling.stages
        if call.target != "sm_90" and size > _PORTABLE_BYTES:
            return "its stages are sized for sm_90"
        if call.tokens < least:
            return f"it is for {least} tokens or more"
        return f"it is for {most} tokens or fewer" if call.tokens > most else None

    return fly.Variant(tiling.name, tiling, refuse=refuse)


# With no table, a call gets the first that admits it.
TILINGS = [
    variant(Tiling(8, 64, 256, 3, 128), 1, 8),
    variant(Tiling(8, 64, 256, 4, 128), 1, 8),
    variant(Tiling(8, 32, 256, 5, 128), 1, 8),
    variant(Tiling(8, 48, 512, 4, 192), 1, 8),
    variant(Tiling(16, 64, 128, 5, 128), 1, 16),
    variant(Tiling(16, 64, 128, 7, 128), 1, 16),
    variant(Tiling(16, 64, 256, 5, 128), 1, 16),
    variant(Tiling(16, 48, 512, 3, 192), 9, 16),
    variant(Tiling(64, 64, 128, 5, 128), 17, 64),
    variant(Tiling(64, 56, 128, 6, 128), 1, 64),
    variant(Tiling(128, 64, 128, 4, 128), 65, 128),
    variant(Tiling(128, 128, 64, 5, 256), 129, 256),
    variant(Tiling(128, 256, 64, 4, 256), 257, math.inf),
    # Small enough for any target.
    variant(Tiling(16, 32, 128, 4, 128), 1, 16),
    variant(Tiling(64, 64, 64, 3, 256), 17, 256),
    variant(Tiling(128, 128, 32, 3, 256), 257, math.inf),
]


def cold_copies(size: int) -> int:
    """How many copies of weights of this size the tuner takes in turn, so that none is still in a cache."""
    return min(max((512 << 20) // size, 2), 32)


def launch(kernel: fly.Kernel, tiling: Tiling, x: torch.Tensor, weight: torch.Tensor, *rest: Any, early: bool) -> None:
    """Runs `kernel(x, weight, *rest, product)` on every tile of the result."""
    down = fly.cdiv(len(x), tiling.tokens)
    across = fly.cdiv(len(weight), tiling.columns)
    group = min(1 << (down - 1).bit_length(), _MAX_GROUP)  # a constant, as a division would delay the first load
    product = Product(tiling, x.shape[1], group, early)
    kernel.options(threads=tiling.threads)[group * across, fly.cdiv(down, group)](x, weight, *rest, product)


def own_tile(product: Product) -> tuple[fly.Tile, fly.Tile]:
    """This block's first token, which may be past the last, and its first column."""
    down = fly.block_id(1) * product.group + fly.block_id(0) % product.group
    return down * product.tiling.tokens, fly.block_id(0) // product.group * product.tiling.columns


def _inverse_rms(x: fly.Tensor, tokens: fly.Tile, width: int, eps: float, threads: int) -> fly.Tile:
    span = 8 * threads // tokens.shape[0]  # so narrow that a thread stays in one row, and has one sum to share
    squares = fly.zeros((tokens.shape[0], span))
    for start in range(0, width, span):
        values = x[tokens, start + fly.arange(span)].to(fly.f32)
        squares = fly.fma(values, values, squares)
    return fly.rsqrt(fly.sum(squares, axis=1, keepdims=True) * (1 / width) + eps)


def _sum(addends: Sequence[fly.Tensor], tokens: fly.Tile, columns: fly.Tile) -> fly.Tile:
    first, *others = (each[tokens, columns].to(fly.f32) for each in addends)
    return sum(others, first)


@fly.func
def multiply(
    x: fly.Tensor,
    weight: fly.Tensor,
    tokens: fly.Tile,
    columns: fly.Tile,
    product: Product,
    norm: tuple[fly.Tensor, float] | None = None,
    addends: Sequence[fly.Tensor] = (),
) -> fly.Tile:
    """The f32 tile for `tokens` [n, 1] and `columns`.

    With a `norm`, its weight and eps, x is normalised on the way. Any `addends` are added to the rounded product.
    """
    tiling, width, _, early = product
    cache: Literal["default", "stream"] = "stream" if tiling.tokens <= 64 else "default"
    has_room = tiling.tokens * tiling.columns <= 32 * tiling.threads  # for the addends to wait in registers
    total = extra = fly.zeros((tiling.tokens, tiling.columns))
    scale = fly.zeros(tokens.shape)
    for start in fly.range(0, width, tiling.depth, stages=tiling.stages):
        if start == 0:  # before the loop or after it, these trips to memory would not overlap those for the weights
            extra = _sum(addends, tokens, columns) if addends and has_room else extra
            scale = scale if norm is None else _inverse_rms(x, tokens, width, norm[1], tiling.threads)
        depth = start + fly.arange(tiling.depth)
        weights = fly.load(weight, (columns[:, None], depth), cache=cache, early=early)
        inputs = x[tokens, depth]
        inputs = inputs if norm is None else (inputs * scale * norm[0][depth]).to(x.dtype)
        total = fly.dot(inputs, weights.T, total)
    if not addends:
        return total
    return total.to(x.dtype) + (extra if has_room else _sum(addends, tokens, columns))


@fly.kernel(dependent_launch=True)
def project(
    x: fly.Tensor,
    weight: fly.Tensor,
    out: fly.Tensor,
    prefix: fly.Tensor | None,
    shared: fly.Tensor | None,
    gamma: fly.Tensor | None,
    eps: float,
    product: fly.Constexpr[Product],
) -> None:
    """The product plus whichever addends there are. With `gamma`, x is normalised first."""
    fly.release_dependents()
    token, column = own_tile(product)
    if token < x.shape[0]:
        tokens = token + fly.arange(product.tiling.tokens)[:, None]
        columns = column + fly.arange(product.tiling.columns)
        norm = None if gamma is None else (gamma, eps)
        addends = [each for each in (prefix, shared) if each is not None]
        out[tokens, columns] = multiply(x, weight, tokens, columns, product, norm, addends).to(out.dtype)
