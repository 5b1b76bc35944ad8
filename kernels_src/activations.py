"""Activations. Each is a frozen value, which a kernel calls on f32 tiles of the gate and up products.

Experts that are not gated have a single product, which takes the gate's place, with 1 for the other. Users' bundles
hold a hash of the code of any activation that their kernels call, so an existing one must not be edited.
"""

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


@dataclass(frozen=True)
class GELU:
    """g·Φ(g)·u, where Φ is the normal distribution's integral, or with `tanh` the usual approximation of it."""

    tanh: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tanh, bool):
            raise TypeError(f"tanh must be True or False, got {self.tanh!r}")

    def __call__(self, gate: fly.Tile, up: fly.Tile) -> fly.Tile:
        if self.tanh:  # (1 + tanh(t)) / 2 is σ(2t)
            share = fly.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
        else:
            share = 0.5 + 0.5 * fly.erf(gate * math.sqrt(0.5))
        return gate * share * up


@dataclass(frozen=True)
class ReLU2:
    """max(g, 0)²·u."""

    def __call__(self, gate: fly.Tile, up: fly.Tile) -> fly.Tile:
        return fly.maximum(gate, 0) ** 2 * up


Activation = SiLU | SwiGLU | SiTU | GELU | ReLU2
Flat = tuple[str, float, float, float | None]  # as an op can take it: a name, two settings and the limit

NAMED: dict[str, Activation] = {
    "silu": SiLU(),
    "situ": SiTU(),
    "gelu": GELU(),
    "gelu_tanh": GELU(tanh=True),
    "relu2": ReLU2(),
}
_CLASSES = "SiLU, SwiGLU, SiTU, GELU or ReLU2"


def flatten(activation: Activation | str, *, gated: bool = True) -> Flat:
    """A subclass is refused, as its own formula would be lost."""
    if isinstance(activation, str):
        if activation not in NAMED:
            names = ", ".join(map(repr, NAMED))
            raise ValueError(f"activation must be {names}, or a {_CLASSES} value, got {activation!r}")
        activation = NAMED[activation]
    if not gated and (type(activation) in (SwiGLU, SiTU) or getattr(activation, "limit", None)):
        raise ValueError(
            f"activation must be SiLU with no limit, GELU or ReLU2 for experts that are not gated, got {activation}"
        )
    if type(activation) is SiLU:
        return "silu", 0.0, 0.0, activation.limit
    if type(activation) is SwiGLU:
        return "swiglu", activation.alpha, 0.0, activation.limit
    if type(activation) is SiTU:
        return "situ", activation.beta, activation.linear_beta, activation.limit
    if type(activation) is GELU:
        return "gelu_tanh" if activation.tanh else "gelu", 0.0, 0.0, None
    if type(activation) is ReLU2:
        return "relu2", 0.0, 0.0, None
    raise TypeError(f"activation must be a name, or a {_CLASSES} value, got {type(activation).__name__}")


def rebuild(name: str, first: float, second: float, limit: float | None) -> Activation:
    match name:
        case "silu":
            return SiLU(limit)
        case "swiglu":
            return SwiGLU(first, limit)
        case "situ":
            return SiTU(first, second, limit)
    return NAMED[name]
