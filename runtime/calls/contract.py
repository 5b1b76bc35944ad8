"""What a launch must know of a kernel besides its code. A trace gives it, and so does a bundle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from flydsl.ir import Message, Parameter, Program, ops
from flydsl.runtime.calls.tensors import Strided, span_bytes


@dataclass(frozen=True)
class Contract:
    parameters: tuple[Parameter, ...]
    required_bytes: Mapping[str, int]  # of the contiguous tensors that a view of fixed shape spans
    written: frozenset[str]  # the tensors that it stores to
    messages: tuple[Message, ...]

    @staticmethod
    def of(program: Program) -> Contract:
        writes = [op for op in program.body.find(ops.Access) if op.writes]
        written = frozenset(each.name for op in writes for each in op.buffer.candidates if each.space == "global")
        return Contract(tuple(program.parameters), dict(program.required_bytes), written, tuple(program.messages))

    @property
    def changing_parameters(self) -> list[Parameter]:
        """The pointers and scalars, which each call passes. A plan fixes the sizes and strides."""
        return [parameter for parameter in self.parameters if not parameter.is_geometry]

    def check(self, kernel: str, arguments: Mapping[str, Any]) -> None:
        """What the kernel needs of its tensors, beyond what it was specialised on."""
        for name, tensor in arguments.items():
            if isinstance(tensor, torch.Tensor):
                if tensor.numel() and tensor.untyped_storage().nbytes() < span_bytes(tensor):
                    raise ValueError(f"{name} has no memory behind it: its storage was freed or shrunk")
                self.check_geometry(kernel, name, tensor)

    def check_geometry(self, kernel: str, name: str, tensor: Strided) -> None:
        if name in self.written and _is_expanded(tensor):
            raise ValueError(
                f"{name} is written to, but several of its elements share memory: strides {tensor.stride()}"
            )
        needed = self.required_bytes.get(name)
        if needed and (not tensor.is_contiguous() or span_bytes(tensor) < needed):
            raise ValueError(
                f"{name} must be contiguous and hold at least {needed} bytes for {kernel}'s view of it, "
                f"got shape {tuple(tensor.shape)} and strides {tensor.stride()} of {tensor.dtype}"
            )


def _is_expanded(tensor: Strided) -> bool:
    axes = zip(tensor.shape, tensor.stride())
    return tensor.numel() > 0 and any(stride == 0 and size > 1 for size, stride in axes)
