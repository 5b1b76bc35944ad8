"""What Kimi-K3's handoff gives back.

Allocating the routing's six tensors takes an eager call longer than a launch does, and most callers read none of them.
So they lie in one tensor of integers and one of floats, and each becomes a view when it is first read. With a single
tensor, `torch.save` would refuse the views for their different types. The floats end in room for the activations
between the projections, which spares one more allocation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.compiler import is_compiling

from flydsl.kernels.kimi_k3.request import KimiK3MXFP4ExpertMode, KimiK3MXFP4W13Layout
from flydsl.kernels.kimi_k3.route import BLOCK_M, TOPK

# The integers are the ids, the sorted entries, each block's expert, and the two counts.
# The floats are the weights, the sorted weights, and the room: J pairs of bf16 for each route.
_SORTED_END = TOPK + TOPK * BLOCK_M
_EXPERTS_END = _SORTED_END + TOPK
PACKED_ROUTING = f"integers: i32[{_EXPERTS_END + 2}], floats: f32[{_SORTED_END} + {TOPK} * J]"

# In the order of route-sort's results, and with their strides, so that the same compiled kernels take them.
ROUTING: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "routing_weights": lambda integers, floats: floats[:TOPK].view(1, TOPK),
    "expert_ids": lambda integers, floats: integers[:TOPK].view(1, TOPK),
    "stage1_sorted_token_ids": lambda integers, floats: integers[TOPK:_SORTED_END],
    "stage1_sorted_weights": lambda integers, floats: floats[TOPK:_SORTED_END],
    "sorted_expert_ids": lambda integers, floats: integers[_SORTED_END:_EXPERTS_END],
    "num_valid_ids": lambda integers, floats: integers[_EXPERTS_END:],
}


def room_in(floats: torch.Tensor) -> torch.Tensor:
    return floats[_SORTED_END:].view(torch.bfloat16)


@dataclass(frozen=True)
class KimiK3MXFP4ExpertResult:
    expert_ids: torch.Tensor
    routing_weights: torch.Tensor
    stage1_sorted_token_ids: torch.Tensor
    stage1_sorted_weights: torch.Tensor
    sorted_expert_ids: torch.Tensor
    num_valid_ids: torch.Tensor
    expert_output: torch.Tensor
    activation_dtype: torch.dtype
    w13_layout: KimiK3MXFP4W13Layout

    def __dir__(self) -> set[str]:
        return {*super().__dir__(), *ROUTING}

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> torch.Tensor:
            if name not in ROUTING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            view = ROUTING[name](*self._packed)
            object.__setattr__(self, name, view)
            return view


def result_of(
    integers: torch.Tensor, floats: torch.Tensor, out: torch.Tensor, mode: KimiK3MXFP4ExpertMode
) -> KimiK3MXFP4ExpertResult:
    if is_compiling():  # where views cost nothing
        routing = {name: view(integers, floats) for name, view in ROUTING.items()}
        return KimiK3MXFP4ExpertResult(
            **routing, expert_output=out, activation_dtype=mode.activation_dtype, w13_layout=mode.w13_layout
        )
    result = object.__new__(KimiK3MXFP4ExpertResult)  # with the routing's fields left for `__getattr__`
    fields = result.__dict__
    fields["_packed"] = integers, floats
    fields["expert_output"] = out
    fields["activation_dtype"] = mode.activation_dtype
    fields["w13_layout"] = mode.w13_layout
    return result
