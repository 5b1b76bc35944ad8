"""Kimi-K3's whole mixture-of-experts layer as a module, on one rank or several. See `docs/layer.md`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import torch
import torch.distributed as dist

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.dense.latent_projection import latent_projection_op
from flydsl.kernels.dense.layer_inputs import layer_inputs
from flydsl.kernels.experts.moe import fused_moe
from flydsl.kernels.experts.prepared import PreparedExperts
from flydsl.kernels.formats.mxfp4 import PER_BYTE
from flydsl.kernels.formats.preshuffled import SEPARATED, padded_groups
from flydsl.kernels.kimi_k3 import checkpoint
from flydsl.kernels.kimi_k3.config import KimiK3MoEConfig, Shard, shard_of
from flydsl.kernels.kimi_k3.sharded import Shapes, Sharded
from flydsl.kernels.routing.ops import route_op


@fly.replayed
def _run_experts(
    hidden_states: torch.Tensor,
    weights: tuple[torch.Tensor, ...],
    expert_map: torch.Tensor | None,
    config: KimiK3MoEConfig,
) -> torch.Tensor:
    """The routed and the shared experts' outputs lie side by side, so that one collective adds up both."""
    stacked, shared_down, router_bias, *routed = weights
    width = config.latent_dim
    activation = SiTU(config.situ_beta, config.situ_linear_beta)
    x = hidden_states.reshape(-1, config.hidden_dim)
    sizes = width, config.num_experts, activation.beta, activation.linear_beta
    sums, latent, logits = layer_inputs(x, stacked, shared_down, *sizes)
    rule = {"topk": config.topk, "scoring": "sigmoid", "groups": 1, "topk_groups": 1, "renormalize": True}
    # The logits were complete one launch ago, so the tokens are routed beside the shared experts' down projection.
    route_weights, ids = route_op(logits, router_bias, **rule, scale=config.routed_scale, early=True)
    experts = PreparedExperts(*routed, layout=SEPARATED)
    fused_moe(latent, experts, route_weights, ids, activation=activation, expert_map=expert_map, out=sums[:, :width])
    return cast(torch.Tensor, sums)


@fly.replayed
def _add_up(sums: torch.Tensor, residual: torch.Tensor, weights: tuple[torch.Tensor, ...], eps: float) -> torch.Tensor:
    latent_up, norm_weight = weights
    hidden, width = latent_up.shape
    routed = sums[:, :width]
    shared = sums[:, width:]
    rows = residual.view(-1, hidden)
    out = latent_projection_op(routed, latent_up, rows, shared, norm_weight, eps, "auto", True)
    return cast(torch.Tensor, out.view(residual.shape))


class KimiK3MoE(Sharded):
    """`layer(hidden_states, residual)` is the residual plus the routed and the shared experts' outputs.

    With a process `group`, each rank holds a slice of every expert ("tensor") or some whole experts ("expert"). Every
    rank gives the same inputs and gets the same result. The weights are zeros until `load_state_dict` is called.
    """

    stacked: torch.Tensor  # as `stack_weights` makes it
    router_bias: torch.Tensor
    shared_down: torch.Tensor
    norm_weight: torch.Tensor
    latent_up: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor
    w2_scale: torch.Tensor
    expert_map: torch.Tensor | None

    def __init__(
        self,
        config: KimiK3MoEConfig | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        parallel: str = "tensor",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(group, device)
        config = KimiK3MoEConfig() if config is None else config
        if not isinstance(config, KimiK3MoEConfig):
            raise TypeError(f"config must be a KimiK3MoEConfig, got {type(config).__name__}")
        if parallel not in ("tensor", "expert"):
            raise ValueError(f"parallel must be 'tensor' or 'expert', got {parallel!r}")
        self.config = config
        self.parallel = parallel
        self._experts, self._inner, self._shared = shard_of(config, parallel, self.rank, self.ranks)

        hidden = config.hidden_dim
        latent = config.latent_dim
        experts = len(self._experts)
        inner = len(self._inner)
        shared = len(self._shared)
        self._add_zeros("stacked", 2 * shared + latent + config.num_experts, hidden)
        self._add_zeros("router_bias", config.num_experts, dtype=torch.float32)
        self._add_zeros("shared_down", hidden, shared)
        self._add_zeros("norm_weight", latent)
        self._add_zeros("latent_up", hidden, latent)
        self._add_zeros("w1", experts, 2 * inner, latent // PER_BYTE, dtype=torch.uint8)
        self._add_zeros("w2", experts, latent, inner // PER_BYTE, dtype=torch.uint8)
        self._add_zeros("w1_scale", experts, 2 * inner, padded_groups(latent), dtype=torch.uint8)
        self._add_zeros("w2_scale", experts, latent, padded_groups(inner), dtype=torch.uint8)
        self.register_buffer("expert_map", self._expert_map(self.w1.device))

    def _expert_map(self, device: torch.device) -> torch.Tensor | None:
        own = self._experts
        if len(own) == self.config.num_experts:
            return None
        local = [own.index(expert) if expert in own else -1 for expert in range(self.config.num_experts)]
        return torch.tensor(local, dtype=torch.int32, device=device)

    def extra_repr(self) -> str:
        return f"{self.config}, parallel={self.parallel!r}, rank {self.rank} of {self.ranks}"

    @torch.no_grad()
    def forward(self, hidden_states: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """Both are bf16 [..., hidden_dim]. `hidden_states` is already normalised."""
        self._check_inputs(hidden_states, residual)
        dense = self.stacked, self.shared_down, self.router_bias
        routed = self.w1, self.w2, self.w1_scale, self.w2_scale
        sums = _run_experts(hidden_states, (*dense, *routed), self.expert_map, self.config)
        self._summed(sums)  # before the norm, which is not linear
        return _add_up(sums, residual.contiguous(), (self.latent_up, self.norm_weight), self.config.eps)

    def _check_inputs(self, hidden_states: torch.Tensor, residual: torch.Tensor) -> None:
        for name, tensor in (("hidden_states", hidden_states), ("residual", residual)):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.bfloat16:
                raise TypeError(f"{name} must be a torch.bfloat16 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
            wanted = (*hidden_states.shape[:-1], self.config.hidden_dim)
            if tensor.shape != wanted:
                raise ValueError(f"{name} must have shape {list(wanted)}, got {list(tensor.shape)}")
            if tensor.device != self.w1.device:
                raise ValueError(f"{name} is on {tensor.device}, but the layer is on {self.w1.device}")

    def _needed_shapes(self) -> Shapes:
        return checkpoint.shapes_of(self.config, self._experts)

    def _known_shapes(self) -> Shapes:
        return checkpoint.shapes_of(self.config, range(self.config.num_experts))

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        buffers = checkpoint.buffers_from(given, Shard(self._experts, self._inner, self._shared), device)
        expert_map = self._expert_map(device)
        return buffers if expert_map is None else buffers | {"expert_map": expert_map}
