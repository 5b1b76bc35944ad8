"""Gated activations. Each is a frozen value, which a kernel calls on f32 tiles of the gate and up products."""

from __future__ import annotations

import math
from dataclasses import dataclass

import flydsl as fly


def _check(**settings: float | None) -> None:
    for name, value in settings.items():
        if name == "limit" and value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


def _limited(gate: fly.Tile, up: fly.Tile, limit: float | None) -> tuple[fly.Tile, fly.Tile]:
    return (gate, up) if limit is None else (fly.minimum(gate, limit), fly.clamp(up, -limit, limit))


@dataclass(frozen=True)
class SiLU:
    """g·σ(g)·u. A `limit` first caps g from above, and u on both sides."""

    limit: float | None = None

    def __post_init__(self) -> None:
        _check(limit=self.limit)

    def __call__(self, gate: fly.Tile, up: fly.Tile) -> fly.Tile:
        gate, up = _limited(gate, up, self.limit)
        return gate * fly.sigmoid(gate) * up


@dataclass(frozen=True)
class SwiGLU:
    """gpt-oss's g·σ(alpha·g)·(u + 1), with a `limit` as in `SiLU`."""

    alpha: float = 1.702
    limit: float | None = 7.0

    def __post_init__(self) -> None:
        _check(alpha=self.alpha, limit=self.limit)

    def __call__(self, gate: fly.Tile, up: fly.Tile) -> fly.Tile:
        gate, up = _limited(gate, up, self.limit)
        return gate * fly.sigmoid(self.alpha * gate) * (up + 1)


@dataclass(frozen=True)
class SiTU:
    """Kimi-K3's SiLU gate and linear branch, each softly capped by a tanh, with a `limit` as in `SiLU`."""

    beta: float = 4.0
    linear_beta: float = 25.0
    limit: float | None = None

    def __post_init__(self) -> None:
        _check(beta=self.beta, linear_beta=self.linear_beta, limit=self.limit)

    def __call__(self, gate: fly.Tile, up: fly.Tile) -> fly.Tile:
        gate, up = _limited(gate, up, self.limit)
        linear = self.linear_beta * fly.tanh(up * (1 / self.linear_beta))
        return self.beta * fly.tanh(gate * (1 / self.beta)) * fly.sigmoid(gate) * linear


Activation = SiLU | SwiGLU | SiTU
Flat = tuple[str, float, float, float | None]  # as an op can take it: a name, two settings and the limit


def flatten(activation: Activation | str) -> Flat:
    """A subclass is refused, as its own formula would be lost."""
    if isinstance(activation, str):
        if activation not in ("silu", "situ"):
            raise ValueError(f"activation must be 'silu', 'situ', or a SiLU, SwiGLU or SiTU value, got {activation!r}")
        activation = SiLU() if activation == "silu" else SiTU()
    if type(activation) is SiLU:
        return "silu", 0.0, 0.0, activation.limit
    if type(activation) is SwiGLU:
        return "swiglu", activation.alpha, 0.0, activation.limit
    if type(activation) is SiTU:
        return "situ", activation.beta, activation.linear_beta, activation.limit
    raise TypeError(f"activation must be a name, or a SiLU, SwiGLU or SiTU value, got {type(activation).__name__}")


def rebuild(name: str, first: float, second: float, limit: float | None) -> Activation:
    return SiLU(limit) if name == "silu" else SwiGLU(first, limit) if name == "swiglu" else SiTU(first, second, limit)
