"""`kda_decode`: one step of Kimi Delta Attention, from the convolution to the gated norm.

A block takes one head of one token. Its state S maps keys to values, and is read and written once:

    S ← S · diag(decay)        S ← S + β (v − S k) kᵀ        out = S q
"""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.norms import check_eps, rms_normalised
from flydsl.kernels.register_limits import tight_blocks

TAPS = 4  # of the convolution
_NAME = "kda_decode"
_UNIT_EPS = 1e-6  # in making q and k unit vectors
_MAX_DIM = 256
_THREADS = 512  # on a multiprocessor
_CROWD = 2  # blocks on a multiprocessor
_LEAD = 0.75  # how far prefetching runs ahead, in blocks for each multiprocessor. More than 1 is slower


class _Head(NamedTuple):
    """What the kernel is compiled for."""

    dim: int
    rank: int  # of the forget gate's projection
    lower_bound: float | None
    early: bool  # the previous kernel writes only qkv, f_a, beta and the gate, and the next reads only weights early
    is_crowded: bool  # blocks share a multiprocessor, and lack the registers to load the state before it is needed
    lead: int | None  # if not all blocks start at once: a block prefetches the state of the token so many after its own


class _Runs(NamedTuple):
    """Flattened views, for prefetching. Each is None where its elements do not lie in one piece."""

    states: fly.Tensor | None  # [slot, head, element]
    histories: fly.Tensor | None  # the convolution's: [slot, element]
    projection: fly.Tensor | None


def _prefetch_state(runs: _Runs, slot: fly.Tile) -> None:
    if runs.states is not None:
        fly.prefetch(runs.states, (slot, fly.block_id(0), 0), runs.states.shape[2])


@fly.func
def _start_prefetches(runs: _Runs, read_slots: fly.Tensor, form: _Head) -> fly.Tile | None:
    """These pass the previous kernel. If that changes a slot, they are merely wasted.

    Returns the slot of the later token whose state this block is to prefetch, or -1.
    """
    head = fly.block_id(0)
    token = fly.block_id(1)
    slot = fly.load(read_slots, token, early=True)
    if runs.histories is not None and not form.early:
        share = 3 * form.dim * (TAPS - 1)
        fly.prefetch(runs.histories, (slot, head * share), share)
    if runs.projection is not None and not form.early and token == 0:
        share = form.dim * form.rank
        fly.prefetch(runs.projection, head * share, share)
    if form.lead is None or token < 2 * form.lead:  # twice as far at first, while the previous kernel ends
        _prefetch_state(runs, slot)
    if form.lead is None:
        return None
    return fly.load(read_slots, token + form.lead, mask=token >= form.lead, other=-1, early=True)


def _convolve(taps: list[fly.Tile], window: list[fly.Tile]) -> fly.Tile:
    total = fly.zeros(())
    for tap, x in zip(taps, window):
        total = fly.fma(tap.to(fly.f32), x.to(fly.f32), total)
    return total * fly.sigmoid(total)


def _has(pool: fly.Tensor, slot: fly.Tile) -> fly.Tile:
    has: fly.Tile = (slot >= 0) & (slot < pool.shape[0])
    return has


def _unit(x: fly.Tile) -> fly.Tile:
    return x * fly.rsqrt(fly.sum(x * x) + _UNIT_EPS)


def _log_decay(forget: fly.Tile, a_log: fly.Tile, lower_bound: float | None) -> fly.Tile:
    rate = fly.exp(a_log)
    if lower_bound is None:
        return -rate * fly.softplus(forget)
    return lower_bound * fly.sigmoid(rate * forget)


