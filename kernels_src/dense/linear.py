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
from flydsl.kernels.sizes import next_power_of_two

_PANEL = 64  # of the depth: as much as a row of TMA's box can have
_MAX_GROUP = 16  # tiles of tokens
_PORTABLE_BYTES = 48 << 10  # of stages, which every target has room for
_FEW_TOKENS = 64  # in a tile: then each tile of W is read about once, and is not worth a place in the cache
_FEW_SUMS = 32  # in a thread: then the addends have room to wait in registers
_COLD_BYTES = 512 << 20  # several times the largest cache


class Tiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    stages: int
    threads: int

    @property
    def name(self) -> str:
        return f"{self.tokens}x{self.columns}x{self.depth}s{self.stages}t{self.threads}"

    @property
    def staged_bytes(self) -> int:
        return 2 * (self.tokens + self.columns) * self.depth * self.stages


class Product(NamedTuple):
    """What a dense kernel is compiled for."""

    tiling: Tiling
    width: int
    group: int  # tiles of tokens that run together, so that they share W in the cache
    early: bool  # W is read while the previous kernel still runs
    releases_early: bool  # the next kernel reads nothing early that the previous one writes


class Norm(NamedTuple):
    """RMSNorm's weight and epsilon, in a kernel."""

    gamma: fly.Tensor
    eps: float


def variant(tiling: Tiling, least: int, most: float) -> fly.Variant:
    """A tiling that serves from `least` to `most` tokens."""

    def refuse(call: fly.Call) -> str | None:
        gpu = fly.properties(call.target)
        if tiling.staged_bytes > _PORTABLE_BYTES and "tma" not in gpu.features:
            return "its stages are sized for a target with TMA"
        if tiling.staged_bytes > max(gpu.shared_bytes, _PORTABLE_BYTES):
            return "its stages would not fit shared memory"
        if call.tokens < least:
            return f"it is for {least} tokens or more"
        if call.tokens > most:
            return f"it is for {most} tokens or fewer"
        return None

    return fly.Variant(tiling.name, tiling, refuse=refuse)


# Those whose stages fill shared memory, with the fewest tokens and then the fewest columns first.
_DEEP = [
    Tiling(8, 32, 512, 5, 128),
    Tiling(8, 48, 512, 4, 192),
    Tiling(8, 64, 256, 6, 128),
    Tiling(16, 32, 512, 4, 128),
    Tiling(16, 48, 512, 3, 192),
    Tiling(16, 64, 256, 5, 128),
]

