"""Makes a backward pass fail at an op that has no formula. Left to itself, torch would warn and leave the op out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flydsl.runtime.calls.tuples import tensors_in

# The refusal is an op, so that `torch.compile`, which traces a backward pass that may never run, gets past it.
_library = torch.library.Library("flydsl", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype, str name) -> Tensor")  # type: ignore[no-untyped-call]


def _refuse(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    message = f"{name} has no gradient: call it under torch.no_grad() or on detached tensors"
    if not name.startswith("flydsl::"):
        message += ", or give it a formula with its register_autograd method"
    raise NotImplementedError(message)


def _fake_gradient(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


_library.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("flydsl::_no_gradient", _fake_gradient, lib=_library)


class _Written(torch.autograd.Function):
    """Says that a tensor now depends on the sources."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.name = name
        ctx.sources = [(source.shape, source.dtype) for source in sources]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        refusals = [torch.ops.flydsl._no_gradient(gradient, shape, dtype, ctx.name) for shape, dtype in ctx.sources]
        return gradient, None, *refusals


def refusing(overload: Any, name: str, mutated: Sequence[int]) -> Callable[..., Any]:
    """An op's kernel for the dispatcher's Autograd key."""

    def kernel(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            sources = [each for each in tensors_in(arguments) if each.requires_grad]
            written = tensors_in(arguments[index] for index in mutated if index < len(arguments))
            outputs = result if isinstance(result, tuple) else (result,)
            for tensor in (*outputs, *written):
                if tensor is not None and tensor.is_floating_point():
                    _Written.apply(tensor, name, *sources)  # type: ignore[no-untyped-call]
        return result

    return kernel
