"""What the tuner needs for `fused_moe`: random layers to time it on, and a reference in torch to check it against."""

from __future__ import annotations

import functools
from typing import Any, Literal

import torch

import flydsl as fly
from flydsl.kernels.activations import SiLU
from flydsl.kernels.experts.prepared import prepare_experts
from flydsl.kernels.experts.projections import Experts, Projection, Weights, experts_of
from flydsl.kernels.formats import e8m0, fp8, mxfp4
from flydsl.kernels.formats.preshuffled import BAND, HALF_GROUPS, PAIR, RUN_BYTES
from flydsl.kernels.routing.routes import MAX_BLOCK_SIZE, Routing, Sorting
from flydsl.kernels.routing.sorting import sort_routes

_KIMI_K3 = {"experts": 896, "topk": 16, "width": 3584, "inner": 384, "weights": "mxfp4", "dtype": "bfloat16"}
_MINIMAX = {"experts": 256, "topk": 8, "width": 3072, "inner": 768, "weights": "fp8", "dtype": "bfloat16"}
_DEEPSEEK_V4 = {"experts": 256, "topk": 6, "width": 4096, "inner": 512, "weights": "mxfp4"}
MODELS = {
    "kimi_k3": [(_KIMI_K3, [1 << power for power in range(15)])],
    "deepseek_v4": [({**_DEEPSEEK_V4, "dtype": dtype}, [1, 2, 4, 16, 64]) for dtype in ("float16", "bfloat16")],
    "minimax_m2.5": [(_MINIMAX, [4, *range(8, 129, 8), *range(144, 209, 8), 256, 512])],
}

