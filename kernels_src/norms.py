"""RMSNorm of one vector, in a kernel."""

from __future__ import annotations

import math
import numbers

import flydsl as fly


def rms_normalised(x: fly.Tile, gamma: fly.Tile, eps: float) -> fly.Tile:
    """In f32."""
    values = x.to(fly.f32)
    mean_square = fly.sum(values * values) * (1 / x.shape[0])
    return values * fly.rsqrt(mean_square + eps) * gamma


def check_eps(operator: str, eps: object) -> None:
    """On the host. The op's signature refuses what is no number."""
    if isinstance(eps, numbers.Real) and not 0 <= float(eps) < math.inf:
        raise ValueError(f"{operator}: eps must be finite and not negative, got {eps!r}")
