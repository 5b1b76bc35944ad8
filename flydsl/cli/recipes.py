"""How `flydsl build` calls the shipped operators, as a server would.

A recipe takes its fields, prepares the weights on the meta device, and returns the call to make for each token count.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

import flydsl as fly
from flydsl import kernels
from flydsl.runtime import settings

Step = Callable[[int], object]
Half = Literal["bfloat16", "float16"]
Float = Literal["float32", "bfloat16", "float16"]
Index = Literal["int32", "int64"]
Format = Literal["mxfp4", "nvfp4", "int4", "fp8", "bf16", "f16"]
Config = TypeVar("Config", kernels.KimiK3MoEConfig, kernels.KimiK3Config)

_HALVES = {"bf16": "bfloat16", "f16": "float16"}

# Kimi-K3's sizes, on one of eight ranks.
_K3_EXPERTS = 896
_K3_TOPK = 16
_K3_WIDTH = 3584
_K3_INNER = 384
_MLA_ROW = 576
# DeepSeek-V4's.
_HEAD_DIM = 512
_ROPE_DIM = 64
_CACHE_ROW_BYTES = 584
# The elements that share a scale.
_FP4_SCALES = {"mxfp4": ("uint8", 32), "nvfp4": ("float8_e4m3fn", 16)}  # and their type
_FP8_BLOCK = 128
_SHUFFLE_LANES = 16
_POOL_SIZES = 16, 1 << 22  # under 2 GB and over, since a server sizes its caches by the memory that is free
_TABLE_PAGES = 1023  # odd, so that the entries serve a block table of any width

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


def kimi_k3_route_sort(*, model_dim: int = _K3_WIDTH) -> Step:
    logits = empty("float32", 1, _K3_EXPERTS)
    bias = empty("bfloat16", _K3_EXPERTS)
    kernels.kimi_k3_b1_route_sort(logits, bias, model_dim=model_dim)
    return lambda tokens: None


def kimi_k3_handoff() -> Step:
    """Both modes and both reductions, with the weights quantised and shuffled in each documented way."""
    x = empty("bfloat16", 1, _K3_WIDTH)
    logits = empty("float32", 1, _K3_EXPERTS)
    bias = empty("bfloat16", _K3_EXPERTS)
    w1, w1_scale = kernels.mxfp4_quantize(empty("bfloat16", _K3_EXPERTS, 2 * _K3_INNER, _K3_WIDTH))
    w2, w2_scale = kernels.mxfp4_quantize(empty("bfloat16", _K3_EXPERTS, _K3_WIDTH, _K3_INNER))
    for scale in (w1_scale, w2_scale):
        kernels.e8m0_shuffle(scale.flatten(0, 1))
    for a8w4, reduction in itertools.product((False, True), ("ordered", "atomic")):
        with settings.overridden(AITER_SITUV2_A8W4="1" if a8w4 else "0", AITER_DISABLE="0"):
            weights = (
                kernels.shuffle_weight_a16w4(w1, _SHUFFLE_LANES, a8w4),
                kernels.shuffle_weight(w2),
                kernels.shuffle_scale_a16w4(w1_scale.flatten(0, 1), _K3_EXPERTS, a8w4),
                kernels.shuffle_scale_a16w4(w2_scale.flatten(0, 1), _K3_EXPERTS),
            )
            request = kernels.KimiK3MXFP4ExpertRequest(x, logits, bias, *weights)
            kernels.kimi_k3_mxfp4_expert_handoff(request, reduction=reduction)
            topk_weights = empty("float32", 1, _K3_TOPK)
            topk_ids = empty("int32", 1, _K3_TOPK)
            kernels.kimi_k3_mxfp4_expert_stages(x, topk_weights, topk_ids, *weights, reduction=reduction)
    return lambda tokens: None


def _checkpoint(
    weights: Format, experts: int, parts: int, rows: int, depth: int, group: int
) -> dict[str, torch.Tensor]:
    """One projection's tensors, by the endings of their names."""
    if weights in _HALVES:
        return {"": empty(_HALVES[weights], experts, parts * rows, depth)}
    if weights == "fp8":
        scales = empty("float32", experts, parts * fly.cdiv(rows, _FP8_BLOCK), fly.cdiv(depth, _FP8_BLOCK))
        return {"": empty("float8_e4m3fn", experts, parts * rows, depth), "_scale": scales}
    scale_type, group = _FP4_SCALES.get(weights, ("float16", group))
    made = {
        "": empty("uint8", experts, parts * rows, depth // 2),
        "_scale": empty(scale_type, experts, parts * rows, fly.cdiv(depth, group)),
    }
    return made | {"_global_scale": empty("float32", experts, parts)} if weights == "nvfp4" else made


def fused_moe(
    *,
    experts: int,
    topk: int,
    width: int,
    inner: int,
    weights: Format,
    group: int = 128,
    gated: bool = True,
    dtype: Half = "bfloat16",
    activation: Literal["silu", "situ", "swiglu", "gelu", "gelu_tanh", "relu2"] = "silu",
    limit: float | None = None,
    reduction: Literal["auto", "ordered", "atomic", "none"] = "auto",
    ids: Index = "int32",
    all_experts: int | None = None,
) -> Step:
    """`group` is int4's. With `all_experts`, there is an `expert_map` of that length."""
    w1 = _checkpoint(weights, experts, 2 if gated else 1, inner, width, group)
    w2 = _checkpoint(weights, experts, 1, width, inner, group)
    tensors: dict[str, Any] = {
        name + ending: made[ending] for name, made in (("w1", w1), ("w2", w2)) for ending in made
    }
    prepared = kernels.prepare_experts(**tensors, gated=gated)
    kind = {"silu": kernels.SiLU, "situ": kernels.SiTU, "swiglu": kernels.SwiGLU}.get(activation)
    if kind is None and limit is not None:
        raise ValueError(f"the activation {activation} takes no limit")
    function = activation if kind is None else kind() if limit is None else kind(limit=limit)
    expert_map = None if all_experts is None else empty("int32", all_experts)

    def step(tokens: int) -> None:
        x = empty(dtype, tokens, width)
        routes = empty("float32", tokens, topk), empty(ids, tokens, topk)
        kernels.fused_moe(x, prepared, *routes, activation=function, reduction=reduction, expert_map=expert_map)

    return step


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
        return lambda tokens: operator(empty(dtype, tokens, experts), offsets, topk=topk, **options)

    return recipe


def moe_sorting(
    *, experts: int, topk: int, width: int, dtype: Float = "bfloat16", block_size: int = 32, ids: Index = "int32"
) -> Step:
    def step(tokens: int) -> None:
        topk_ids = empty(ids, tokens, topk)
        topk_weights = empty("float32", tokens, topk)
        kernels.moe_sorting(topk_ids, topk_weights, experts, width, getattr(torch, dtype), block_size)

    return step


def latent_projection(*, width: int, columns: int, dtype: Half = "bfloat16", norm: bool = True) -> Step:
    weight = empty(dtype, columns, width)
    options: dict[str, Any] = {"norm_weight": empty(dtype, width), "eps": 1e-5} if norm else {}

    def step(tokens: int) -> None:
        addends = empty(dtype, tokens, columns), empty(dtype, tokens, columns)
        kernels.kimi3_latent_projection_add3(empty(dtype, tokens, width), weight, *addends, **options)

    return step


def _one_rank(whole: Config, ranks: int, *divided: str) -> Config:
    """One rank of several launches what a whole model with its share of these sizes does."""
    for name in divided:
        if getattr(whole, name) % ranks:
            raise ValueError(f"{ranks} ranks cannot share {name}, which is {getattr(whole, name)}")
    return dataclasses.replace(whole, **{name: getattr(whole, name) // ranks for name in divided})


def _moe_config(ranks: int) -> kernels.KimiK3MoEConfig:
    return _one_rank(kernels.KimiK3MoEConfig(), ranks, "intermediate_dim", "shared_intermediate_dim")


def kimi_k3_layer(*, ranks: int) -> Step:
    config = _moe_config(ranks)
    layer = kernels.KimiK3MoE(config, device="meta")

    def step(tokens: int) -> None:
        layer(empty("bfloat16", tokens, config.hidden_dim), empty("bfloat16", tokens, config.hidden_dim))

    return step


def kimi_k3_decoder(*, ranks: int, page_size: int = 64, ids: Index = "int32") -> Step:
    """`ids` is the type of the slots, the block table and the lengths. The tokens are int64, as `argmax` gives them."""
    whole = kernels.KimiK3Config(moe=_moe_config(ranks))
    config = _one_rank(whole, ranks, "num_heads", "vocab_size", "dense_intermediate_dim")
    decoder = kernels.KimiK3Decoder(config, device="meta")
    pools = [decoder.new_caches(size, size, page_size) for size in _POOL_SIZES]

    def step(tokens: int) -> None:
        places = empty(ids, tokens), empty(ids, tokens, _TABLE_PAGES), empty(ids, tokens)
        for caches in pools:
            decoder(empty("int64", tokens), caches, *places)

    return step


def mla_decode(*, heads: int, dtype: Half = "bfloat16", page_size: int = 64, ids: Index = "int32") -> Step:
    scale = 1.0

    def step(tokens: int) -> None:
        q = empty(dtype, tokens, heads, _MLA_ROW)
        places = empty(ids, tokens, _TABLE_PAGES), empty(ids, tokens)
        for pages in _POOL_SIZES:
            kernels.mla_decode(q, empty(dtype, pages, page_size, _MLA_ROW), *places, scale)

    return step


def _caches(block_size: int) -> list[torch.Tensor]:
    return [empty("uint8", blocks, block_size, _CACHE_ROW_BYTES) for blocks in _POOL_SIZES]


def qnorm_rope_kv_insert(*, heads: int, dtype: Half, block_size: int = 64, ids: Index = "int64") -> Step:
    cos_sin = empty("float32", 4096, _ROPE_DIM)  # for any number of positions
    eps = 1e-6

    def step(tokens: int) -> None:
        q = empty(dtype, tokens, heads, _HEAD_DIM)
        kv = empty(dtype, tokens, _HEAD_DIM)
        slot_mapping = empty(ids, tokens)
        positions = empty(ids, tokens)
        for cache in _caches(block_size):
            kernels.qnorm_rope_kv_insert(q, kv, cache, slot_mapping, positions, cos_sin, eps, block_size)

    return step


def sparse_mla_decode(
    *, heads: int, dtype: Half, window: int, extra: int = 0, block_size: int = 64, extra_block_size: int = 64
) -> Step:
    sink = empty("float32", heads)
    scale = 1.0

    def step(tokens: int) -> None:
        q = empty(dtype, tokens, heads, _HEAD_DIM)
        out = torch.empty_like(q)
        for cache, extra_cache in zip(_caches(block_size), _caches(extra_block_size)):
            # Each is a cache, the rows of it that each token attends to, and how many those are.
            main = cache, empty("int32", tokens, window), empty("int32", tokens)
            more = [extra_cache, empty("int32", tokens, extra), empty("int32", tokens)] if extra else []
            kernels.sparse_mla_decode(q, *main, scale, sink, out, *more)

    return step


RECIPES: dict[str, Callable[..., Step]] = {
    "kimi_k3_handoff": kimi_k3_handoff,
    "kimi_k3_route_sort": kimi_k3_route_sort,
    "kimi_k3_layer": kimi_k3_layer,
    "kimi_k3_decoder": kimi_k3_decoder,
    "mla_decode": mla_decode,
    "fused_moe": fused_moe,
    "moe_route": _router(kernels.moe_route),
    "moe_route_sort": _router(kernels.moe_route_sort),
    "moe_sorting": moe_sorting,
    "latent_projection": latent_projection,
    "qnorm_rope_kv_insert": qnorm_rope_kv_insert,
    "sparse_mla_decode": sparse_mla_decode,
}
