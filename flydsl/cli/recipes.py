"""How `flydsl build` calls the shipped operators, as a server would.

A recipe takes its fields, prepares the weights on the meta device, and returns the call to make for each token count.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch

from flydsl import kernels
from flydsl.runtime import settings

Step = Callable[[int], object]
Half = Literal["bfloat16", "float16"]
Float = Literal["float32", "bfloat16", "float16"]
Index = Literal["int32", "int64"]

_ROUTERS = ("moe_route", "moe_route_sort")
_DEEPSEEK_EXPERTS = "fused_moe experts=256 topk=6 width=4096 inner=512 weights=mxfp4 limit=10.0"
MODELS = {
    "kimi_k3": [
        "kimi_k3_handoff",
        "kimi_k3_route_sort",
        *(f"{name} experts=896 topk=16 bias=bfloat16" for name in _ROUTERS),
        "fused_moe experts=896 topk=16 width=3584 inner=384 weights=mxfp4 activation=situ",
        "latent_projection width=3584 columns=7168",
    ],
    "minimax_m2.5": [
        *(f"{name} experts=256 topk=8 bias=float32" for name in _ROUTERS),
        "fused_moe experts=256 topk=8 width=3072 inner=768 weights=fp8",
    ],
    "deepseek_v4": [
        f"{_DEEPSEEK_EXPERTS} dtype=float16",
        "qnorm_rope_kv_insert heads=16 dtype=float16",
        *(f"sparse_mla_decode heads=16 dtype=float16 window=128 extra={extra}" for extra in (0, 32, 512, 2048)),
    ],
}


def empty(dtype: str, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def kimi_k3_route_sort(*, model_dim: int = 3584) -> Step:
    kernels.kimi_k3_b1_route_sort(empty("float32", 1, 896), empty("bfloat16", 896), model_dim=model_dim)
    return lambda tokens: None


def kimi_k3_handoff() -> Step:
    """Both modes and both reductions, with the weights quantised and shuffled in each documented way."""
    inputs = empty("bfloat16", 1, 3584), empty("float32", 1, 896), empty("bfloat16", 896)
    (w1, w1_scale), (w2, w2_scale) = (
        kernels.mxfp4_quantize(empty("bfloat16", 896, *shape)) for shape in ((768, 3584), (3584, 384))
    )
    kernels.prepare_experts(w1, w2, w1_scale, w2_scale)
    for scale in (w1_scale, w2_scale):
        kernels.e8m0_shuffle(scale.flatten(0, 1))
    for a8w4, reduction in itertools.product((False, True), ("ordered", "atomic")):
        with settings.overridden(AITER_SITUV2_A8W4=str(int(a8w4)), AITER_DISABLE="0"):
            weights = (
                kernels.shuffle_weight_a16w4(w1, 16, a8w4),
                kernels.shuffle_weight(w2),
                kernels.shuffle_scale_a16w4(w1_scale.flatten(0, 1), 896, a8w4),
                kernels.shuffle_scale_a16w4(w2_scale.flatten(0, 1), 896),
            )
            request = kernels.KimiK3MXFP4ExpertRequest(*inputs, *weights)
            kernels.kimi_k3_mxfp4_expert_handoff(request, reduction=reduction)
            routing = empty("float32", 1, 16), empty("int32", 1, 16)
            kernels.kimi_k3_mxfp4_expert_stages(inputs[0], *routing, *weights, reduction=reduction)
    return lambda tokens: None


def _checkpoint(weights: str, experts: int, rows: int, depth: int) -> tuple[torch.Tensor, Any]:
    if weights == "mxfp4":
        return empty("uint8", experts, rows, depth // 2), empty("uint8", experts, rows, depth // 32)
    if weights == "fp8":
        return empty("float8_e4m3fn", experts, rows, depth), empty("float32", experts, rows // 128, depth // 128)
    return empty("bfloat16", experts, rows, depth), None


def _prepared(weights: str, experts: int, width: int, inner: int, **options: Any) -> kernels.PreparedExperts:
    first = _checkpoint(weights, experts, 2 * inner, width)
    second = _checkpoint(weights, experts, width, inner)
    return kernels.prepare_experts(first[0], second[0], first[1], second[1], **options)


def fused_moe(
    *,
    experts: int,
    topk: int,
    width: int,
    inner: int,
    weights: Literal["mxfp4", "fp8", "bf16"],
    dtype: Half = "bfloat16",
    activation: Literal["silu", "situ", "swiglu"] = "silu",
    limit: float | None = None,
    reduction: Literal["auto", "ordered", "atomic"] = "auto",
    ids: Index = "int32",
    all_experts: int | None = None,
) -> Step:
    """With `all_experts`, there is an `expert_map` of that length."""
    prepared = _prepared(weights, experts, width, inner)
    kind = {"silu": kernels.SiLU, "situ": kernels.SiTU, "swiglu": kernels.SwiGLU}[activation]
    options = {"activation": kind() if limit is None else kind(limit=limit), "reduction": reduction}
    options["expert_map"] = None if all_experts is None else empty("int32", all_experts)
    return lambda n: kernels.fused_moe(
        empty(dtype, n, width), prepared, empty("float32", n, topk), empty(ids, n, topk), **options
    )


def _router(operator: Callable[..., Any]) -> Callable[..., Step]:
    def recipe(
        *,
        experts: int,
        topk: int,
        dtype: Float = "float32",
        bias: Literal[None, "float32", "bfloat16", "float16"] = None,
        **options: Any,
    ) -> Step:
        offsets = None if bias is None else empty(bias, experts)
        return lambda n: operator(empty(dtype, n, experts), offsets, topk=topk, **options)

    return recipe


def moe_sorting(
    *, experts: int, topk: int, width: int, dtype: Float = "bfloat16", block_size: int = 32, ids: Index = "int32"
) -> Step:
    sizes = experts, width, getattr(torch, dtype), block_size
    return lambda n: kernels.moe_sorting(empty(ids, n, topk), empty("float32", n, topk), *sizes)


def latent_projection(*, width: int, columns: int, dtype: Half = "bfloat16", norm: bool = True) -> Step:
    weight = empty(dtype, columns, width)
    options: dict[str, Any] = {"norm_weight": empty(dtype, width), "eps": 1e-5} if norm else {}
    return lambda n: kernels.kimi3_latent_projection_add3(
        empty(dtype, n, width), weight, empty(dtype, n, columns), empty(dtype, n, columns), **options
    )


def kimi_k3_layer(*, ranks: int) -> Step:
    """One rank of a tensor-parallel layer, which launches what a layer with that share of the widths does."""
    whole = kernels.KimiK3MoEConfig()
    inner = whole.intermediate_dim // ranks
    shared = whole.shared_intermediate_dim // ranks
    config = kernels.KimiK3MoEConfig(intermediate_dim=inner, shared_intermediate_dim=shared)
    _prepared("mxfp4", config.num_experts, config.latent_dim, inner)
    layer = kernels.KimiK3MoE(config, device="meta")
    return lambda n: layer(empty("bfloat16", n, config.hidden_dim), empty("bfloat16", n, config.hidden_dim))


def _caches(block_size: int) -> list[torch.Tensor]:
    """Under 2 GB and over, since a server sizes its cache by the memory that is free."""
    return [empty("uint8", blocks, block_size, 584) for blocks in (16, 1 << 22)]


def qnorm_rope_kv_insert(*, heads: int, dtype: Half, block_size: int = 64, ids: Index = "int64") -> Step:
    def step(n: int) -> None:
        for cache in _caches(block_size):
            rest = empty(ids, n), empty(ids, n), empty("float32", 4096, 64), 1e-6, block_size
            kernels.qnorm_rope_kv_insert(empty(dtype, n, heads, 512), empty(dtype, n, 512), cache, *rest)

    return step


def sparse_mla_decode(
    *, heads: int, dtype: Half, window: int, extra: int = 0, block_size: int = 64, extra_block_size: int = 64
) -> Step:
    def step(n: int) -> None:
        for main, other in zip(_caches(block_size), _caches(extra_block_size)):
            q = empty(dtype, n, heads, 512)
            out = empty(dtype, n, heads, 512)
            sink = empty("float32", heads)
            more = [other, empty("int32", n, extra), empty("int32", n)] if extra else []
            kernels.sparse_mla_decode(q, main, empty("int32", n, window), empty("int32", n), 1.0, sink, out, *more)

    return step


RECIPES: dict[str, Callable[..., Step]] = {
    "kimi_k3_handoff": kimi_k3_handoff,
    "kimi_k3_route_sort": kimi_k3_route_sort,
    "kimi_k3_layer": kimi_k3_layer,
    "fused_moe": fused_moe,
    "moe_route": _router(kernels.moe_route),
    "moe_route_sort": _router(kernels.moe_route_sort),
    "moe_sorting": moe_sorting,
    "latent_projection": latent_projection,
    "qnorm_rope_kv_insert": qnorm_rope_kv_insert,
    "sparse_mla_decode": sparse_mla_decode,
}
