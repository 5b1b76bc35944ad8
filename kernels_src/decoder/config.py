"""The sizes of Kimi-K3's decoder."""

from __future__ import annotations

import dataclasses

from flydsl.kernels.attention.kda import is_valid_lower_bound
from flydsl.kernels.kimi_k3.config import KimiK3MoEConfig

HEAD_DIM = 128  # of KDA's heads, and of MLA's before their matrices are folded in


@dataclasses.dataclass(frozen=True, kw_only=True)
class KimiK3Config:
    """The whole model's, before any sharding. The defaults are Kimi-K3's, and `moe` has the width."""

    moe: KimiK3MoEConfig = dataclasses.field(default_factory=KimiK3MoEConfig)
    vocab_size: int = 163840
    num_layers: int = 93
    num_heads: int = 96
    q_lora_rank: int = 1536
    dense_intermediate_dim: int = 33792  # of the first layer's MLP
    mla_period: int = 4  # the last layer of each period has MLA, and so has the model's last
    snapshot_period: int = 12
    gate_lower_bound: float | None = -5.0

    def __post_init__(self) -> None:
        if not isinstance(self.moe, KimiK3MoEConfig):
            raise TypeError(f"moe must be a KimiK3MoEConfig, got {type(self.moe).__name__}")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "int" and (type(value) is not int or value < 1):
                raise ValueError(f"{field.name} must be a positive int, got {value!r}")
        bound = self.gate_lower_bound
        if not is_valid_lower_bound(bound):
            raise ValueError(f"gate_lower_bound must be at most 0, or None, got {bound!r}")

    def has_mla(self, layer: int) -> bool:
        return (layer + 1) % self.mla_period == 0 or layer + 1 == self.num_layers

    def snapshots_before(self, layer: int) -> int:
        return -(-layer // self.snapshot_period)

    def own_part(self, name: str, rank: int, ranks: int) -> range:
        """Of the size with this name."""
        size = getattr(self, name)
        if size % ranks:
            raise ValueError(f"to be shared by {ranks} ranks, {name} must be a multiple of {ranks}, got {size}")
        return range(rank * size // ranks, (rank + 1) * size // ranks)
