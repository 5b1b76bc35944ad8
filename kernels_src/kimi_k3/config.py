"""The sizes of Kimi-K3's mixture-of-experts layer, and one rank's share of them."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.routing.ops import MAX_ROUTED_EXPERTS
from flydsl.kernels.routing.routes import MAX_TOPK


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
            allowed = (int,) if is_size else (int, float)
            if isinstance(value, bool) or not isinstance(value, allowed):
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


class Shard(NamedTuple):
    """What one rank holds."""

    experts: range
    inner: range  # of each of those experts' intermediate width
    shared: range  # of the shared experts' intermediate width


def shard_of(config: KimiK3MoEConfig, parallel: str, rank: int, ranks: int) -> Shard:
    def own_part(name: str, multiple: int = 1) -> range:
        size = getattr(config, name)
        if size % (ranks * multiple):
            raise ValueError(
                f"to be shared by {ranks} ranks, {name} must be a multiple of {ranks * multiple}, got {size}"
            )
        return range(rank * size // ranks, (rank + 1) * size // ranks)

    if parallel == "expert":
        experts = own_part("num_experts")
        inner = range(config.intermediate_dim)
    else:
        experts = range(config.num_experts)
        inner = own_part("intermediate_dim", GROUP)
    return Shard(experts, inner, own_part("shared_intermediate_dim"))
