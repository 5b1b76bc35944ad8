"""What the tuner needs for `fused_moe`: random layers to time it on, and a reference in torch to check it against."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import torch

import flydsl as fly
from flydsl.kernels.activations import SiLU
from flydsl.kernels.experts.batches import Batches
from flydsl.kernels.experts.prepared import prepare_experts
from flydsl.kernels.experts.projections import Experts, Weights, experts_of
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.formats import fp8, repacking
from flydsl.kernels.formats.catalogue import FORMATS, FormatName
from flydsl.kernels.formats.checkpoints import QuantizedWeights
from flydsl.kernels.formats.dequantizing import dequantized
from flydsl.kernels.formats.matrices import Projection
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
_INT4_GROUP = 128


def _random_matrices(device: torch.device, form: str, experts: int, rows: int, depth: int) -> list[torch.Tensor | None]:
    """Plain weights and their scales, of a size that keeps a product's values near 1."""

    def scales_near(size: float, *shape: int) -> torch.Tensor:
        return (torch.rand(experts, *shape, device=device) + 0.5) * size / math.sqrt(depth)

    if FORMATS[form].bits == 4:
        values = torch.empty(experts, rows, depth // 2, dtype=torch.uint8, device=device).random_()
        if form == "int4":
            group = math.gcd(depth, _INT4_GROUP)
            return [values, scales_near(1 / 4, rows, depth // group).half()]
        dtype = FORMATS[form].scale_types[0]
        return [values, scales_near(1 / 2, rows, depth // (FORMATS[form].group or depth)).to(dtype)]
    dtype = fly.properties(device).native_fp8 if form == "fp8" else FORMATS[form].types[0]
    deviation = 32 if form == "fp8" else depth**-0.5
    values = torch.empty(experts, rows, depth, dtype=dtype, device=device)
    for expert in values:  # all of them in f32 might not fit
        expert.copy_(torch.randn(rows, depth, device=device) * deviation)
    if form != "fp8":
        return [values, None]
    return [values, scales_near(1 / deviation, fly.cdiv(rows, fp8.BLOCK), fly.cdiv(depth, fp8.BLOCK))]


@functools.lru_cache(maxsize=1)
def _random_layers(device: torch.device, form: str, experts: int, width: int, inner: int, parts: int) -> list[Experts]:
    """On a GPU, as many as it takes to be larger than any cache."""

    def random_layer() -> Experts:
        w1, w1_scale = _random_matrices(device, form, experts, parts * inner, width)
        w2, w2_scale = _random_matrices(device, form, experts, width, inner)
        assert w1 is not None and w2 is not None
        made = prepare_experts(w1, w2, w1_scale, w2_scale, gated=parts == 2, inplace=True)
        return experts_of(Weights(made.w1, made.w2, made.w1_scale, made.w2_scale), SiLU(), made.layout)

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
    weights: FormatName,
    dtype: Literal["bfloat16", "float16"],
    block_size: int | None = None,
    parts: int | None = None,
    batch: int | None = None,
) -> list[tuple[Any, ...]]:
    """Calls with even routing, each to other experts.

    With a `block_size`, the caller has sorted the routes. With 1 for `parts`, the experts are not gated. With a
    `batch`, each expert has room for so many tokens, and gets an equal share of them all.
    """
    if not 0 < topk <= experts:
        raise ValueError(f"topk must be from 1 to experts, got {topk} of {experts}")
    if block_size is not None and not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, got {block_size}")
    if parts not in (None, 1):
        raise ValueError(f"parts must be 1, or be left out for gated experts, got {parts}")
    layers = _random_layers(device, weights, experts, width, inner, parts or 2)
    count = 2
    if device.type == "cuda":
        expert_bytes = layers[0].gate_up.weights[0].nbytes + layers[0].down.weights[0].nbytes
        call_bytes = min(tokens * topk, experts) * expert_bytes
        count = min(max(fly.cdiv(2 * _COLD_BYTES, call_bytes), 2), _MAX_CALLS)

    def call(layer: Experts) -> tuple[Any, ...]:
        rows = (tokens,) if batch is None else (experts, batch)
        x = torch.randn(*rows, width, device=device).to(getattr(torch, dtype))
        if batch is not None:
            each = min(fly.cdiv(tokens, experts), batch)
            return Tokens(x), layer, Batches(torch.full((experts,), each, device=device).int(), each), x.clone(), None
        ids = torch.multinomial(torch.ones(tokens, experts, device=device), topk).int()
        routing = Routing(torch.rand(tokens, topk, device=device), ids)
        sorting = None if block_size is None else sort_routes(routing, experts, block_size)
        return Tokens(x), layer, routing, torch.empty_like(x), sorting

    return [call(layers[index % len(layers)]) for index in range(count)]


def _plain(projection: Projection[torch.Tensor], chosen: torch.Tensor) -> torch.Tensor:
    """Some experts' matrices, in f32."""
    matrices, weights, scales, *_ = projection
    if scales is None:
        return weights[chosen].float()
    assert matrices.blocks
    values = weights.view(torch.uint8)[chosen].view(weights.dtype)
    factors = scales.view(torch.uint8)[chosen].view(scales.dtype).float()
    if not matrices.is_plain:
        values = repacking.unpack_weights(values, matrices.layout)
        factors = repacking.unpack_scales(factors, matrices.layout, matrices.depth // matrices.blocks.depth)
    return dequantized(QuantizedWeights(values, factors), matrices.format, matrices.parts)


def _as_multiplied(x: torch.Tensor, experts: Experts) -> torch.Tensor:
    """In f32, but for FP8 experts by way of FP8."""
    if experts.format != "fp8":
        return x.float()
    dtype = experts.gate_up.weights.dtype
    width = x.shape[-1]
    blocks = torch.nn.functional.pad(x.float(), (0, -width % fp8.BLOCK)).view(*x.shape[:-1], -1, fp8.BLOCK)
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (largest.double() / torch.finfo(dtype).max).float().clamp(min=1e-30)
    return ((blocks / scales).to(dtype).float() * scales).flatten(-2)[..., :width]


def _outputs(x: torch.Tensor, experts: Experts, chosen: torch.Tensor) -> torch.Tensor:
    """Of some experts, each on its own tokens of x [experts, tokens, width]."""
    gate, *up = (_as_multiplied(x, experts) @ _plain(experts.gate_up, chosen).mT).chunk(1 + experts.is_gated, -1)
    hidden = math.prod(up, start=gate * gate.sigmoid())
    return _as_multiplied(hidden.to(x.dtype), experts) @ _plain(experts.down, chosen).mT


def reference(
    x: Tokens, experts: Experts, routing: Routing | Batches, out: torch.Tensor, sorting: Sorting | None
) -> None:
    """For the calls that `example` makes. It takes a few experts at a time, each on the tokens that chose it."""
    experts_at_once = max(_EXPANDED_AT_ONCE // experts.gate_up.weights[0].numel(), 1)
    if isinstance(routing, Batches):
        for chosen in torch.split(torch.arange(experts.number, device=x.device), experts_at_once):
            out[chosen, : routing.expected] = _outputs(x.values[chosen, : routing.expected], experts, chosen).to(out)
        return

    by_expert = torch.zeros(experts.number, len(out), device=x.device)  # each token's weight, or 0
    by_expert.scatter_(0, routing.ids.T.long(), routing.weights.T)
    used = by_expert.any(1).nonzero().flatten()
    most_tokens = int(by_expert.count_nonzero(1).max())
    total = torch.zeros(out.shape, device=x.device)
    for chosen in torch.split(used, experts_at_once):
        route_weights, tokens = by_expert[chosen].topk(most_tokens)
        results = _outputs(x.values[tokens], experts, chosen) * route_weights[..., None]
        total.index_add_(0, tokens.flatten(), results.flatten(0, 1))
    out.copy_(total)
