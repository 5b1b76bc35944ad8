"""The baseline for experts: a grouped GEMM in Triton with the activation fused, for any shape, format and token count.

It is given the same sort as the kernels that it is compared with. With few routes it may skip that, and take a block
for each. 4-bit weights take tokens of bf16.
"""

import functools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from timing import microseconds, quickest

import flydsl as fly
from baselines.overlap import launched, start
from baselines.weights import FP4_SHORTFALL, Matrices, Shape, decode, repack
from flydsl.kernels.routing.routes import Routing
from flydsl.kernels.routing.sorting import sort_routes

NARROWEST = 16  # routes in a block
_TUNED_BYTES = 1 << 29  # of weights, that the calls of one trial read between them

Inputs = Sequence[torch.Tensor]  # tokens, their routes' weights, and their ids


class Layer(NamedTuple):
    gate_up: Matrices
    down: Matrices
    activation: str


@dataclass(frozen=True)
class Tile:
    columns: int  # of each part
    slabs: int  # in a step along the depth
    warps: int
    stages: int
    weights_first: bool  # as operands, so that the result is transposed


class Setting(NamedTuple):
    block_size: int | None  # of the sort, if there is one
    gate_up: Tile | None  # a projection with no tile is left out
    down: Tile | None
    overlap: bool = False


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _activate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        result = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "limited_silu":
        gate = tl.minimum(gate, 10.0)
        result = gate * tl.sigmoid(gate) * tl.clamp(up, -10.0, 10.0)
    elif ACTIVATION == "swiglu":
        gate = tl.minimum(gate, 7.0)
        result = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1)
    elif ACTIVATION == "situ":
        result = 4 * _tanh(gate * 0.25) * tl.sigmoid(gate) * 25 * _tanh(up * 0.04)
    elif ACTIVATION == "gelu":
        result = gate * 0.5 * (1 + tl.erf(gate * 0.70710678)) * up
    elif ACTIVATION == "gelu_tanh":
        result = gate * tl.sigmoid(1.59576912 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        result = tl.maximum(gate, 0.0) * tl.maximum(gate, 0.0) * up
    return result


@triton.jit
def _product(total, x, x_scale, w, w_scales, matrix, first_column, SHAPE: tl.constexpr, TILE: tl.constexpr):
    """`total` plus x times a tile. `matrix` counts through the parts of all the slabs of all the experts."""
    columns = first_column + tl.arange(0, TILE.columns)[:, None]
    if SHAPE.rows % TILE.columns:
        columns = tl.minimum(columns, SHAPE.rows - 1)
    rows = matrix * SHAPE.rows + columns
    if w.dtype.element_ty == tl.int16:
        scales = tl.load(w_scales + rows * SHAPE.groups + tl.arange(0, SHAPE.groups))
        tile = decode(tl.load(w + rows * 32 + tl.arange(0, 32)), scales, SHAPE)
    else:
        tile = tl.load(w + rows * SHAPE.slab + tl.arange(0, SHAPE.slab))
    if SHAPE.format == "fp8":
        scale = x_scale * tl.load(w_scales + matrix * tl.cdiv(SHAPE.rows, 128) + first_column // 128)
        total += tl.dot(tile, x.T) * scale[None, :] if TILE.weights_first else tl.dot(x, tile.T) * scale[:, None]
    else:
        total = tl.dot(tile, x.T, total) if TILE.weights_first else tl.dot(x, tile.T, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x, x_scales, w, w_scales, out, entries, route_weights, experts, count,
    TOPK: tl.constexpr, ACTIVATION: tl.constexpr, ROUTES: tl.constexpr,
    SHAPE: tl.constexpr, TILE: tl.constexpr, tokens, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The down projection has no ACTIVATION. Routes that are not sorted have no `entries`."""
    start(OVERLAP)
    COLUMNS: tl.constexpr = TILE.columns
    STEP: tl.constexpr = TILE.slabs
    TILES: tl.constexpr = (SHAPE.rows + COLUMNS - 1) // COLUMNS
    SLABS: tl.constexpr = (SHAPE.depth + SHAPE.slab - 1) // SHAPE.slab
    block = tl.program_id(0) // TILES
    first_column = tl.program_id(0) % TILES * COLUMNS
    if entries is None:
        places = block + tl.arange(0, ROUTES)
        routes = places
        is_real = places == block
    else:
        if block * ROUTES >= tl.load(count):
            return
        places = block * ROUTES + tl.arange(0, ROUTES)
        entry = tl.load(entries + places)
        routes = (entry & 0xFFFFFF) * TOPK + (entry >> 24)
        is_real = routes < tokens * TOPK
    sources = (routes if ACTIVATION is None else routes // TOPK).to(tl.int64)
    expert = tl.load(experts + block).to(tl.int64)

    first = tl.zeros((COLUMNS, ROUTES) if TILE.weights_first else (ROUTES, COLUMNS), tl.float32)
    second = first if SHAPE.parts == 2 else 1.0
    for step in range(0, SLABS, STEP):
        for offset in tl.static_range(STEP):
            slab = step + offset
            depth = slab * SHAPE.slab + tl.arange(0, SHAPE.slab)[None, :]
            mask = is_real[:, None] & (depth < SHAPE.depth) if SHAPE.depth % SHAPE.slab else is_real[:, None]
            tile = tl.load(x + sources[:, None] * SHAPE.depth + depth, mask, 0.0)
            scale = 1.0 if x_scales is None else tl.load(x_scales + sources * SLABS + slab, is_real, 0.0)
            matrix = (expert * SLABS + slab) * SHAPE.parts
            first = _product(first, tile, scale, w, w_scales, matrix, first_column, SHAPE, TILE)
            if SHAPE.parts == 2:
                second = _product(second, tile, scale, w, w_scales, matrix + 1, first_column, SHAPE, TILE)

    if SHAPE.format == "mxfp4" or SHAPE.format == "nvfp4":
        first *= FP4_SHORTFALL
        second *= FP4_SHORTFALL if SHAPE.parts == 2 else 1.0
    result = first if ACTIVATION is None else _activate(first, second, ACTIVATION)
    result = result.T if TILE.weights_first else result
    if ACTIVATION is None:
        result *= tl.load(route_weights + places, is_real)[:, None]
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    out += routes.to(tl.int64)[:, None] * SHAPE.rows + columns
    tl.store(out, result, is_real[:, None] & (columns < SHAPE.rows))


@triton.jit(do_not_specialize=["blocks"])
def _quantize(x, values, scales, blocks, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    start(OVERLAP)
    IN_ROW: tl.constexpr = (WIDTH + 127) // 128
    block = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    columns = block % IN_ROW * 128 + tl.arange(0, 128)
    offsets = block.to(tl.int64) // IN_ROW * WIDTH + columns
    mask = (block < blocks) & (columns < WIDTH)
    tile = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(tile), 1, keep_dims=True), 1e-10) / 448
    tl.store(values + offsets, (tile * (1 / scale)).to(tl.float8e4nv), mask)
    tl.store(scales + block, scale, block < blocks)


@triton.jit
def _sum(routes, out, WIDTH: tl.constexpr, TOPK: tl.constexpr, OVERLAP: tl.constexpr):
    start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for choice in tl.static_range(TOPK):
        total += tl.load(routes + (token * TOPK + choice) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def _quantized(x: torch.Tensor, overlap: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x) * triton.cdiv(x.shape[1], 128), dtype=torch.float32)
    _quantize[(triton.cdiv(len(scales), 16),)](x, values, scales, len(scales), x.shape[1], **launched(overlap))
    return values, scales


def prepare(gate_up: Sequence, down: Sequence, activation: str) -> Layer:
    """Each projection is the arguments of `repack`."""
    return Layer(repack(*gate_up), repack(*down), activation)


def _launch(blocks: int, *arguments: Any, **options: Any) -> None:
    _project[(blocks,)](*arguments, **options)


def experts(layer: Layer, setting: Setting, inputs: Inputs, launch: Callable[..., None] = _launch) -> torch.Tensor:
    x, weights, ids = inputs
    tokens, topk = ids.shape
    width = x.shape[1]
    if setting.block_size is None:
        routes = None, weights, ids, None
    else:
        routes = sort_routes(Routing(weights, ids), len(layer.down.weights), setting.block_size).routes

    def project(given: torch.Tensor, matrices: Matrices, tile: Tile | None, activation: str | None) -> torch.Tensor:
        shape = matrices.shape
        result = x.new_empty(tokens * topk, shape.rows)
        if tile is not None:
            operands = _quantized(given, setting.overlap) if shape.format == "fp8" else (given, None)
            blocks = routes[2].numel() * triton.cdiv(shape.rows, tile.columns)
            constants = topk, activation, setting.block_size or NARROWEST, shape, tile
            options = {"num_warps": tile.warps, "num_stages": tile.stages, **launched(setting.overlap)}
            launch(blocks, *operands, *matrices[1:], result, *routes, *constants, tokens=tokens, **options)
        return result

    hidden = project(x, layer.gate_up, setting.gate_up, layer.activation)
    each_route = project(hidden, layer.down, setting.down, None)
    out = torch.empty_like(x)
    _sum[tokens, triton.cdiv(width, 512)](each_route, out, width, topk, num_warps=2, **launched(setting.overlap))
    return out


def tiles(shape: Shape, block_size: int | None) -> list[Tile]:
    """The candidates. Decoded weights do best as the first operand, which stays in registers."""
    if (block_size or NARROWEST) <= 32:
        slabs = triton.cdiv(shape.depth, shape.slab)
        deepest = max(count for count in (1, 2, 3, 4) if slabs % count == 0)
        sizes = [(32, deepest, 2, 3), (64, deepest, 4, 3), (64, 1, 4, 5), (128, 1, 4, 4)]
        sizes += [(16, deepest, 1, 3)] if block_size is None else []
        return [Tile(*size, weights_first=True) for size in sizes]
    is_decoded = shape.format not in ("fp8", "bf16", "f16")
    sizes = [(64, 4, 3), (128, 4, 3), (128, 8, 4)] + [(256, 8, 3)] * (shape.parts == 1 and shape.format != "fp8")
    return [Tile(columns, 1, warps, stages, is_decoded) for columns, warps, stages in sizes]


def block_sizes(routes: int, experts: int) -> list[int | None]:
    """The candidates, which lie on either side of an expert's share of the routes."""
    share = routes / experts
    if share <= 1:
        return [None, NARROWEST]
    return [size for size in (16, 32, 64, 128) if min(share / 2, 64) <= size <= max(3 * share, NARROWEST)]


def _candidates(layer: Layer, inputs: Inputs) -> Iterator[tuple[list[Setting], list[Setting]]]:
    """For each block size, the settings of gate_up alone and of down alone."""
    x, _, ids = inputs
    overlap = "dependent_launch" in fly.properties(x.device).features
    for size in block_sizes(ids.numel(), len(layer.down.weights)):
        gate_ups = [Setting(size, tile, None, overlap) for tile in tiles(layer.gate_up.shape, size)]
        yield gate_ups, [Setting(size, None, tile, overlap) for tile in tiles(layer.down.shape, size)]


@functools.cache
def _compilers() -> ProcessPoolExecutor:
    """Threads would take turns in Triton's front end, and a fork could not ask the GPU what it is."""
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"))


def _compile(*arguments: Any, **options: Any) -> None:
    _project.warmup(*arguments, grid=(1,), **options)


def precompile(layer: Layer, all_inputs: Sequence[Inputs]) -> None:
    """Fills Triton's cache with every candidate, on all cores."""
    jobs = {}

    def submit(blocks: int, *arguments: Any, **options: Any) -> None:
        kinds = [each.dtype if isinstance(each, torch.Tensor) else each for each in arguments]
        if (key := tuple(kinds)) not in jobs:
            jobs[key] = _compilers().submit(_compile, *kinds, **options)

    def rehearse(number: int) -> None:
        for gate_ups, downs in _candidates(layer, all_inputs[number - 1]):
            for setting in gate_ups + downs:
                experts(layer, setting, all_inputs[number - 1], submit)

    fly.precompile(rehearse, len(all_inputs), progress=False)  # for the sorts
    wait(jobs.values())


def best_setting(calls: Sequence[tuple[Layer, Inputs]]) -> Setting:
    """The one that takes least time over these layers and their inputs. Each projection is tuned alone."""
    layer, inputs = calls[0]
    weights = layer.gate_up.weights
    count = math.ceil(_TUNED_BYTES / weights[: inputs[2].numel()].nbytes)

    def time_of(setting: Setting) -> float:
        def call(index: int) -> torch.Tensor:
            return experts(calls[index][0], setting, calls[index][1])

        return microseconds(call, min(count, len(calls)), replays=3, cold=True)[0]

    finalists = [
        quickest(gate_ups, time_of)._replace(down=quickest(downs, time_of).down)
        for gate_ups, downs in _candidates(layer, inputs)
    ]
    setting = quickest(finalists, time_of)
    print(f"  Triton takes {setting}")
    return setting
