"""What the tuner needs for `fused_moe`: random layers to time it on, and a reference in torch to check it against."""

from __future__ import annotations

import functools
from typing import Any, Literal

import torch

import flydsl as fly
from flydsl.kernels.activations import Activation, SiLU
from flydsl.kernels.experts.prepared import prepare_experts
from flydsl.kernels.experts.projections import Stage, stages_of
from flydsl.kernels.routing.sorting import MAX_BLOCK_SIZE, sort_routes
from flydsl.kernels.targets import native_fp8

_KIMI_K3 = {"experts": 896, "topk": 16, "width": 3584, "inner": 384, "weights": "mxfp4", "dtype": "bfloat16"}
_MINIMAX = {"experts": 256, "topk": 8, "width": 3072, "inner": 768, "weights": "fp8", "dtype": "bfloat16"}
_DEEPSEEK_V4 = {"experts": 256, "topk": 6, "width": 4096, "inner": 512, "weights": "mxfp4"}
MODELS = {
    "kimi_k3": [(_KIMI_K3, [1 << power for power in range(15)])],
    "deepseek_v4": [({**_DEEPSEEK_V4, "dtype": dtype}, [1, 2, 4, 16, 64]) for dtype in ("float16", "bfloat16")],
    "minimax_m2.5": [(_MINIMAX, [4, *range(8, 129, 8), *range(144, 209, 8), 256, 512])],
}

_COLD_BYTES = 1 << 30  # of weights that the calls of one graph read between them, at least
_AT_ONCE = 1 << 25  # weights that the reference expands
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@functools.lru_cache(maxsize=1)
def _layers(device: torch.device, experts: int, width: int, inner: int, form: str) -> list[tuple[Stage, Stage]]:
    """As many as it takes to be larger than any cache."""

    def matrix(rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if form == "mxfp4":
            values, scales = (torch.empty(experts, rows, depth // n, dtype=torch.uint8, device=device) for n in (2, 32))
            return values.random_(), scales.random_(118, 123)
        dtype = native_fp8(device) if form == "fp8" else torch.bfloat16
        values = torch.empty(experts, rows, depth, dtype=dtype, device=device)
        unit = 32 if form == "fp8" else depth**-0.5
        for each in values:
            each.copy_(torch.randn(rows, depth, device=device) * unit)
        if form != "fp8":
            return values, None
        return values, (torch.rand(experts, rows // 128, depth // 128, device=device) + 0.5) / unit / depth**0.5

    layers: list[tuple[Stage, Stage]] = []
    while not layers or (
        device.type == "cuda" and len(layers) < min(_COLD_BYTES // 2 / layers[0][0].weights.nbytes, 16)
    ):
        w1, w1_scale = matrix(2 * inner, width)
        w2, w2_scale = matrix(width, inner)
        made = prepare_experts(w1, w2, w1_scale, w2_scale, inplace=True)
        layers.append(stages_of(made.w1, made.w2, made.w1_scale, made.w2_scale))
    return layers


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
    layers = _layers(device, experts, width, inner, weights)
    read = min(tokens * topk, experts) * sum(stage.weights[0].nbytes for stage in layers[0])
    calls = []
    for index in range(min(max(fly.cdiv(2 * _COLD_BYTES, read), 2), 32) if device.type == "cuda" else 2):
        x = torch.randn(tokens, width, device=device).to(getattr(torch, dtype))
        ids = torch.multinomial(torch.ones(tokens, experts, device=device), topk).int()
        shares = torch.rand(tokens, topk, device=device)
        sorting = None if block_size is None else (sort_routes(ids, shares, experts, block_size), block_size)
        routing = shares, ids, None, sorting
        calls.append((x, layers[index % len(layers)], *routing, SiLU(), torch.empty_like(x)))
    return calls


def _plain(stage: Stage, chosen: torch.Tensor) -> torch.Tensor:
    """Some experts' matrices, in f32 and out of layouts W and S."""
    count = len(chosen)
    rows = stage.weights.shape[1]
    depth = stage.matrices.depth
    raw = (
        stage.weights.view(torch.uint8)[chosen]
        .view(count, rows // 16, -1, 16, 16)
        .transpose(2, 3)
        .reshape(count, rows, -1)
    )
    if stage.scales is None:
        return raw.view(torch.bfloat16).float()
    if stage.matrices.dtype is not fly.f4e2m1:
        blocks = raw.view(stage.weights.dtype).float().view(count, rows // 128, 128, -1, 128)
        return (blocks * stage.scales[chosen].float()[:, :, None, :, None]).view(count, rows, depth)
    codes = stage.scales.view(torch.uint8)[chosen].view(count, rows // 32, -1, 4, 16, 2, 2).permute(0, 1, 6, 4, 2, 5, 3)
    scales = (codes.reshape(count, rows, -1)[..., : depth // 32].float() - 127).exp2()
    values = torch.tensor(_FP4, device=raw.device)[torch.stack([raw & 15, raw >> 4], -1).int()]
    return (values.view(count, rows, -1, 32) * scales[..., None]).view(count, rows, depth)


def _as_multiplied(x: torch.Tensor, stage: Stage) -> torch.Tensor:
    if stage.matrices.dtype.bits != 8:
        return x.float()
    blocks = x.float().view(*x.shape[:-1], -1, 128)
    dtype = stage.weights.dtype
    scales = (blocks.abs().amax(-1, keepdim=True).double() / torch.finfo(dtype).max).float().clamp(min=1e-30)
    return ((blocks / scales).to(dtype).float() * scales).view(x.shape)


def reference(
    x: torch.Tensor,
    stages: tuple[Stage, Stage],
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: None,
    sorting: object,
    activation: Activation,
    out: torch.Tensor,
) -> None:
    """For the calls that `example` makes. It takes a few experts at a time, each on the tokens that chose it."""
    first, second = stages
    total = torch.zeros(x.shape, device=x.device)
    shares = torch.zeros(first.matrices.experts, len(x), device=x.device).scatter_(0, topk_ids.T.long(), topk_weights.T)
    inputs = _as_multiplied(x, first)
    most = int(shares.count_nonzero(1).max())
    for chosen in torch.split(shares.any(1).nonzero().flatten(), max(_AT_ONCE // first.weights[0].numel(), 1)):
        share, tokens = shares[chosen].topk(most)
        gate, up = (inputs[tokens] @ _plain(first, chosen).mT).chunk(2, -1)
        hidden = _as_multiplied((gate * gate.sigmoid() * up).to(x.dtype), second)
        total.index_add_(0, tokens.flatten(), (hidden @ _plain(second, chosen).mT * share[..., None]).flatten(0, 1))
    out.copy_(total)