# With no table, a call gets the first that admits it.
TILINGS = [
    variant(Tiling(8, 64, 256, 3, 128), 1, 8),
    variant(Tiling(8, 64, 256, 4, 128), 1, 8),
    variant(Tiling(8, 32, 256, 5, 128), 1, 8),
    variant(Tiling(16, 64, 128, 5, 128), 1, 16),
    variant(Tiling(16, 64, 128, 7, 128), 1, 16),
    *(variant(tiling, 1, tiling.tokens) for tiling in _DEEP),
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


def for_a_chain(call: fly.Call, columns: int) -> str | None:
    """The tiling for weights that are read early: a block on as many multiprocessors as can be, with deep stages.

    Each then starts as the previous product's block ends, and fills its stages while the small kernels between run.
    """
    gpu = fly.properties(call.target)
    for tiling in _DEEP:
        if call.tokens <= tiling.tokens and columns <= tiling.columns * gpu.multiprocessors:
            return tiling.name
    return None


def cold_copies(weight_bytes: int) -> int:
    """How many copies of its weights the tuner takes in turn, so that none is still in a cache."""
    return min(max(_COLD_BYTES // weight_bytes, 2), 32)


def random_bf16(device: torch.device, *shape: int) -> torch.Tensor:
    """For the tuner's examples."""
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def launch(
    kernel: fly.Kernel,
    tiling: Tiling,
    x: torch.Tensor,
    weight: torch.Tensor,
    *rest: Any,
    early: bool,
    releases_early: bool = False,
) -> None:
    """Runs `kernel(x, weight, *rest, product)` on every tile of the result."""
    tokens, width = x.shape
    token_tiles = fly.cdiv(tokens, tiling.tokens)
    column_tiles = fly.cdiv(weight.shape[0], tiling.columns)
    # The group is a constant, as a division would delay the first load. Powers of two keep the compilations few.
    group = min(next_power_of_two(token_tiles), _MAX_GROUP)
    grid = group * column_tiles, fly.cdiv(token_tiles, group)
    has_whole_panels = tiling.depth > _PANEL and width % _PANEL == 0
    if early and has_whole_panels and "tma" in fly.properties(x.device).features:  # see `_place`
        x, weight = (matrix.view(matrix.shape[0], width // _PANEL, _PANEL) for matrix in (x, weight))
    product = Product(tiling, width, group, early, releases_early)
    kernel.options(threads=tiling.threads)[grid](x, weight, *rest, product)


def own_corner(product: Product) -> tuple[fly.Tile, fly.Tile]:
    """This block's first token, which may be past the last, and its first column."""
    token_tile = fly.block_id(1) * product.group + fly.block_id(0) % product.group
    first_token = token_tile * product.tiling.tokens
    first_column = fly.block_id(0) // product.group * product.tiling.columns
    return first_token, first_column


def _place(matrix: fly.Tensor, rows: fly.Tile, depth: fly.Tile) -> tuple[fly.Tile, ...]:
    """A matrix may come cut into panels, so that TMA copies a stage as one box. Each box takes a thread time."""
    return (rows, depth) if matrix.ndim == 2 else (rows, depth // _PANEL, depth % _PANEL)


def _inverse_rms(x: fly.Tensor, tokens: fly.Tile, eps: float, product: Product) -> fly.Tile:
    tiling, width, *_ = product
    span = 8 * tiling.threads // tiling.tokens  # so narrow that a thread stays in one row, and has one sum to share
    squares = fly.zeros((tiling.tokens, span))
    for start in range(0, width, span):
        values = x[_place(x, tokens, start + fly.arange(span))].to(fly.f32)
        squares = fly.fma(values, values, squares)
    mean_square = fly.sum(squares, axis=1, keepdims=True) * (1 / width)
    return fly.rsqrt(mean_square + eps)


def _sum(addends: Sequence[fly.Tensor], tokens: fly.Tile, columns: fly.Tile) -> fly.Tile:
    first, *others = (addend[tokens, columns].to(fly.f32) for addend in addends)
    return sum(others, first)


@fly.func
def multiply(
    x: fly.Tensor,
    weight: fly.Tensor,
    tokens: fly.Tile,
    columns: fly.Tile,
    product: Product,
    *,
    norm: Norm | None = None,
    addends: Sequence[fly.Tensor] = (),
) -> fly.Tile:
    """The f32 tile for `tokens` [n, 1] and `columns`.

    With a `norm`, x is normalised on the way. Any `addends` are added to the rounded product.
    """
    tiling, width, *_ = product
    cache: Literal["default", "stream"] = "stream" if tiling.tokens <= _FEW_TOKENS else "default"
    holds_addends = tiling.tokens * tiling.columns <= _FEW_SUMS * tiling.threads
    total = fly.zeros((tiling.tokens, tiling.columns))
    added = total
    inverse_rms = fly.zeros(tokens.shape)

    for start in fly.range(0, width, tiling.depth, stages=tiling.stages):
        if start == 0:  # before the loop or after it, these trips to memory would not overlap those for the weights
            if addends and holds_addends:
                added = _sum(addends, tokens, columns)
            if norm is not None:
                inverse_rms = _inverse_rms(x, tokens, norm.eps, product)
        depth = start + fly.arange(tiling.depth)
        weights = fly.load(weight, _place(weight, columns[:, None], depth), cache=cache, early=product.early)
        inputs = x[_place(x, tokens, depth)]
        if norm is not None:
            inputs = (inputs * inverse_rms * norm.gamma[depth]).to(x.dtype)
        total = fly.dot(inputs, weights.T, total)

    if not addends:
        return total
    rounded = total.to(x.dtype)
    if not holds_addends:
        added = _sum(addends, tokens, columns)
    return rounded + added


NO_NORM = None, 0.0  # as the gamma and eps of `project`
PRODUCT_ALONE = None, None, *NO_NORM  # and with no addends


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
    fly.release_dependents(before_wait=product.releases_early)
    first_token, first_column = own_corner(product)
    if first_token < x.shape[0]:
        tokens = first_token + fly.arange(product.tiling.tokens)[:, None]
        columns = first_column + fly.arange(product.tiling.columns)
        norm = None if gamma is None else Norm(gamma, eps)
        addends = [addend for addend in (prefix, shared) if addend is not None]
        total = multiply(x, weight, tokens, columns, product, norm=norm, addends=addends)
        out[tokens, columns] = total.to(out.dtype)
