"""The examples in Triton, as baselines. Each takes contiguous tensors, and tunes on its first call."""

import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ROW_CONFIGS = [triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)]
MOST_PARTS, COPIES = 528, 128


@triton.autotune(ROW_CONFIGS, key=["n"])
@triton.jit
def _softmax(x, out, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    v = tl.load(x + at, cols < n, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(out + at, e * (1 / tl.sum(e)), cols < n)


def softmax(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    _softmax[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


@triton.autotune(ROW_CONFIGS, key=["n"])
@triton.jit
def _forward(x, w, b, y, mean, rstd, eps, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    real = cols < n
    v = tl.load(x + row * n + cols, real, 0).to(tl.float32)
    m = tl.sum(v) / n
    centred = tl.where(real, v - m, 0)
    r = tl.rsqrt(tl.sum(centred * centred) / n + eps)
    tl.store(y + row * n + cols, centred * r * tl.load(w + cols, real) + tl.load(b + cols, real), real)
    tl.store(mean + row, m)
    tl.store(rstd + row, r)


def layer_norm_forward(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (m, n), y = x.shape, torch.empty_like(x)
    mean, rstd = x.new_empty(2, m, dtype=torch.float32)
    _forward[(m,)](x, w, b, y, mean, rstd, 1e-5, n, BLOCK=triton.next_power_of_2(n))
    return y, mean, rstd


@triton.autotune(
    [
        triton.Config({"PARTS": parts, "STAGES": stages}, num_warps=warps)
        for parts, warps in ((132, 16), (264, 4), (264, 8), (MOST_PARTS, 4), (MOST_PARTS, 8))
        for stages in (1, 3)
    ],
    key=["n"],
)
@triton.jit
def _backward(dy, x, w, mean, rstd, dx, parts, m, n, BLOCK: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr):
    part, cols = tl.program_id(0), tl.arange(0, BLOCK)
    real = cols < n
    weight = tl.load(w + cols, real, 0).to(tl.float32)
    dw, db = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in tl.range(part, m, PARTS, num_stages=STAGES):
        at, r = row * n + cols, tl.load(rstd + row)
        g = tl.load(dy + at, real, 0).to(tl.float32)
        normed = (tl.load(x + at, real, 0).to(tl.float32) - tl.load(mean + row)) * r
        slope, shift = tl.sum(g * weight * normed) / n, tl.sum(g * weight) / n
        tl.store(dx + at, (g * weight - (normed * slope + shift)) * r, real)
        dw, db = dw + g * normed, db + g
    tl.store(parts + 2 * part * n + cols, dw, real)
    tl.store(parts + (2 * part + 1) * n + cols, db, real)


@triton.autotune([triton.Config({"COLS": cols}, num_warps=8) for cols in (16, 32, 64)], key=["count", "n"])
@triton.jit
def _add_parts(parts, out, count, n, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLS + tl.arange(0, COLS)
    tl.store(out + cols, tl.sum(tl.load(parts + rows * n + cols, (rows < count) & (cols < n), 0), 0), cols < n)


def layer_norm_backward(
    dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor, mean: torch.Tensor, rstd: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    (m, n), dx = x.shape, torch.empty_like(x)
    parts, sums = mean.new_empty(MOST_PARTS, 2, n), w.new_empty(2, n)
    _backward[lambda meta: (meta["PARTS"],)](dy, x, w, mean, rstd, dx, parts, m, n, BLOCK=triton.next_power_of_2(n))
    count = _backward.best_config.kwargs["PARTS"]
    _add_parts[lambda meta: (triton.cdiv(2 * n, meta["COLS"]),)](
        parts, sums, count, 2 * n, ROWS=triton.next_power_of_2(count)
    )
    return dx, *sums


@triton.autotune(
    [
        triton.Config({"M": rows, "N": cols}, num_warps=warps)
        for (rows, cols), warps in itertools.product([(64, 64), (64, 128), (128, 64), (128, 128)], [4, 8])
    ],
    key=["m", "n"],
)
@triton.jit
def _transpose(x, out, m, n, M: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.program_id(1) * M + tl.arange(0, M)[:, None], tl.program_id(0) * N + tl.arange(0, N)[None, :]
    real = (rows < m) & (cols < n)
    tl.store(out + cols * m + rows, tl.load(x + rows * n + cols, real), real)


def transpose(x: torch.Tensor) -> torch.Tensor:
    m, n = x.shape
    out = x.new_empty(n, m)
    _transpose[lambda meta: (triton.cdiv(n, meta["N"]), triton.cdiv(m, meta["M"]))](x, out, m, n)
    return out


@triton.autotune(
    [
        triton.Config({"TILE": tile, "LOCAL": local}, num_warps=warps)
        for (tile, warps), local in itertools.product([(512, 4), (1024, 4), (2048, 8)], [True, False])
    ],
    key=["n", "BINS"],
    reset_to_zero=["copies"],
)
@triton.jit
def _histogram(x, copies, n, BINS: tl.constexpr, COPIES: tl.constexpr, TILE: tl.constexpr, LOCAL: tl.constexpr):
    """Triton has no shared atomics: it counts with `tl.histogram` if LOCAL, else by atomics on copies of the result."""
    out, counts = copies + tl.program_id(0) % COPIES * BINS, tl.zeros([BINS], tl.int32)
    for start in range(tl.program_id(0) * TILE, n, tl.num_programs(0) * TILE):
        at = start + tl.arange(0, TILE)
        values = tl.load(x + at, at < n, -1)
        real = (values >= 0) & (values < BINS)
        if LOCAL:
            counts += tl.histogram(values, BINS, real)
        else:
            tl.atomic_add(out + values, 1, real, sem="relaxed")
    if LOCAL:
        tl.atomic_add(out + tl.arange(0, BINS), counts, sem="relaxed")


def histogram(x: torch.Tensor, bins: int) -> torch.Tensor:
    """`bins` is a power of two."""
    copies = x.new_zeros(COPIES, bins)
    _histogram[lambda meta: (min(132 * 8, triton.cdiv(len(x), meta["TILE"])),)](x, copies, len(x), bins, COPIES)
    return copies.sum(0, dtype=torch.int32)


def _set_boxes(arguments: dict[str, Any]) -> None:
    for name, rows in (("q", "M"), ("k", "N"), ("v", "N"), ("out", "M")):
        arguments[name].block_shape = [1, arguments[rows], arguments["D"]]


@triton.jit
def _attend(acc, peak, total, queries, k, v, head, rows, begin, end, scale, N: tl.constexpr, MASKED: tl.constexpr):
    D: tl.constexpr = queries.shape[1]
    for start in range(begin, end, N):
        scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, D).T)
        if MASKED:
            scores = tl.where(start + tl.arange(0, N)[None, :] <= rows[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        p, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(queries.dtype), v.load([head, start, 0]).reshape(N, D), acc * fade[:, None])
    return acc, peak, total


@triton.autotune(
    [
        triton.Config({"M": queries, "N": keys}, num_warps=warps, num_stages=stages, pre_hook=_set_boxes)
        for queries, keys, warps in ((64, 64, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8))
        for stages in (2, 3, 4)
    ],
    key=["D"],
)
@triton.jit
def _attention(q, k, v, out, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * M, tl.program_id(1)
    rows, queries = first + tl.arange(0, M), q.load([head, first, 0]).reshape(M, D)
    acc, peak, total = tl.zeros([M, D], tl.float32), tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    acc, peak, total = _attend(acc, peak, total, queries, k, v, head, rows, 0, first, scale, N, False)
    acc, peak, total = _attend(acc, peak, total, queries, k, v, head, rows, first, first + M, scale, N, True)
    out.store([head, first, 0], (acc * (1 / total)[:, None]).to(queries.dtype).reshape(1, M, D))


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    (batch, heads, seq, dim), out = q.shape, torch.empty_like(q)
    boxes = [TensorDescriptor.from_tensor(each.flatten(0, 1), [1, 64, dim]) for each in (q, k, v, out)]
    scale = math.log2(math.e) / math.sqrt(dim)
    _attention[lambda meta: (triton.cdiv(seq, meta["M"]), batch * heads)](*boxes, scale, D=dim)
    return out
