"""Kimi-K3's decoder as a module: from a token of each sequence to its logits, on one rank or several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from flydsl.kernels.attention.residuals import attn_res_op
from flydsl.kernels.decoder.caches import KimiK3Caches, check_call
from flydsl.kernels.decoder.config import KimiK3Config
from flydsl.kernels.decoder.kernels import embed
from flydsl.kernels.decoder.sublayers import Batch, DeltaAttention, DenseMLP, LatentAttention
from flydsl.kernels.dense.projection import project
from flydsl.kernels.kimi_k3.checkpoint import slice_of
from flydsl.kernels.kimi_k3.layer import KimiK3MoE
from flydsl.kernels.kimi_k3.sharded import Shapes, Sharded

_VERSION = 1  # of the `state_dict`

# The names of a mix's three weights.
_BEFORE_ATTENTION = "self_attention_res_proj.weight", "self_attention_res_norm.weight", "input_layernorm.weight"
_BEFORE_MLP = "mlp_res_proj.weight", "mlp_res_norm.weight", "post_attention_layernorm.weight"
_BEFORE_LOGITS = "model.output_attn_res_proj.weight", "model.output_attn_res_norm.weight", "model.norm.weight"


def _mix_shapes(names: Sequence[str], hidden: int) -> Shapes:
    return dict(zip(names, [(1, hidden), (hidden,), (hidden,)]))


def _mix_from(given: Mapping[str, torch.Tensor], names: Sequence[str], device: torch.device) -> torch.Tensor:
    return torch.stack([given[name].detach().flatten().to(device, torch.bfloat16) for name in names])


class _Residuals:
    """The tokens' running sums and their snapshots. What is added to the sums waits for the next mix."""

    def __init__(self, embeddings: torch.Tensor, config: KimiK3Config) -> None:
        self.sums: torch.Tensor | None = embeddings  # None for zeros
        self._delta: torch.Tensor | None = None
        self._snapshots = embeddings.new_empty(config.snapshots_before(config.num_layers), *embeddings.shape)
        self._taken = 0
        self._eps = config.moe.eps

    def add(self, delta: torch.Tensor) -> None:
        if self.sums is None:
            self.sums = delta
        else:
            self._delta = delta

    def mix(self, weights: torch.Tensor, then_snapshot: bool = False) -> torch.Tensor:
        query, query_norm, norm = weights
        blocks = self._taken, self._taken if then_snapshot else -1
        mixed: torch.Tensor = attn_res_op(
            self.sums, self._snapshots, query, query_norm, self._eps, norm, self._delta, *blocks, True
        )
        self._delta = None
        if then_snapshot:
            self._taken += 1
            self.sums = None
        return mixed


class _Layer(Sharded):
    attention_mix: torch.Tensor
    mlp_mix: torch.Tensor

    def __init__(self, config: KimiK3Config, index: int, model: Sharded) -> None:
        place = model.group, model.shard.device
        super().__init__(*place)
        self.config = config
        self.index = index
        self.self_attn = (LatentAttention if config.has_mla(index) else DeltaAttention)(config, *place)
        self.mlp = DenseMLP(config, *place) if index == 0 else None
        self.block_sparse_moe = None if index == 0 else KimiK3MoE(config.moe, group=self.group, device=place[1])
        self._add_zeros("attention_mix", 3, config.moe.hidden_dim)
        self._add_zeros("mlp_mix", 3, config.moe.hidden_dim)

    def forward(self, residuals: _Residuals, cache: tuple[torch.Tensor, ...], batch: Batch) -> None:
        x = residuals.mix(self.attention_mix, then_snapshot=self.index % self.config.snapshot_period == 0)
        residuals.add(self.self_attn(x, cache, batch))
        x = residuals.mix(self.mlp_mix)
        if self.mlp:
            residuals.add(self.mlp(x))
        elif self.block_sparse_moe:
            residuals.sums = self.block_sparse_moe(x, residuals.sums)

    def _needed_shapes(self) -> Shapes:
        hidden = self.config.moe.hidden_dim
        return _mix_shapes(_BEFORE_ATTENTION, hidden) | _mix_shapes(_BEFORE_MLP, hidden)

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        return {
            "attention_mix": _mix_from(given, _BEFORE_ATTENTION, device),
            "mlp_mix": _mix_from(given, _BEFORE_MLP, device),
        }


