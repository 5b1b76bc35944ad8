"""x·Wᵀ for a model's own weights, which no kernel writes, and which are therefore read early."""

from __future__ import annotations

from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.dense import linear
from flydsl.kernels.dense.linear import Tiling, random_bf16

# The widths and the columns of one rank in eight.
_KIMI_K3 = (7168, 6288), (1536, 7168), (7168, 3648), (1536, 2304), (7168, 20480)


def _key(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> dict[str, Any]:
    return {"tokens": x.shape[0], "width": x.shape[1], "columns": weight.shape[0]}


def _reference(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, releases_early: bool) -> None:
    out.copy_(x.float() @ weight.float().T)


def _example(device: torch.device, tokens: int, *, width: int, columns: int) -> list[Any]:
    x = random_bf16(device, tokens, width)
    out = random_bf16(device, tokens, columns)
    copies = linear.cold_copies(2 * width * columns)
    return [(x, random_bf16(device, columns, width) / width**0.5, out, False) for _ in range(copies)]


@fly.autotune(
    "flydsl::projection",
    stages={"tiling": linear.TILINGS},
    key=_key,
    heuristic=lambda name, call: linear.for_a_chain(call, call.columns),
    reference=_reference,
    outputs=("out",),
    example=_example,
    models={"kimi_k3": [({"width": width, "columns": columns}, (1, 4, 16)) for width, columns in _KIMI_K3]},
    tune_on_first_call=False,
    monotonic=True,
)
def _run(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, releases_early: bool, *, tiling: Tiling) -> None:
    linear.launch(
        linear.project, tiling, x, weight, out, *linear.PRODUCT_ALONE, early=True, releases_early=releases_early
    )


@fly.op(
    "flydsl::projection",
    "(x: bf16[M, D], weight: bf16[N, D], mut out: bf16|f32[M, N], releases_early: bool) -> ()",
    replayed=True,
)
def _op(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, releases_early: bool) -> None:
    if out.numel():
        _run(x, weight, out, releases_early)


def project(
    x: torch.Tensor, weight: torch.Tensor, *, dtype: torch.dtype = torch.bfloat16, releases_early: bool = False
) -> torch.Tensor:
    """With `releases_early`, the next kernel must read nothing early that the previous one writes."""
    out = x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
    _op(x, weight, out, releases_early)
    return out