_COLD_BYTES = 1 << 30  # of weights that the calls of one graph read between them, at least
_MAX_LAYERS = 16
_MAX_CALLS = 32
_EXPANDED_AT_ONCE = 1 << 25  # items of w1, by the reference
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _random_matrices(
    device: torch.device, form: str, experts: int, rows: int, depth: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Plain weights and their scales, of a size that keeps a product's values near 1."""
    if form == "mxfp4":
        values = torch.empty(experts, rows, depth // mxfp4.PER_BYTE, dtype=torch.uint8, device=device)
        codes = torch.empty(experts, rows, depth // mxfp4.GROUP, dtype=torch.uint8, device=device)
        return values.random_(), codes.random_(e8m0.BIAS - 9, e8m0.BIAS - 4)
    dtype = fly.properties(device).native_fp8 if form == "fp8" else torch.bfloat16
    deviation = 32 if form == "fp8" else depth**-0.5
    values = torch.empty(experts, rows, depth, dtype=dtype, device=device)
    for expert in values:  # all of them in f32 might not fit
        expert.copy_(torch.randn(rows, depth, device=device) * deviation)
    if form == "bf16":
        return values, None
    scales = torch.rand(experts, rows // fp8.BLOCK, depth // fp8.BLOCK, device=device) + 0.5
    return values, scales / deviation / depth**0.5


@functools.lru_cache(maxsize=1)
def _random_layers(device: torch.device, form: str, experts: int, width: int, inner: int) -> list[Experts]:
    """On a GPU, as many as it takes to be larger than any cache."""

    def random_layer() -> Experts:
        w1, w1_scale = _random_matrices(device, form, experts, 2 * inner, width)
        w2, w2_scale = _random_matrices(device, form, experts, width, inner)
        made = prepare_experts(w1, w2, w1_scale, w2_scale, inplace=True)
        return experts_of(Weights(made.w1, made.w2, made.w1_scale, made.w2_scale), SiLU())

    first = random_layer()
    count = 1
    if device.type == "cuda":
        count = min(fly.cdiv(_COLD_BYTES // 2, first.gate_up.weights.nbytes), _MAX_LAYERS)
    return [first, *(random_layer() for _ in range(count - 1))]


def example(
    device: torch.device,
    tokens: int,
    *,
    experts: int,
    topk: int,
    width: int,
    inner: int,
    weights: Literal["mxfp4", "fp8", "bf16"],
    dtype: Literal["bfloat16", "float16"],
    block_size: int | None = None,
) -> list[tuple[Any, ...]]:
    """Calls with even routing, each to other experts. With a `block_size`, the caller has sorted the routes."""
    if not 0 < topk <= experts:
        raise ValueError(f"topk must be from 1 to experts, got {topk} of {experts}")
    if block_size is not None and not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, got {block_size}")
    layers = _random_layers(device, weights, experts, width, inner)
    count = 2
    if device.type == "cuda":
        expert_bytes = layers[0].gate_up.weights[0].nbytes + layers[0].down.weights[0].nbytes
        call_bytes = min(tokens * topk, experts) * expert_bytes
        count = min(max(fly.cdiv(2 * _COLD_BYTES, call_bytes), 2), _MAX_CALLS)

    calls = []
    for index in range(count):
        x = torch.randn(tokens, width, device=device).to(getattr(torch, dtype))
        ids = torch.multinomial(torch.ones(tokens, experts, device=device), topk).int()
        routing = Routing(torch.rand(tokens, topk, device=device), ids)
        sorting = None if block_size is None else sort_routes(routing, experts, block_size)
        calls.append((x, layers[index % len(layers)], routing, torch.empty_like(x), sorting))
    return calls


def _out_of_layout_w(raw: torch.Tensor) -> torch.Tensor:
    experts, rows, _ = raw.shape
    runs = raw.view(experts, rows // BAND, -1, BAND, RUN_BYTES)
    return runs.transpose(2, 3).reshape(experts, rows, -1)


def _out_of_layout_s(raw: torch.Tensor) -> torch.Tensor:
    experts, rows, _ = raw.shape
    patches = raw.view(experts, rows // PAIR, -1, HALF_GROUPS, BAND, 2, 2)
    # From pair, patch, group, row, half, band to pair, band, row, patch, half, group.
    return patches.permute(0, 1, 6, 4, 2, 5, 3).reshape(experts, rows, -1)


def _plain(projection: Projection[torch.Tensor], chosen: torch.Tensor) -> torch.Tensor:
    """Some experts' matrices, in f32."""
    matrices, weights, scales, _ = projection
    count = len(chosen)
    rows = weights.shape[1]
    raw = _out_of_layout_w(weights.view(torch.uint8)[chosen])
    if scales is None:
        return raw.view(torch.bfloat16).float()
    if matrices.dtype is fly.f4e2m1:
        nibbles = torch.stack([raw & 15, raw >> 4], -1).int()
        values = torch.tensor(_FP4_VALUES, device=raw.device)[nibbles].view(count, rows, -1, mxfp4.GROUP)
        codes = _out_of_layout_s(scales.view(torch.uint8)[chosen])[..., : matrices.depth // mxfp4.GROUP]
        factors = (codes.float() - e8m0.BIAS).exp2()[..., None]
    else:
        values = raw.view(weights.dtype).float().view(count, rows // fp8.BLOCK, fp8.BLOCK, -1, fp8.BLOCK)
        factors = scales[chosen].float()[:, :, None, :, None]
    return (values * factors).view(count, rows, matrices.depth)


def _as_multiplied(x: torch.Tensor, experts: Experts) -> torch.Tensor:
    """In f32, but for FP8 experts by way of FP8."""
    if experts.format != "fp8":
        return x.float()
    dtype = experts.gate_up.weights.dtype
    blocks = x.float().view(*x.shape[:-1], -1, fp8.BLOCK)
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (largest.double() / torch.finfo(dtype).max).float().clamp(min=1e-30)
    return ((blocks / scales).to(dtype).float() * scales).view(x.shape)


def reference(x: torch.Tensor, experts: Experts, routing: Routing, out: torch.Tensor, sorting: Sorting | None) -> None:
    """For the calls that `example` makes. It takes a few experts at a time, each on the tokens that chose it."""
    by_expert = torch.zeros(experts.number, len(x), device=x.device)  # each token's weight, or 0
    by_expert.scatter_(0, routing.ids.T.long(), routing.weights.T)
    used = by_expert.any(1).nonzero().flatten()
    most_tokens = int(by_expert.count_nonzero(1).max())
    experts_at_once = max(_EXPANDED_AT_ONCE // experts.gate_up.weights[0].numel(), 1)

    inputs = _as_multiplied(x, experts)
    total = torch.zeros(x.shape, device=x.device)
    for chosen in torch.split(used, experts_at_once):
        route_weights, tokens = by_expert[chosen].topk(most_tokens)
        gate, up = (inputs[tokens] @ _plain(experts.gate_up, chosen).mT).chunk(2, -1)
        hidden = _as_multiplied((gate * gate.sigmoid() * up).to(x.dtype), experts)
        results = hidden @ _plain(experts.down, chosen).mT * route_weights[..., None]
        total.index_add_(0, tokens.flatten(), results.flatten(0, 1))
    out.copy_(total)
