"""Makes a backward pass fail at an op that has no formula. Left to itself, torch would warn and leave the op out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The refusal is an op, so that `torch.compile`, which traces a backward pass that may never run, gets past it.
_library = torch.library.Library("flydsl", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype, str name) -> Tensor")  # type: ignore[no-untyped-call]


def _refuse(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, name: str) -> torch.Tensor:
    formula = "" if name.startswith("flydsl::") else ", or give it a formula with its register_autograd method"
    raise NotImplementedError(f"{name} has no gradient: call it under torch.no_grad() or on detached tensors{formula}")


_library.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(
    "flydsl::_no_gradient", lambda gradient, shape, dtype, name: gradient.new_empty(shape, dtype=dtype), lib=_library
)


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
        return gradient, None, *(torch.ops.flydsl._no_gradient(gradient, *each, ctx.name) for each in ctx.sources)


def refusing(overload: Any, name: str, mutated: Sequence[int]) -> Callable[..., Any]:
    """An op's kernel for the dispatcher's Autograd key."""

    def kernel(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            sources = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
            written = [arguments[index] for index in mutated if index < len(arguments)]
            for tensor in (*(result if isinstance(result, tuple) else [result]), *written):
                if tensor is not None and tensor.is_floating_point():
                    _Written.apply(tensor, name, *sources)  # type: ignore[no-untyped-call]
        return result

    return kernel
