"""All that a latent mixture-of-experts layer computes from its input before routing, in two launches.

The shared experts' gate and up projections, the projection down to the latent and the router read the same input, so
their weights are stacked into one matrix: the router's alone would occupy a tenth of a large GPU. The second launch is
the shared experts' down projection.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.dense import linear
from flydsl.kernels.dense.linear import Product, Tiling, random_bf16


class _Weights(NamedTuple):
    stacked: torch.Tensor
    shared_down: torch.Tensor


class _Outputs(NamedTuple):
    shared: torch.Tensor
    latent: torch.Tensor
    logits: torch.Tensor


def stack_weights(gate: torch.Tensor, up: torch.Tensor, latent: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    """Gate and up rows alternate, so that any tile has both halves of its activations."""
    gate_up = torch.stack([gate, up], 1).flatten(0, 1)
    return torch.cat([gate_up, latent, router])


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
    first_token, first_column = linear.own_corner(product)
    if first_token >= x.shape[0]:
        return
    tokens = first_token + fly.arange(tiling.tokens)[:, None]
    columns = first_column + fly.arange(tiling.columns)
    total = linear.multiply(x, stacked, tokens, columns, product)

    latent_start = 2 * hidden.shape[1]
    if first_column < latent_start:
        gate, up = total.reshape(tiling.tokens, -1, 2).permute(2, 0, 1)
        activations = activation(gate, up).to(hidden.dtype)
        hidden[tokens, first_column // 2 + fly.arange(tiling.columns // 2)] = activations
    latent[tokens, columns - latent_start] = total.to(latent.dtype)
    if first_column + tiling.columns > latent_start + latent.shape[1]:
        logits[tokens, columns - latent_start - latent.shape[1]] = total


def _key(x: torch.Tensor, weights: _Weights, activation: SiTU, out: _Outputs) -> dict[str, Any]:
    tokens, width = x.shape
    return {
        "tokens": tokens,
        "width": width,
        "inner": weights.shared_down.shape[1],
        "latent": out.latent.shape[1],
        "experts": out.logits.shape[1],
    }


def _heuristic(name: str, call: fly.Call) -> str | None:
    """The second product is shallow, and gains nothing from more stages."""
    return linear.for_a_chain(call, 2 * call.inner + call.latent + call.experts) if name == "first" else None


def _reference(x: torch.Tensor, weights: _Weights, activation: SiTU, out: _Outputs) -> None:
    widths = [2 * weights.shared_down.shape[1], out.latent.shape[1], out.logits.shape[1]]
    gate_up, latent, logits = torch.split(x.float() @ weights.stacked.float().T, widths, 1)
    gate = gate_up[:, ::2]
    up = gate_up[:, 1::2]
    beta = activation.beta
    linear_beta = activation.linear_beta
    hidden = beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    out.shared.copy_(hidden @ weights.shared_down.float().T)
    out.latent.copy_(latent)
    out.logits.copy_(logits)


def _example(device: torch.device, tokens: int, *, width: int, inner: int, latent: int, experts: int) -> list[Any]:
    x = random_bf16(device, tokens, width)
    out = _Outputs(
        shared=random_bf16(device, tokens, width),
        latent=random_bf16(device, tokens, latent),
        logits=random_bf16(device, tokens, experts).float(),
    )
    stacked_rows = 2 * inner + latent + experts
    calls = []
    for _ in range(linear.cold_copies(2 * width * (stacked_rows + inner))):
        stacked = random_bf16(device, stacked_rows, width) / width**0.5
        shared_down = random_bf16(device, width, inner) / inner**0.5
        calls.append((x, _Weights(stacked, shared_down), SiTU(), out))
    return calls


@fly.autotune(
    "flydsl::layer_inputs",
    stages={"first": linear.TILINGS, "second": linear.TILINGS},
    key=_key,
    heuristic=_heuristic,
    reference=_reference,
    outputs=("out",),
    example=_example,
    models={"kimi_k3": [({"width": 7168, "inner": 768, "latent": 3584, "experts": 896}, (1, 2, 4, 8, 16))]},
    tune_on_first_call=False,
    monotonic=True,
)
def _run(x: torch.Tensor, weights: _Weights, activation: SiTU, out: _Outputs, *, first: Tiling, second: Tiling) -> None:
    stacked, shared_down = weights
    hidden = x.new_empty(x.shape[0], shared_down.shape[1])
    # The weights are the layer's own, which no kernel writes, so both launches read them early.
    linear.launch(fan_out, first, x, stacked, hidden, out.latent, out.logits, activation, early=True)
    linear.launch(linear.project, second, hidden, shared_down, out.shared, *linear.PRODUCT_ALONE, early=True)


@fly.op(
    "flydsl::layer_inputs",
    """(hidden_states: bf16[M, H], stacked: bf16[2 * S + width + experts, H], shared_down: bf16[H, S], width: int,
        experts: int, beta: float, linear_beta: float)
        -> (sums: bf16[M, width + H], latent: bf16[M, width], logits: f32[M, experts])""",
    replayed=True,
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
    if hidden_states.shape[0]:
        out = _Outputs(sums[:, width:], latent, logits)
        _run(hidden_states, _Weights(stacked, shared_down), SiTU(beta, linear_beta), out)