@fly.kernel(threads=_THREADS, dependent_launch=True)
def step(
    qkv: fly.Tensor,
    conv_weight: fly.Tensor,
    conv_state: fly.Tensor,
    f_a: fly.Tensor,
    f_b_weight: fly.Tensor,
    beta: fly.Tensor,
    a_log: fly.Tensor,
    dt_bias: fly.Tensor,
    state: fly.Tensor,
    flat_state: fly.Tensor | None,
    flat_conv_state: fly.Tensor | None,
    flat_projection: fly.Tensor | None,
    read_slots: fly.Tensor,
    write_slots: fly.Tensor,
    output_gate: fly.Tensor | None,
    norm_weight: fly.Tensor | None,
    eps: float,
    out: fly.Tensor,
    form: fly.Constexpr[_Head],
) -> None:
    """The op's signature ties all sizes to the grid, so only the slots need a test."""
    head = fly.block_id(0)
    token = fly.block_id(1)
    dims = fly.arange(form.dim)
    own = head * form.dim + dims
    channels = fly.arange(3)[:, None] * (fly.num_blocks(0) * form.dim) + own  # of q, k and v
    ranks = fly.arange(form.rank)

    def fresh(tensor: fly.Tensor, *indices: fly.Tile | int) -> fly.Tile:
        """What the previous kernel may write."""
        return fly.load(tensor, indices, check=False)

    def kept(tensor: fly.Tensor, *indices: fly.Tile | int, mask: fly.Tile | bool = True) -> fly.Tile:
        """What the previous kernel leaves alone, if `form.early` says so."""
        return fly.load(tensor, indices, mask=mask, early=form.early, check=False)

    if form.early:
        fly.release_dependents(before_wait=True)
    runs = _Runs(flat_state, flat_conv_state, flat_projection)
    later_slot = _start_prefetches(runs, read_slots, form)
    source = kept(read_slots, token)
    destination = kept(write_slots, token)
    projection = kept(f_b_weight, own[:, None], ranks)
    taps = [kept(conv_weight, channels, age) for age in range(TAPS)]
    bias = kept(dt_bias, own)
    rate = kept(a_log, head)
    gamma = None if norm_weight is None else kept(norm_weight, dims)
    window = [kept(conv_state, source, channels, age, mask=_has(conv_state, source)) for age in range(TAPS - 1)]
    place = head, dims[:, None], dims
    matrix = None if form.is_crowded else kept(state, source, *place, mask=_has(state, source))
    fly.release_dependents()
    window.append(fresh(qkv, token, channels))
    forget = fresh(f_a, token, ranks)
    raw_beta = fresh(beta, token, head)
    gate = None if output_gate is None else fresh(output_gate, token, own)

    # Each thread works out an element or two of the vectors, and all are handed round in one exchange.
    vectors = fly.shared((4, form.dim))
    vectors[fly.arange(3)[:, None], dims] = _convolve(taps, window)
    gain = fly.shared(form.dim)  # of the result. Its parts would take registers until the end
    if gate is not None and gamma is not None:
        gain[dims] = gamma.to(fly.f32) * fly.sigmoid(gate.to(fly.f32))
    if later_slot is not None:  # only now, or this block's small loads would queue behind it
        _prefetch_state(runs, later_slot)
    vectors[3, dims] = fly.exp(_log_decay(fly.dot(projection, forget) + bias, rate, form.lower_bound))
    if matrix is None:
        matrix = fly.load(state, (source, *place), mask=_has(state, source), cache="stream", check=False)
    q, k, v, decay = (vectors[row, dims] for row in range(4))
    q = _unit(q)
    k = _unit(k)

    matrix = matrix.to(fly.f32) * decay
    update = fly.sigmoid(raw_beta.to(fly.f32)) * (v - fly.sum(matrix * k, axis=1))
    matrix = fly.fma(update[:, None], k, matrix)
    is_written = _has(state, destination)
    fly.store(state, (destination, *place), matrix.to(state.dtype), mask=is_written, cache="stream", check=False)
    for age, x in enumerate(window[1:]):
        fly.store(conv_state, (destination, channels, age), x, mask=_has(conv_state, destination), check=False)
    result = fly.sum(matrix * q, axis=1) * form.dim**-0.5
    if gate is not None and gamma is not None:
        result = rms_normalised(result, gain[dims], eps)
    fly.store(out, (token, head, dims), result.to(out.dtype), check=False)


def _flattened(matrices: torch.Tensor) -> torch.Tensor | None:
    """With the last two axes as one, if they lie in one piece either way round."""
    dense = (each for each in (matrices, matrices.mT) if each.stride()[-2:] == (each.shape[-1], 1))
    return next((each.flatten(-2) for each in dense), None)


