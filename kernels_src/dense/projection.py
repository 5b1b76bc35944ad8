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


def _heuristic(name: str, call: fly.Call) -> str | None:
    """Narrow tiles, where wide ones would leave multiprocessors idle."""
    is_short = call.columns < 64 * 0.8 * fly.properties(call.target).multiprocessors
    return "8x32x256s5t128" if is_short else None


def _reference(x: torch.Tensor, weight: torch.Tensor, upcoming: torch.Tensor | None, out: torch.Tensor) -> None:
    out.copy_(x.float() @ weight.float().T)


def _example(device: torch.device, tokens: int, *, width: int, columns: int) -> list[Any]:
    x = random_bf16(device, tokens, width)
    out = random_bf16(device, tokens, columns)
    copies = linear.cold_copies(2 * width * columns)
    return [(x, random_bf16(device, columns, width) / width**0.5, None, out) for _ in range(copies)]


@fly.autotune(
    "flydsl::projection",
    stages={"tiling": linear.TILINGS},
    key=_key,
    heuristic=_heuristic,
    reference=_reference,
    outputs=("out",),
    example=_example,
    models={"kimi_k3": [({"width": width, "columns": columns}, (1, 4, 16)) for width, columns in _KIMI_K3]},
    tune_on_first_call=False,
    monotonic=True,
)
def _run(
    x: torch.Tensor, weight: torch.Tensor, upcoming: torch.Tensor | None, out: torch.Tensor, *, tiling: Tiling
) -> None:
    linear.launch(linear.project, tiling, x, weight, out, upcoming, *linear.PRODUCT_ALONE, early=True)


@fly.op(
    "flydsl::projection",
    "(x: bf16[M, D], weight: bf16[N, D], upcoming: any[R, C]?, mut out: bf16|f32[M, N]) -> ()",
    replayed=True,
)
def _op(x: torch.Tensor, weight: torch.Tensor, upcoming: torch.Tensor | None, out: torch.Tensor) -> None:
    if out.numel():
        _run(x, weight, upcoming, out)


def project(
    x: torch.Tensor, weight: torch.Tensor, upcoming: torch.Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """`upcoming` has the weights of the next product."""
    out = x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
    _op(x, weight, linear.head_start(upcoming), out)
    return out