class KimiK3Decoder(Sharded):
    """`decoder(tokens, caches, slots, block_table, lengths)` takes a token of each sequence, and returns f32 logits.

    With a process `group`, each rank holds a slice of the heads, of every MLP and of the vocabulary. Every rank gives
    the same inputs and gets the same result. The weights are zeros until `load_state_dict` is called.
    """

    version: torch.Tensor
    embeddings: torch.Tensor
    output_mix: torch.Tensor
    head: torch.Tensor

    def __init__(
        self,
        config: KimiK3Config | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(group, device)
        config = KimiK3Config() if config is None else config
        if not isinstance(config, KimiK3Config):
            raise TypeError(f"config must be a KimiK3Config, got {type(config).__name__}")
        self.config = config
        self._vocabulary = config.own_part("vocab_size", self.rank, self.ranks)
        self.register_buffer("version", torch.tensor(_VERSION, device=device))
        self._add_zeros("embeddings", len(self._vocabulary), config.moe.hidden_dim)
        self._add_zeros("output_mix", 3, config.moe.hidden_dim)
        self._add_zeros("head", len(self._vocabulary), config.moe.hidden_dim)
        layers = torch.nn.ModuleList(_Layer(config, index, self) for index in range(config.num_layers))
        self.model = torch.nn.ModuleDict({"layers": layers})  # as the checkpoint names them

    @property
    def layers(self) -> Any:
        return self.model["layers"]

    def new_caches(self, slots: int, pages: int, page_size: int = 64) -> KimiK3Caches:
        """Zeros, for so many sequences at once, which share so many pages of rows."""
        for name, size in (("slots", slots), ("pages", pages), ("page_size", page_size)):
            if type(size) is not int or size < 1:
                raise ValueError(f"{name} must be a positive int, got {size!r}")
        return KimiK3Caches([layer.self_attn.new_cache(slots, pages, page_size) for layer in self.layers])

    @torch.no_grad()
    def forward(
        self,
        tokens: torch.Tensor,
        caches: KimiK3Caches,
        slots: torch.Tensor,
        block_table: torch.Tensor,
        lengths: torch.Tensor,
    ) -> torch.Tensor:
        """`lengths` counts each sequence's tokens with this one, whose row is the last that it covers."""
        batch = Batch(slots, block_table, lengths)
        check_call(tokens, caches, batch, [layer.self_attn for layer in self.layers])
        residuals = _Residuals(self._summed(embed(tokens, self.embeddings, self._vocabulary.start)), self.config)
        for layer, cache in zip(self.layers, caches.layers):
            layer(residuals, cache, batch)
        logits = project(residuals.mix(self.output_mix), self.head, dtype=torch.float32)
        if self.ranks == 1:
            return logits
        parts = [torch.empty_like(logits) for _ in range(self.ranks)]
        dist.all_gather(parts, logits, group=self.group)
        return torch.cat(parts, 1)

    def _needed_shapes(self) -> Shapes:
        table = self.config.vocab_size, self.config.moe.hidden_dim
        return {"model.embed_tokens.weight": table, "lm_head.weight": table, **_mix_shapes(_BEFORE_LOGITS, table[1])}

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        own = slice_of(self._vocabulary)
        return {
            "version": torch.tensor(_VERSION, device=device),
            "embeddings": given["model.embed_tokens.weight"].detach()[own].to(device, torch.bfloat16),
            "output_mix": _mix_from(given, _BEFORE_LOGITS, device),
            "head": given["lm_head.weight"].detach()[own].to(device, torch.bfloat16),
        }

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state.get(f"{prefix}version")
        version = _VERSION if stored is None or stored.is_meta else int(stored)
        if version > _VERSION:
            raise ValueError(f"this state is of version {version}, and this release reads up to {_VERSION}: upgrade it")
        super()._load_from_state_dict(state, prefix, *rest)
