"""Kimi-K3's whole mixture-of-experts layer as a module, on one rank or several. See `docs/layer.md`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.dense.latent_projection import kimi3_latent_projection_add3
from flydsl.kernels.dense.layer_inputs import layer_inputs
from flydsl.kernels.experts.moe import fused_moe
from flydsl.kernels.experts.prepared import PreparedExperts
from flydsl.kernels.formats.mxfp4 import PER_BYTE
from flydsl.kernels.formats.preshuffled import SEPARATED, padded_groups
from flydsl.kernels.kimi_k3 import checkpoint
from flydsl.kernels.kimi_k3.config import KimiK3MoEConfig, Shard, shard_of
from flydsl.kernels.routing.ops import moe_route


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
    sums, latent, logits = layer_inputs(
        x, stacked, shared_down, width, config.num_experts, activation.beta, activation.linear_beta
    )
    route_weights, ids = moe_route(logits, router_bias, topk=config.topk, scale=config.routed_scale)
    experts = PreparedExperts(*routed, layout=SEPARATED)
    fused_moe(latent, experts, route_weights, ids, activation=activation, expert_map=expert_map, out=sums[:, :width])
    return cast(torch.Tensor, sums)


@fly.replayed
def _add_up(
    sums: torch.Tensor, residual: torch.Tensor, latent_up: torch.Tensor, norm_weight: torch.Tensor, eps: float
) -> torch.Tensor:
    hidden, width = latent_up.shape
    routed = sums[:, :width]
    shared = sums[:, width:]
    rows = residual.view(-1, hidden)
    out = kimi3_latent_projection_add3(routed, latent_up, rows, shared, norm_weight=norm_weight, eps=eps)
    return out.view(residual.shape)


class KimiK3MoE(torch.nn.Module):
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
        super().__init__()
        config = KimiK3MoEConfig() if config is None else config
        if not isinstance(config, KimiK3MoEConfig):
            raise TypeError(f"config must be a KimiK3MoEConfig, got {type(config).__name__}")
        if parallel not in ("tensor", "expert"):
            raise ValueError(f"parallel must be 'tensor' or 'expert', got {parallel!r}")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self.config = config
        self.group = group
        self.parallel = parallel
        self.rank = 0 if group is None else group.rank()
        self.ranks = 1 if group is None else group.size()
        self._experts, self._inner, self._shared = shard_of(config, parallel, self.rank, self.ranks)

        def add_zeros(name: str, dtype: torch.dtype, *shape: int) -> None:
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device))

        hidden = config.hidden_dim
        latent = config.latent_dim
        experts = len(self._experts)
        inner = len(self._inner)
        shared = len(self._shared)
        add_zeros("stacked", torch.bfloat16, 2 * shared + latent + config.num_experts, hidden)
        add_zeros("router_bias", torch.float32, config.num_experts)
        add_zeros("shared_down", torch.bfloat16, hidden, shared)
        add_zeros("norm_weight", torch.bfloat16, latent)
        add_zeros("latent_up", torch.bfloat16, hidden, latent)
        add_zeros("w1", torch.uint8, experts, 2 * inner, latent // PER_BYTE)
        add_zeros("w2", torch.uint8, experts, latent, inner // PER_BYTE)
        add_zeros("w1_scale", torch.uint8, experts, 2 * inner, padded_groups(latent))
        add_zeros("w2_scale", torch.uint8, experts, latent, padded_groups(inner))
        self.register_buffer("expert_map", self._expert_map(self.w1.device))
        self.register_buffer("shard", self._rank_and_ranks(self.w1.device))

    def _expert_map(self, device: torch.device) -> torch.Tensor | None:
        own = self._experts
        if len(own) == self.config.num_experts:
            return None
        local = [own.index(expert) if expert in own else -1 for expert in range(self.config.num_experts)]
        return torch.tensor(local, dtype=torch.int32, device=device)

    def _rank_and_ranks(self, device: torch.device) -> torch.Tensor:
        """Saved with the weights, as another rank's have the same shapes."""
        return torch.tensor([self.rank, self.ranks], device=device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to` moves the weights but keeps their types: a rounded router bias would pick other experts."""

        def in_its_own_type(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(in_its_own_type, recurse)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.config}, parallel={self.parallel!r}, rank {self.rank} of {self.ranks}"

    @torch.no_grad()
    def forward(self, hidden_states: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """Both are bf16 [..., hidden_dim]. `hidden_states` is already normalised."""
        self._check_inputs(hidden_states, residual)
        weights = self.stacked, self.shared_down, self.router_bias, self.w1, self.w2, self.w1_scale, self.w2_scale
        sums = _run_experts(hidden_states, weights, self.expert_map, self.config)
        if self.ranks > 1:  # before the norm, which is not linear
            dist.all_reduce(sums, group=self.group)
        return _add_up(sums, residual.contiguous(), self.latent_up, self.norm_weight, self.config.eps)

    def _check_inputs(self, hidden_states: torch.Tensor, residual: torch.Tensor) -> None:
        for name, tensor in (("hidden_states", hidden_states), ("residual", residual)):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.bfloat16:
                raise TypeError(f"{name} must be a torch.bfloat16 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
            wanted = (*hidden_states.shape[:-1], self.config.hidden_dim)
            if tensor.shape != wanted:
                raise ValueError(f"{name} must have shape {list(wanted)}, got {list(tensor.shape)}")
            if tensor.device != self.w1.device:
                raise ValueError(f"{name} is on {tensor.device}, but the layer is on {self.w1.device}")

    def _state_from_checkpoint(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What `state_dict` will return once these tensors are loaded."""
        device = given["gate.weight"].device if self.w1.is_meta else self.w1.device
        state = checkpoint.buffers_from(given, Shard(self._experts, self._inner, self._shared), device)
        state["shard"] = self._rank_and_ranks(device)
        expert_map = self._expert_map(device)
        if expert_map is not None:
            state["expert_map"] = expert_map
        return state

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        """Takes what `state_dict` returned, or a checkpoint's tensors, which are loaded together or not at all."""
        missing, unexpected, errors = reports
        given = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        known = checkpoint.shapes_of(self.config, range(self.config.num_experts))
        is_checkpoint = any(name in known for name in given)
        if is_checkpoint:
            needed = checkpoint.shapes_of(self.config, self._experts)
            unexpected += [prefix + name for name in given if name not in known]
            missing += [prefix + name for name in needed if name not in given]
            if refusal := checkpoint.refuse(given, needed):
                errors.append(prefix + refusal)
                return
            state = {prefix + name: value for name, value in self._state_from_checkpoint(given).items()}
        elif "shard" in given:
            saved = given["shard"].tolist()
            if saved != [self.rank, self.ranks]:
                errors.append(
                    f"rank {self.rank} of {self.ranks} cannot load the state of rank {saved[0]} of {saved[1]}"
                )
                return
        super()._load_from_state_dict(state, prefix, metadata, strict, *reports)
