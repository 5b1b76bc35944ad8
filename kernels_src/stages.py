"""What the ways of running the experts share: their weights as kernels take them, and which routes count."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.preshuffled import Matrices


class Stage(NamedTuple):
    """One of an expert's two products."""

    matrices: Matrices
    weights: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None


def local_expert(
    ids: fly.Tile, expert_map: fly.Tensor | None, experts: int, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """An expert that is safe to read for each id, and whether the route counts."""
    if expert_map is not None:
        ids = fly.load(expert_map, ids, other=-1, early=early)
    expert = fly.clamp(ids, 0, experts - 1)
    return expert, expert == ids


def check_reduction(reduction: str) -> None:
    if reduction not in ("auto", "ordered", "atomic"):
        raise ValueError(f"reduction must be 'auto', 'ordered' or 'atomic', got {reduction!r}")


def is_atomic(reduction: str, is_faster: bool) -> bool:
    """Whether a token's routes are added to its output as they come, rather than in a fixed order."""
    wanted = reduction == "atomic" or (reduction == "auto" and is_faster)
    return wanted and not torch.are_deterministic_algorithms_enabled()
