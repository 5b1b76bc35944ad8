"""The calls that a served layer makes. An engine, its warm-up and a bundle's build all go through these."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels import activations
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts import checks
from flydsl.kernels.experts.moe import batched_moe, fused_moe
from flydsl.kernels.experts.prepared import PreparedExperts
from flydsl.kernels.formats.catalogue import HALVES
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.routing.ops import MAX_GROUPS, MAX_ROUTED_EXPERTS, moe_route
from flydsl.kernels.routing.picking import SCORINGS
from flydsl.kernels.routing.routes import MAX_EXPERTS, MAX_TOPK
from flydsl.kernels.sizes import next_power_of_two

Step = Callable[[int], object]  # makes a call with so many tokens


def check_served(experts: PreparedExperts, activation: Activation, dtype: torch.dtype, topk: int) -> None:
    """Raises now what a call would raise later."""
    if experts.num_experts > MAX_EXPERTS or topk > MAX_TOPK:
        raise Unserved(f"a token picks {topk} of {experts.num_experts} experts, over {MAX_TOPK} of {MAX_EXPERTS}")
    try:
        activations.flatten(activation, gated=experts.gated)
        checks.check_tokens(torch.empty(0, dtype=dtype, device="meta"), ("tokens",), experts.format)
    except (TypeError, ValueError) as error:
        raise Unserved(str(error)) from error


def check_model(dtype: torch.dtype, device: torch.device | str) -> None:
    if dtype not in HALVES:
        raise Unserved(f"the model runs in {dtype}, and the kernels in bf16 or f16")
    try:
        fly.target_of(device)
    except (ValueError, fly.ToolchainError) as error:
        raise Unserved(f"no target serves {device}: {error}") from error


def _described(tensor: torch.Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.dtype, tuple(tensor.shape), tensor.stride())


def _blank(dtype: torch.dtype, device: torch.device, *shape: int) -> torch.Tensor:
    """It has room for a power of two. Of thousands of growing sizes, torch's allocator would keep a block for each."""
    count = math.prod(shape)
    return torch.empty(next_power_of_two(count), dtype=dtype, device=device)[:count].view(shape)


class ExpertsCall(NamedTuple):
    experts: PreparedExperts
    activation: Activation
    dtype: torch.dtype
    topk: int
    expert_map: torch.Tensor | None = None
    ids: torch.dtype = torch.int32
    scale: float = 1.0

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Arguments of another type or layout are converted, as no kernel has been compiled for them."""
        return fused_moe(
            x.contiguous(),
            self.experts,
            weights.float().contiguous(),
            ids.to(self.ids).contiguous(),
            activation=self.activation,
            expert_map=self.expert_map,
            out=x.new_empty(x.shape) if out is None else out,  # so that the warm-up's plans serve
            output_scale=self.scale,
        )

    def signature(self) -> Hashable:
        """Calls that have the same one launch the same kernels."""
        tensors = tuple((name, _described(tensor)) for name, tensor in self.experts.tensors().items())
        settings = self.activation, self.dtype, self.topk, self.ids, self.scale
        return tensors, self.experts.layout, _described(self.expert_map), *settings

    def step(self, tokens: int) -> None:
        device = self.experts.w1.device
        x, out = (_blank(self.dtype, device, tokens, self.experts.model_dim) for _ in range(2))
        weights, ids = (_blank(dtype, device, tokens, self.topk) for dtype in (torch.float32, self.ids))
        self(x, weights, ids, out)


class BatchedCall(NamedTuple):
    """Expert parallelism's form, in which each expert is handed a batch of its own."""

    experts: PreparedExperts
    activation: Activation
    dtype: torch.dtype
    share: float  # of a batch's rows, how many a full step fills on average

    def __call__(self, x: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        expected = max(int(x.shape[1] * self.share), 1)
        return batched_moe(x, self.experts, counts.int(), activation=self.activation, out=out, expected_count=expected)

    def signature(self) -> Hashable:
        return ExpertsCall(self.experts, self.activation, self.dtype, topk=0).signature(), self.share

    def step(self, tokens: int) -> None:
        experts = self.experts
        shape = experts.num_experts, tokens, experts.model_dim
        x, out = (_blank(self.dtype, experts.w1.device, *shape) for _ in range(2))
        self(x, x.new_empty(experts.num_experts, dtype=torch.int32), out)


class RouterCall(NamedTuple):
    experts: int
    topk: int
    scoring: str
    renormalize: bool
    groups: int = 1
    topk_groups: int = 1
    scale: float = 1.0

    def is_served(self) -> bool:
        in_group = self.experts // self.groups
        return (
            self.scoring in SCORINGS
            and self.experts <= MAX_ROUTED_EXPERTS
            and self.groups <= MAX_GROUPS
            and self.experts % self.groups == 0
            and in_group > 1
            and self.topk <= min(MAX_TOPK, in_group * self.topk_groups)
        )

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        return moe_route(
            logits.contiguous(),
            bias,
            topk=self.topk,
            scoring=self.scoring,
            groups=self.groups,
            topk_groups=self.topk_groups,
            renormalize=self.renormalize,
            scale=self.scale,
        )


class RouterWarmUp(NamedTuple):
    """A model's gate gives logits in f32 or in the model's own type, and nothing says which until it runs."""

    router: RouterCall
    bias: torch.Tensor | None
    dtype: torch.dtype
    device: torch.device

    def signature(self) -> Hashable:
        return self.router, _described(self.bias), self.dtype

    def step(self, tokens: int) -> None:
        for dtype in (torch.float32, self.dtype):
            self.router(_blank(dtype, self.device, tokens, self.router.experts), self.bias)


Call = ExpertsCall | BatchedCall | RouterWarmUp


def together(calls: Iterable[Call]) -> Step:
    """One of each kind among the calls, as most of a model's layers are alike."""
    distinct = {call.signature(): call for call in calls}

    def step(tokens: int) -> None:
        for call in distinct.values():
            call.step(tokens)

    return step
