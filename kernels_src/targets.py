"""Facts about the hardware that the operators tell from a target's name."""

from __future__ import annotations

import torch

import flydsl as fly


def wave_lanes(target: str) -> int:
    return 64 if target.startswith("gfx") else 32


def native_fp8(device: torch.device) -> torch.dtype:
    """The e4m3 format that a device's matrix units take."""
    return torch.float8_e4m3fnuz if fly.target_of(device) == "gfx942" else torch.float8_e4m3fn