@fly.op(
    f"flydsl::{_NAME}",
    f"""(mut state: f32|bf16[S, H, D, D], qkv: bf16|f16[T, 3 * H * D], conv_weight: bf16|f16|f32[3 * H * D, {TAPS}],
         mut conv_state: qkv.dtype[C, 3 * H * D, {TAPS - 1}], f_a: qkv.dtype[T, R], f_b_weight: qkv.dtype[H * D, R],
         beta: bf16|f16|f32[T, H], a_log: f32[A], dt_bias: f32[H * D], read_slots: i32|i64[T], write_slots: i32|i64[T],
         output_gate: qkv.dtype[T, H * D]?, norm_weight: bf16|f16|f32[D]?, lower_bound: float, is_bounded: bool,
         eps: float, early: bool) -> (out: qkv.dtype[T, H, D])""",
    replayed=True,
)
def kda_op(
    state: torch.Tensor,
    qkv: torch.Tensor,
    conv_weight: torch.Tensor,
    conv_state: torch.Tensor,
    f_a: torch.Tensor,
    f_b_weight: torch.Tensor,
    beta: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    read_slots: torch.Tensor,
    write_slots: torch.Tensor,
    output_gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    lower_bound: float,
    is_bounded: bool,
    eps: float,
    early: bool,
    out: torch.Tensor,
) -> None:
    tokens, heads, dim = out.shape
    rank = f_a.shape[1]
    if not (0 < dim <= _MAX_DIM and 0 < rank <= _MAX_DIM):
        raise ValueError(f"{_NAME}: a head and f_a must have 1 to {_MAX_DIM} dimensions, got {dim} and {rank}")
    if a_log.shape[0] < heads:
        raise ValueError(f"{_NAME}: a_log must have an element for each of the {heads} heads, got {a_log.shape[0]}")
    gpu = fly.properties(out.device)
    is_crowded = tokens * heads > gpu.multiprocessors
    is_resident = tokens * heads <= _CROWD * gpu.multiprocessors
    lead = None if is_resident else max(int(_LEAD * gpu.multiprocessors) // heads, 1)
    blocks = tight_blocks(_CROWD, gpu)
    kernel = step.options(threads=_THREADS // blocks, blocks_per_sm=blocks) if is_crowded else step
    form = _Head(dim, rank, lower_bound if is_bounded else None, early, is_crowded, lead)
    forgetting = f_a, f_b_weight, beta, a_log, dt_bias
    runs = _flattened(state), _flattened(conv_state), _flattened(f_b_weight)
    inputs = qkv, conv_weight, conv_state, *forgetting, state, *runs, read_slots, write_slots
    kernel[heads, tokens](*inputs, output_gate, norm_weight, eps, out, form)


def is_valid_lower_bound(bound: object) -> bool:
    return bound is None or (isinstance(bound, numbers.Real) and -math.inf < float(bound) <= 0)


def kda_decode(
    qkv: torch.Tensor,
    conv_weight: torch.Tensor,
    conv_state: torch.Tensor,
    f_a: torch.Tensor,
    f_b_weight: torch.Tensor,
    beta: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    state: torch.Tensor,
    read_slots: torch.Tensor,
    write_slots: torch.Tensor | None = None,
    *,
    lower_bound: float | None = -5.0,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Takes one token of each of T sequences, updates their slots of both states, and returns [T, heads, 128].

    A slot outside the pool reads as zeros, and is not written. With `output_gate`, the result is normalised and gated.
    """
    if (output_gate is None) != (norm_weight is None):
        raise ValueError(f"{_NAME}: output_gate and norm_weight must be given together")
    if not is_valid_lower_bound(lower_bound):
        raise ValueError(f"{_NAME}: lower_bound is a logarithm of decay, so at most 0, or None; got {lower_bound!r}")
    check_eps(_NAME, eps)
    slots = read_slots, read_slots if write_slots is None else write_slots
    inputs = qkv, conv_weight, conv_state, f_a, f_b_weight, beta, a_log, dt_bias, *slots, output_gate, norm_weight
    with torch.no_grad():  # weights are usually parameters, and the op has no gradient
        out: torch.Tensor = kda_op(state, *inputs, lower_bound or 0.0, lower_bound is not None, eps, False)
    return out
