"""All that a latent mixture-of-experts layer computes from its input before routing, in two launches.

The shared experts' gate and up projections, the down projection and the router read the same input, so their weights
are stacked into one matrix: the router's alone would occupy a tenth of a large GPU.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.dense import linear
from flydsl.kernels.dense.linear import Product, Tiling


def stack_weights(gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    """Gate and up rows alternate, so that any tile has both halves of its activations."""
    return torch.cat([torch.stack([gate, up], 1).flatten(0, 1), down, router])


@fly.kernel(dependent_launch=True)
def fan_out(
    x: fly.Tensor,
    stacked: fly.Tensor,
    hidden: fly.Tensor,
    latent: fly.Tensor,
    logits: fly.Tensor,
    activation: fly.Constexpr[SiTU],
    product: fly.Constexpr[Product],
) -> None:
    """A tile may straddle two outputs. Each keeps the columns that fall within its bounds."""
    fly.release_dependents()
    tiling = product.tiling
    token, column = linear.own_tile(product)
    if token >= x.shape[0]:
        return
    tokens = token + fly.arange(tiling.tokens)[:, None]
    columns = column + fly.arange(tiling.columns)
    total = linear.multiply(x, stacked, tokens, columns, product)
    gated = 2 * hidden.shape[1]
    if column < gated:
        gate, up = total.reshape(tiling.tokens, -1, 2).permute(2, 0, 1)
        hidden[tokens, column // 2 + fly.arange(tiling.columns // 2)] = activation(gate, up).to(hidden.dtype)
    latent[tokens, columns - gated] = total.to(latent.dtype)
    if column + tiling.columns > gated + latent.shape[1]:
        logits[tokens, columns - gated - latent.shape[1]] = total


def _key(x: torch.Tensor, stacked: Any, down: Any, _: Any, shared: Any, latent: Any, logits: Any) -> dict[str, Any]:
    sizes = {"width": x.shape[1], "inner": down.shape[1], "latent": latent.shape[1], "experts": logits.shape[1]}
    return {"tokens": len(x), **sizes}


def _reference(
    x: torch.Tensor, stacked: Any, down: Any, activation: SiTU, shared: Any, latent: Any, logits: Any
) -> None:
    gated, *others = (x.float() @ stacked.float().T).split([2 * down.shape[1], latent.shape[1], logits.shape[1]], 1)
    gate = gated[:, ::2]
    up = gated[:, 1::2]
    beta = activation.beta
    linear_beta = activation.linear_beta
    hidden = beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    for out, value in zip((shared, latent, logits), (hidden @ down.float().T, *others)):
        out.copy_(value)


def _example(device: torch.device, tokens: int, *, width: int, inner: int, latent: int, experts: int) -> list[Any]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    x = random(tokens, width)
    rows = 2 * inner + latent + experts
    outputs = random(tokens, width), random(tokens, latent), random(tokens, experts).float()
    return [
        (x, random(rows, width) / width**0.5, random(width, inner) / inner**0.5, SiTU(), *outputs)
        for _ in range(linear.cold_copies(2 * width * (rows + inner)))
    ]


@fly.autotune(
    "flydsl::layer_inputs",
    stages={"first": linear.TILINGS, "second": linear.TILINGS},
    key=_key,
    reference=_reference,
    outputs=("shared", "latent", "logits"),
    example=_example,
    models={"kimi_k3": [({"width": 7168, "inner": 768, "latent": 3584, "experts": 896}, (1, 2, 4, 8, 16))]},
    table=Path(__file__).parents[1] / "tables" / "layer_inputs.csv",
    tune_on_first_call=False,
)
def _run(
    x: torch.Tensor,
    stacked: torch.Tensor,
    down: torch.Tensor,
    activation: SiTU,
    shared: torch.Tensor,
    latent: torch.Tensor,
    logits: torch.Tensor,
    *,
    first: Tiling,
    second: Tiling,
) -> None:
    # The weights are the layer's own, which no kernel writes, so both launches read them early.
    hidden = x.new_empty(len(x), down.shape[1])
    linear.launch(fan_out, first, x, stacked, hidden, latent, logits, activation, early=True)
    linear.launch(linear.project, second, hidden, down, shared, None, None, None, 0.0, early=True)


@fly.op(
    "flydsl::layer_inputs",
    """(hidden_states: bf16[M, H], stacked: bf16[2 * S + width + experts, H], shared_down: bf16[H, S], width: int,
        experts: int, beta: float, linear_beta: float)
        -> (sums: bf16[M, width + H], latent: bf16[M, width], logits: f32[M, experts])""",
)
def layer_inputs(
    hidden_states: torch.Tensor,
    stacked: torch.Tensor,
    shared_down: torch.Tensor,
    width: int,
    experts: int,
    beta: float,
    linear_beta: float,
    sums: torch.Tensor,
    latent: torch.Tensor,
    logits: torch.Tensor,
) -> None:
    """`sums` gets the shared experts' output after `width` unwritten columns, which are for the routed experts'."""
    if len(hidden_states):
        _run(hidden_states, stacked, shared_down, SiTU(beta, linear_beta), sums[:, width:], latent, logits)
