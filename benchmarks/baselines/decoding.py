"""The examples of decoding in Triton, as baselines. Each takes contiguous tensors, and a launch's options."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def _convolve(qkv, taps, history, channels, age_stride):
    oldest = tl.load(history + channels)
    older = tl.load(history + age_stride + channels)
    old = tl.load(history + 2 * age_stride + channels)
    new = tl.load(qkv + channels)
    total = oldest.to(tl.float32) * tl.load(taps + channels).to(tl.float32)
    total += older.to(tl.float32) * tl.load(taps + age_stride + channels).to(tl.float32)
    total += old.to(tl.float32) * tl.load(taps + 2 * age_stride + channels).to(tl.float32)
    total += new.to(tl.float32) * tl.load(taps + 3 * age_stride + channels).to(tl.float32)
    return total * tl.sigmoid(total), (older, old, new)


@triton.jit
def _remember(history, channels, age_stride, window):
    for age in tl.static_range(3):
        tl.store(history + age * age_stride + channels, window[age])


@triton.jit
def _kda(qkv, forget, beta, taps, slots, history, states, out, H: tl.constexpr, D: tl.constexpr):
    token = tl.program_id(0)
    head = tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    dims = tl.arange(0, D)
    channels = head * D + dims
    WIDTH: tl.constexpr = H * D
    cells = states + (slot * WIDTH + channels[:, None]) * D + dims[None, :]
    state = tl.load(cells)
    qkv += token * 3 * WIDTH
    history += slot * 9 * WIDTH
    q, q_window = _convolve(qkv, taps, history, channels, 3 * WIDTH)
    k, k_window = _convolve(qkv, taps, history, WIDTH + channels, 3 * WIDTH)
    v, v_window = _convolve(qkv, taps, history, 2 * WIDTH + channels, 3 * WIDTH)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * D)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    state *= tl.exp(-5.0 * tl.sigmoid(tl.load(forget + token * WIDTH + channels).to(tl.float32)))[None, :]
    update = tl.sigmoid(tl.load(beta + token * H + head).to(tl.float32)) * (v - tl.sum(state * k[None, :], 1))
    state += update[:, None] * k[None, :]
    tl.store(cells, state)
    tl.store(out + token * WIDTH + channels, tl.sum(state * q[None, :], 1))
    tl.debug_barrier()  # several threads may have read what one now overwrites
    _remember(history, channels, 3 * WIDTH, q_window)
    _remember(history, WIDTH + channels, 3 * WIDTH, k_window)
    _remember(history, 2 * WIDTH + channels, 3 * WIDTH, v_window)


def kda_decode(qkv: torch.Tensor, forget: torch.Tensor, *others: torch.Tensor, **options: int) -> torch.Tensor:
    tokens, heads, dim = forget.shape
    out = torch.empty_like(forget)
    _kda[tokens, heads](qkv, forget, *others, out, heads, dim, **options)
    return out


@triton.jit
def _attend(
    q,
    cache,
    pages,
    lengths,
    sums,
    logs,
    width,
    scale,
    H: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
):
    split = tl.program_id(1)
    sequence = tl.program_id(2)
    heads = sequence * H + tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    latent = tl.arange(0, 512)[None, :]
    rotary = 512 + tl.arange(0, 64)[None, :]
    latent_query = tl.load(q + heads[:, None] * 576 + latent)
    rotary_query = tl.load(q + heads[:, None] * 576 + rotary)
    length = tl.load(lengths + sequence)
    peak = tl.full([HEADS], -1e30, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    acc = tl.zeros([HEADS, 512], tl.float32)
    for start in range(split * ROWS, length, SPLITS * ROWS):
        page = tl.load(pages + sequence * width + start // 64).to(tl.int64)
        rows = cache + (page * 64 + start % 64 + tl.arange(0, ROWS)[:, None]) * 576
        is_used = start + tl.arange(0, ROWS) < length
        values = tl.load(rows + latent, is_used[:, None], 0.0)
        scores = tl.dot(rotary_query, tl.load(rows + rotary).T)
        scores = tl.where(is_used[None, :], tl.dot(latent_query, values.T, scores) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(values.dtype), values, acc * fade[:, None])
    parts = heads * SPLITS + split
    tl.store(sums + parts[:, None] * 512 + latent, acc)
    tl.store(logs + 2 * parts, peak)
    tl.store(logs + 2 * parts + 1, total)


@triton.jit
def _merge(sums, logs, out, SPLITS: tl.constexpr):
    parts = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)
    latent = tl.arange(0, 512)
    peaks = tl.load(logs + 2 * parts)
    weights = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(weights * tl.load(logs + 2 * parts + 1))
    acc = tl.sum(weights[:, None] * tl.load(sums + parts[:, None] * 512 + latent[None, :]), 0)
    tl.store(out + tl.program_id(0) * 512 + latent, acc * (1 / total))


def mla_decode(
    q: torch.Tensor,
    cache: torch.Tensor,
    pages: torch.Tensor,
    lengths: torch.Tensor,
    *,
    together: int,
    splits: int,
    **options: int,
) -> torch.Tensor:
    """`together` divides the heads, and it and `splits` are powers of two."""
    batch, heads, _ = q.shape
    sums = q.new_empty(batch, heads, splits, 512, dtype=torch.float32)
    logs = sums.new_empty(batch, heads, splits, 2)
    out = q.new_empty(batch, heads, 512)
    scale = 192**-0.5 * math.log2(math.e)
    grid = heads // together, splits, batch
    _attend[grid](q, cache, pages, lengths, sums, logs, pages.shape[1], scale, heads, together, splits, **options)
    _merge[(batch * heads,)](sums, logs, out, splits)
    return out


@triton.jit
def _compose(a, b, later_a, later_b):
    return later_a * a, later_a * b + later_b


@triton.jit
def _recur(a, b, h, steps, BLOCK: tl.constexpr):
    is_real = tl.arange(0, BLOCK) < steps
    places = tl.program_id(0) * steps + tl.arange(0, BLOCK)
    _, states = tl.associative_scan((tl.load(a + places, is_real), tl.load(b + places, is_real)), 0, _compose)
    tl.store(h + places, states, is_real)


def linear_recurrence(a: torch.Tensor, b: torch.Tensor, **options: int) -> torch.Tensor:
    rows, steps = a.shape
    h = torch.empty_like(b)
    _recur[(rows,)](a, b, h, steps, BLOCK=triton.next_power_of_2(steps), **options)
    return h


@triton.jit
def _nominate(logits, temperatures, seed, scores, nominees, vocabulary, PART: tl.constexpr):
    part = tl.program_id(0)
    row = tl.program_id(1)
    tokens = part * PART + tl.arange(0, PART)
    values = tl.load(logits + row * vocabulary + tokens, tokens < vocabulary, -float("inf"))
    offsets = (row.to(tl.int64) << 32) + part * (PART // 4) + tl.arange(0, PART // 4)
    first, second, third, fourth = tl.rand4x(tl.load(seed), offsets)
    uniform = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    score, place = tl.max(values - tl.log(-tl.log(uniform)) * tl.load(temperatures + row), 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(0) + part, score)
    tl.store(nominees + row * tl.num_programs(0) + part, part * PART + place)


@triton.jit
def _elect(scores, nominees, tokens, parts, BLOCK: tl.constexpr):
    first = tl.program_id(0) * parts
    places = tl.arange(0, BLOCK)
    best = tl.argmax(tl.load(scores + first + places, places < parts, -float("inf")), 0)
    tl.store(tokens + tl.program_id(0), tl.load(nominees + first + best))


def sample(
    logits: torch.Tensor, temperatures: torch.Tensor, seed: torch.Tensor, *, part: int, **options: int
) -> torch.Tensor:
    rows, vocabulary = logits.shape
    parts = triton.cdiv(vocabulary, part)
    scores = temperatures.new_empty(rows, parts)
    nominees = seed.new_empty(rows, parts)
    tokens = seed.new_empty(rows)
    _nominate[parts, rows](logits, temperatures, seed, scores, nominees, vocabulary, part, **options)
    _elect[(rows,)](scores, nominees, tokens, parts, triton.next_power_of_2(parts), num_warps=1)
    return tokens
