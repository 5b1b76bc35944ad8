"""Rules that an operator's arguments must meet. Each gives the reason for a refusal, or None."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import flydsl as fly

TensorRule = tuple[str, object, torch.dtype, tuple[int, ...]]  # a name, its value, and the type and shape that it needs


def refuse_tensors(rules: Sequence[TensorRule]) -> str | None:
    """The tensors must also be contiguous, and on one device that a supported target serves."""
    first_name = rules[0][0]
    device = None
    for name, tensor, dtype, shape in rules:
        if not isinstance(tensor, torch.Tensor):
            return f"{name} must be a tensor, got {type(tensor).__name__}"
        if tensor.dtype != dtype:
            return f"{name} must be {dtype}, got {tensor.dtype}"
        if tensor.shape != shape:
            return f"{name} must have shape {shape}, got {tuple(tensor.shape)}"
        if not tensor.is_contiguous():
            return f"{name} must be contiguous, got strides {tensor.stride()}"
        device = device or tensor.device
        if tensor.device != device:
            return f"{name} is on {tensor.device}, but {first_name} is on {device}"
    if device is not None and not torch.compiler.is_compiling():  # which cannot trace the question to the driver
        try:
            fly.target_of(device)
        except (ValueError, fly.ToolchainError) as error:
            return f"no target serves {first_name}'s device: {error}"
    return None
