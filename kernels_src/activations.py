"""Gated activations, on f32 tiles."""

from __future__ import annotations

import flydsl as fly


def situ(gate: fly.Tile, up: fly.Tile, beta: float, linear_beta: float) -> fly.Tile:
    """Kimi-K3's SiTU: a SiLU gate and a linear branch, each softly capped by a tanh."""
    return beta * fly.tanh(gate * (1 / beta)) * fly.sigmoid(gate) * (linear_beta * fly.tanh(up * (1 / linear_beta)))
