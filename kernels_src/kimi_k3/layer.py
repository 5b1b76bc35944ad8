"""Kimi-K3's whole mixture-of-experts layer as a module, on one rank or several. See `docs/layer.md`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

import flydsl as fly
from flydsl.kernels.activations import SiTU
from flydsl.kernels.dense.latent_projection import kimi3_latent_projection_add3
from flydsl.kernels.dense.layer_inputs import layer_inputs, stack_weights
from flydsl.kernels.experts.moe import fused_moe
from flydsl.kernels.experts.prepared import SEPARATED, PreparedExperts, prepare_experts
from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.routing.ops import MAX_ROUTED_EXPERTS, moe_route
from flydsl.kernels.routing.sorting import MAX_TOPK

_PARALLEL = ("tensor", "expert")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_BYTES = {
    "weight_packed": (torch.uint8, torch.int8, torch.float4_e2m1fn_x2),
    "weight_scale": (torch.uint8, torch.int8, torch.float8_e8m0fnu),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class KimiK3MoEConfig:
    """The whole layer's sizes, before any sharding. The defaults are Kimi-K3's."""

    hidden_dim: int = 7168
    latent_dim: int = 3584
    num_experts: int = 896
    topk: int = 16
    intermediate_dim: int = 3072
    shared_intermediate_dim: int = 6144
    routed_scale: float = 1.0
    situ_beta: float = 4.0
    situ_linear_beta: float = 25.0
    eps: float = 1e-5

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_size = field.type == "int"
            if isinstance(value, bool) or not isinstance(value, int if is_size else (int, float)):
                raise TypeError(f"{field.name} must be {'an int' if is_size else 'a number'}, got {value!r}")
            if not 0 < value < math.inf:
                raise ValueError(f"{field.name} must be positive and finite, got {value}")
        if self.latent_dim % GROUP or self.intermediate_dim % GROUP:
            sizes = f"{self.latent_dim} and {self.intermediate_dim}"
            raise ValueError(f"latent_dim and intermediate_dim must be multiples of {GROUP}, got {sizes}")
        if self.num_experts > MAX_ROUTED_EXPERTS or self.topk > min(self.num_experts, MAX_TOPK):
            raise ValueError(
                f"the router picks up to {MAX_TOPK} of up to {MAX_ROUTED_EXPERTS} experts, "
                f"got topk {self.topk} of {self.num_experts}"
            )


def _share(name: str, size: int, unit: int, rank: int, ranks: int) -> range:
    if size % (ranks * unit):
        raise ValueError(f"to be shared by {ranks} ranks, {name} must be a multiple of {ranks * unit}, got {size}")
    return range(rank * size // ranks, (rank + 1) * size // ranks)


class KimiK3MoE(torch.nn.Module):
    """`layer(hidden_states, residual)` is the residual plus the routed and the shared experts' outputs.

    With a process `group`, each rank holds a slice of every expert ("tensor") or some whole experts ("expert"). Every
    rank gives the same inputs and gets the same result. The weights are zeros until `load_state_dict` is called.
    """

    stacked: torch.Tensor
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
        if parallel not in _PARALLEL:
            raise ValueError(f"parallel must be 'tensor' or 'expert', got {parallel!r}")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self.config = config
        self.group = group
        self.parallel = parallel
        self.rank, self.ranks = own = (0, 1) if group is None else (group.rank(), group.size())
        by_expert, by_column = (own, (0, 1)) if parallel == "expert" else ((0, 1), own)
        self._experts = _share("num_experts", config.num_experts, 1, *by_expert)
        self._inner = _share("intermediate_dim", config.intermediate_dim, GROUP, *by_column)
        self._shared = _share("shared_intermediate_dim", config.shared_intermediate_dim, 1, *own)

        hidden = config.hidden_dim
        latent = config.latent_dim
        experts = len(self._experts)
        inner = len(self._inner)
        shared = len(self._shared)
        for name, dtype, *shape in (
            ("stacked", torch.bfloat16, 2 * shared + latent + config.num_experts, hidden),
            ("router_bias", torch.float32, config.num_experts),
            ("shared_down", torch.bfloat16, hidden, shared),
            ("norm_weight", torch.bfloat16, latent),
            ("latent_up", torch.bfloat16, hidden, latent),
            ("w1", torch.uint8, experts, 2 * inner, latent // 2),
            ("w2", torch.uint8, experts, latent, inner // 2),
            ("w1_scale", torch.uint8, experts, 2 * inner, fly.cdiv(latent, 8 * GROUP) * 8),
            ("w2_scale", torch.uint8, experts, latent, fly.cdiv(inner, 8 * GROUP) * 8),
        ):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device))
        self.register_buffer("expert_map", self._expert_map(self.w1.device))
        self.register_buffer("shard", self._shard(self.w1.device))

    def _expert_map(self, device: torch.device) -> torch.Tensor | None:
        if len(self._experts) == self.config.num_experts:
            return None
        local = [self._experts.index(e) if e in self._experts else -1 for e in range(self.config.num_experts)]
        return torch.tensor(local, dtype=torch.int32, device=device)

    def _shard(self, device: torch.device | str) -> torch.Tensor:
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
        config = self.config
        width = self.config.latent_dim
        for name, tensor in (("hidden_states", hidden_states), ("residual", residual)):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.bfloat16:
                raise TypeError(f"{name} must be a torch.bfloat16 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
            if tensor.shape != (*hidden_states.shape[:-1], config.hidden_dim):
                wanted = [*hidden_states.shape[:-1], config.hidden_dim]
                raise ValueError(f"{name} must have shape {wanted}, got {list(tensor.shape)}")
            if tensor.device != self.w1.device:
                raise ValueError(f"{name} is on {tensor.device}, but the layer is on {self.w1.device}")
        x = hidden_states.reshape(-1, config.hidden_dim)
        prefix = residual.reshape(-1, config.hidden_dim).contiguous()
        betas = config.situ_beta, config.situ_linear_beta
        sums, latent, logits = layer_inputs(x, self.stacked, self.shared_down, width, config.num_experts, *betas)
        routes = moe_route(logits, self.router_bias, topk=config.topk, scale=config.routed_scale)
        experts = PreparedExperts(self.w1, self.w2, self.w1_scale, self.w2_scale, layout=SEPARATED)
        fused_moe(latent, experts, *routes, activation=SiTU(*betas), expert_map=self.expert_map, out=sums[:, :width])
        if self.ranks > 1:  # before the norm, which is not linear; one buffer makes it one collective
            dist.all_reduce(sums, group=self.group)
        out = kimi3_latent_projection_add3(
            sums[:, :width], self.latent_up, prefix, sums[:, width:], norm_weight=self.norm_weight, eps=config.eps
        )
        return out.view(hidden_states.shape)

    def _checkpoint_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        hidden = config.hidden_dim
        latent = config.latent_dim
        inner = config.intermediate_dim
        shapes = {
            "gate.weight": (config.num_experts, hidden),
            "gate.e_score_correction_bias": (config.num_experts,),
            "routed_expert_down_proj.weight": (latent, hidden),
            "routed_expert_norm.weight": (latent,),
            "routed_expert_up_proj.weight": (hidden, latent),
            "shared_experts.gate_proj.weight": (config.shared_intermediate_dim, hidden),
            "shared_experts.up_proj.weight": (config.shared_intermediate_dim, hidden),
            "shared_experts.down_proj.weight": (hidden, config.shared_intermediate_dim),
        }
        for expert in range(config.num_experts):
            for name, rows, depth in (("w1", inner, latent), ("w3", inner, latent), ("w2", latent, inner)):
                shapes[f"experts.{expert}.{name}.weight_packed"] = rows, depth // 2
                shapes[f"experts.{expert}.{name}.weight_scale"] = rows, depth // GROUP
        return shapes

    def _from_checkpoint(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
        """This rank's buffers. Tensors are cut before they are moved, so a mapped file is read only where needed."""
        device = given["gate.weight"].device if self.w1.is_meta else self.w1.device
        inner, shared = (slice(part.start, part.stop) for part in (self._inner, self._shared))

        def dense(name: str, *index: slice) -> torch.Tensor:
            return given[f"{name}.weight"].detach()[index].to(device, torch.bfloat16).contiguous()

        def gather(kind: str, per_byte: int) -> tuple[torch.Tensor, torch.Tensor]:
            def parts(names: tuple[str, ...], *index: slice) -> torch.Tensor:
                each = (given[f"experts.{e}.{name}.{kind}"] for e in self._experts for name in names)
                return torch.stack([tensor.view(torch.uint8)[index] for tensor in each]).to(device)

            columns = slice(inner.start // per_byte, inner.stop // per_byte)
            gate_up = parts(("w1", "w3"), inner).view(len(self._experts), 2 * len(self._inner), -1)
            return gate_up, parts(("w2",), slice(None), columns)

        experts = prepare_experts(*gather("weight_packed", 2), *gather("weight_scale", GROUP), inplace=True)
        gate, up = (dense(f"shared_experts.{name}_proj", shared) for name in ("gate", "up"))
        return {
            "stacked": stack_weights(gate, up, dense("routed_expert_down_proj"), dense("gate")),
            "router_bias": given["gate.e_score_correction_bias"].detach().to(device, torch.float32),
            "shared_down": dense("shared_experts.down_proj", slice(None), shared),
            "norm_weight": dense("routed_expert_norm"),
            "latent_up": dense("routed_expert_up_proj"),
            **{name: tensor.view(torch.uint8) for name, tensor in experts.tensors().items()},
            "expert_map": self._expert_map(device),
            "shard": self._shard(device),
        }

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        """Takes what `state_dict` returned, or a checkpoint's tensors, which are loaded together or not at all."""
        missing, unexpected, errors = reports
        shapes = self._checkpoint_shapes()
        given = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        if given.keys() & shapes.keys():
            unexpected += [prefix + name for name in given if name not in shapes]
            needed = [n for n in shapes if not n.startswith("experts.") or int(n.split(".")[1]) in self._experts]
            missing += [prefix + name for name in needed if name not in given]
            if refusal := next(filter(None, (_refuse(name, given.get(name), shapes[name]) for name in needed)), None):
                errors.append(prefix + refusal)
                return
            state = {prefix + name: value for name, value in self._from_checkpoint(given).items() if value is not None}
        elif "shard" in given and (saved := given["shard"].tolist()) != [self.rank, self.ranks]:
            errors.append(f"rank {self.rank} of {self.ranks} cannot load the state of rank {saved[0]} of {saved[1]}")
            return
        super()._load_from_state_dict(state, prefix, metadata, strict, *reports)


def _refuse(name: str, tensor: Any, shape: tuple[int, ...]) -> str | None:
    allowed = _BYTES.get(name.rpartition(".")[2], _FLOATS)
    if tensor is None:
        return f"{name} is missing, and the layer loads a checkpoint's tensors all at once"
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in allowed:
        return f"{name} must be {' or '.join(map(str, allowed))}, got {getattr(tensor, 'dtype', type(tensor))}"
    return None if tensor.shape == shape else f"{name} must have shape {list(shape)}, got {list(tensor.shape)}"
