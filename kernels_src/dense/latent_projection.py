"""The tail of a latent mixture-of-experts layer: prefix + RMSNorm(x)·Wᵀ + shared. See `docs/layer.md`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.dense import linear
from flydsl.kernels.dense.linear import Tiling, random_bf16
from flydsl.kernels.norms import rms_normalised

_MAX_NORM_WIDTH = 1 << 16
_MAX_FUSED_WIDTH = 8192
_MAX_FUSED_TOKENS = 16
_USUALLY_FUSED_TOKENS = 2


class _Solution(NamedTuple):
    """A way to force a path."""

    path: str | None
    least_tokens: int = 0
    most_tokens: float = math.inf
    targets: str = ""  # how their names start

    def rows(self) -> str:
        """The token counts that it takes, in words."""
        if self.least_tokens < self.most_tokens:
            return f"at most {self.most_tokens} rows"
        return "1 row" if self.most_tokens == 1 else f"{self.most_tokens} rows"


# The last three are tokenspeed's, and keep its limits.
_SOLUTIONS = {
    "auto": _Solution(None),
    "composed": _Solution("composed"),
    "fused": _Solution("fused", 0, _MAX_FUSED_TOKENS),
    "rowcta_gemv": _Solution("fused", 1, 1),
    "skinny_add3": _Solution("fused", 0, _MAX_FUSED_TOKENS, "sm_"),
    "gluon_mfma_add3": _Solution("fused", 16, 16, "gfx950"),
}


class _Operands(NamedTuple):
    """All but x."""

    weight: torch.Tensor
    prefix: torch.Tensor
    shared: torch.Tensor
    gamma: torch.Tensor | None  # the norm's weight, if there is a norm
    eps: float
    early: bool = False  # the weights are a model's own, which no kernel writes


@fly.kernel(threads=256, dependent_launch=True)
def normalise(
    x: fly.Tensor, gamma: fly.Tensor, eps: float, out: fly.Tensor, width: fly.Constexpr[int], early: fly.Constexpr[bool]
) -> None:
    if early:
        fly.release_dependents(before_wait=True)
    token = fly.block_id(0)
    depth = fly.arange(width)
    factors = fly.load(gamma, depth, early=early)
    values = x[token, depth]
    fly.release_dependents()
    if token < x.shape[0]:  # always: with no branch, ptxas moves the release to after the loads have arrived
        out[token, depth] = rms_normalised(values, factors, eps).to(out.dtype)


def _refuse_fused(call: fly.Call) -> str | None:
    if call.norm == "false":  # as a key spells it
        return "there is no norm to fuse"
    if call.tokens > _MAX_FUSED_TOKENS or call.width > _MAX_FUSED_WIDTH:
        return f"every block repeats the norm, so it is for up to {_MAX_FUSED_TOKENS} rows of {_MAX_FUSED_WIDTH}"
    return None


def _only_for(path: str, variant: fly.Variant) -> fly.Variant:
    def refuse(call: fly.Call) -> str | None:
        if call.path != path:
            return f"it is for the {path} path"
        return variant.refuse(call) if variant.refuse else None

    return fly.Variant(variant.name, variant.value, refuse=refuse)


_FUSED_TILINGS = [
    linear.variant(Tiling(1, 32, 512, 3, 256), 1, 1),
    linear.variant(Tiling(1, 56, 512, 3, 256), 1, 1),
    linear.variant(Tiling(2, 32, 512, 3, 256), 1, 2),
    linear.variant(Tiling(2, 56, 512, 3, 256), 1, 2),
    linear.variant(Tiling(4, 32, 512, 3, 256), 3, 4),
    linear.variant(Tiling(8, 64, 256, 5, 256), 5, 8),
    linear.variant(Tiling(16, 64, 128, 5, 256), 9, 16),
    linear.variant(Tiling(2, 32, 128, 4, 256), 1, 2),
    linear.variant(Tiling(16, 32, 128, 3, 256), 3, 16),
]


_VARIANTS: dict[str, list[Any]] = {
    "path": [fly.Variant("fused", "fused", refuse=_refuse_fused, fast_path="fused_latent"), "composed"],
    "tiling": [
        *(_only_for("fused", variant) for variant in _FUSED_TILINGS),
        *(_only_for("composed", variant) for variant in linear.TILINGS),
    ],
}


def _heuristic(name: str, call: fly.Call) -> str | None:
    if name == "tiling":
        return None  # the first that is admitted
    has_cheap_launches = "dependent_launch" in fly.properties(call.target).features
    return "fused" if call.tokens <= _USUALLY_FUSED_TOKENS and not has_cheap_launches else "composed"


def _key(x: torch.Tensor, operands: _Operands, out: torch.Tensor) -> dict[str, Any]:
    tokens, width = x.shape
    return {"tokens": tokens, "width": width, "columns": out.shape[1], "norm": operands.gamma is not None}


def _reference(x: torch.Tensor, operands: _Operands, out: torch.Tensor) -> None:
    weight, prefix, shared, gamma, eps, _ = operands
    if gamma is not None:
        mean_square = x.float().square().mean(1, keepdim=True)
        x = (x.float() * (mean_square + eps).rsqrt() * gamma).to(x.dtype)
    out.copy_(x.float() @ weight.float().T + prefix + shared)


def _example(device: torch.device, tokens: int, *, width: int, columns: int, norm: str = "true") -> list[Any]:
    x = random_bf16(device, tokens, width)
    gamma = None if norm == "false" else random_bf16(device, width)
    prefix = random_bf16(device, tokens, columns)
    shared = random_bf16(device, tokens, columns)
    out = random_bf16(device, tokens, columns)
    calls = []
    for _ in range(linear.cold_copies(2 * width * columns)):
        weight = random_bf16(device, columns, width) / width**0.5
        calls.append((x, _Operands(weight, prefix, shared, gamma, eps=1e-5), out))
    return calls


@fly.autotune(
    "flydsl::latent_projection",
    stages=_VARIANTS,
    key=_key,
    heuristic=_heuristic,
    reference=_reference,
    outputs=("out",),
    example=_example,
    models={"kimi_k3": [({"width": 3584, "columns": 7168, "norm": True}, (1, 2, 4, 8, 16, 64))]},
    table=Path(__file__).parents[1] / "tables" / "latent_projection.csv",
    tune_on_first_call=False,
    monotonic=True,
)
def _run(x: torch.Tensor, operands: _Operands, out: torch.Tensor, *, path: str, tiling: Tiling) -> None:
    weight, prefix, shared, gamma, eps, early = operands
    if path == "fused" or gamma is None:
        linear.launch(linear.project, tiling, x, weight, out, prefix, shared, gamma, eps, early=early)
        return
    tokens, width = x.shape
    normalised = x.new_empty(x.shape)
    normalise[tokens](x, gamma, eps, normalised, width, early)
    # Unless nothing writes the weights, the norm has waited for whatever did. So the product may read them early.
    linear.launch(linear.project, tiling, normalised, weight, out, prefix, shared, *linear.NO_NORM, early=True)


def _forced_path(name: str, tokens: int, device: torch.device) -> str | None:
    if name not in _SOLUTIONS:
        raise ValueError(f"solution must be one of {', '.join(map(repr, _SOLUTIONS))}, got {name!r}")
    solution = _SOLUTIONS[name]
    if not solution.least_tokens <= tokens <= solution.most_tokens:
        raise ValueError(f"solution {name!r} takes {solution.rows()}, got {tokens}")
    if solution.targets:
        target = fly.target_of(device)
        if not target.startswith(solution.targets):
            raise ValueError(f"solution {name!r} is not for {target}: 'fused' is the same kernel on any target")
    return solution.path


@fly.op(
    "flydsl::latent_projection",
    """(hidden_states: bf16|f16[M, D], weight: hidden_states.dtype[N, D], prefix: hidden_states.dtype[M, N],
        shared_output: hidden_states.dtype[M, N], norm_weight: hidden_states.dtype[D]?, eps: float, solution: str,
        early: bool = False) -> (out: hidden_states.dtype[M, N])""",
    replayed=True,
)
def latent_projection_op(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    prefix: torch.Tensor,
    shared_output: torch.Tensor,
    norm_weight: torch.Tensor | None,
    eps: float,
    solution: str,
    early: bool,
    out: torch.Tensor,
) -> None:
    tokens, width = hidden_states.shape
    path = _forced_path(solution, tokens, out.device)
    if not width or (norm_weight is not None and width > _MAX_NORM_WIDTH):
        raise ValueError(f"hidden_states must have 1 or more columns, or with a norm 1 to {_MAX_NORM_WIDTH}: {width}")
    if norm_weight is None:  # then either path is the projection's one kernel
        path = None
    if out.numel():
        _run(hidden_states, _Operands(weight, prefix, shared_output, norm_weight, eps, early), out, path=path)


def _check(name: str, tensor: torch.Tensor, like: torch.Tensor, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} must be {like.dtype} on {like.device}, like hidden_states, got {tensor.dtype} on {tensor.device}"
        )
    needs_dense_rows = name != "weight" and shape[-1] > 1 and tensor.numel() > 0
    if needs_dense_rows and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must have an inner stride of 1, got strides {tensor.stride()}")


@fly.replayed
def kimi3_latent_projection_add3(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    prefix: torch.Tensor,
    shared_output: torch.Tensor,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float | None = None,
    solution: str = "auto",
) -> torch.Tensor:
    """`prefix + RMSNorm(hidden_states) @ weight.T + shared_output`, for [M, D], [N, D] and two of [M, N].

    The norm is left out if there is no `norm_weight`. `solution` is "auto", or forces the "fused" or "composed" path.
    """
    for name, tensor in (("hidden_states", hidden_states), ("weight", weight)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.ndim != 2:
            raise ValueError(f"{name} must be a matrix, got shape {list(tensor.shape)}")
    tokens, width = hidden_states.shape
    columns = weight.shape[0]
    _check("weight", weight, hidden_states, (columns, width))
    _check("prefix", prefix, hidden_states, (tokens, columns))
    _check("shared_output", shared_output, hidden_states, (tokens, columns))
    if norm_weight is not None:
        _check("norm_weight", norm_weight, hidden_states, (width,))
        if isinstance(eps, bool) or not isinstance(eps, (int, float)) or not 0 < eps < math.inf:
            raise ValueError(f"with norm_weight, eps must be a positive number, got {eps!r}")
    elif eps is not None:
        raise ValueError("eps belongs to the norm, but norm_weight was not given")
    with torch.no_grad():  # weights are usually parameters, and the op has no gradient
        out: torch.Tensor = latent_projection_op(
            hidden_states, weight, prefix, shared_output, norm_weight, eps or 0.0, solution
        )
    return out
