"""The decoder's two kinds of attention, and its dense MLP. Each returns its result summed over the ranks.

Projections of one input are stacked into one matrix. In either attention, that first product is the only kernel
that waits before it releases the next. So the next mix starts soon after it, and has the snapshots mixed in time.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from flydsl.kernels.attention.kda import TAPS, kda_op
from flydsl.kernels.attention.mla import LATENT, ROW, mla_op
from flydsl.kernels.decoder.config import HEAD_DIM, KimiK3Config
from flydsl.kernels.decoder.kernels import QUERY_DIM, append_latent, gated_values, latent_queries
from flydsl.kernels.dense.layer_inputs import layer_inputs, stack_weights
from flydsl.kernels.dense.projection import project
from flydsl.kernels.kimi_k3.checkpoint import slice_of
from flydsl.kernels.kimi_k3.sharded import Shapes, Sharded

_ALIGNMENT = 8  # elements, in 16 bytes


class Batch(NamedTuple):
    """Where each sequence is in the caches."""

    slots: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor


class CacheRule(NamedTuple):
    """What one tensor of a layer's cache must be."""

    dtypes: tuple[torch.dtype, ...]
    free_axes: int  # the leading ones, which may have any size
    shape: tuple[int, ...]  # of the others


def _joined(parts: list[torch.Tensor], device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.cat([part.detach().to(device, dtype) for part in parts])


class DeltaAttention(Sharded):
    """Its cache is a pair: the convolution's last inputs, and the states."""

    stacked: torch.Tensor  # q, k, v, the gate, f_a and beta
    conv: torch.Tensor
    f_b: torch.Tensor
    a_log: torch.Tensor
    forget_bias: torch.Tensor
    norm: torch.Tensor
    output: torch.Tensor

    def __init__(self, config: KimiK3Config, group: dist.ProcessGroup | None, device: torch.device | str | None):
        super().__init__(group, device)
        self.config = config
        self._heads = config.own_part("num_heads", self.rank, self.ranks)
        heads = len(self._heads)
        width = heads * HEAD_DIM
        self._widths = [3 * width, width, HEAD_DIM, heads, -heads % _ALIGNMENT]
        self.cache_rules = [
            CacheRule((torch.bfloat16,), 1, (3 * width, TAPS - 1)),
            CacheRule((torch.float32, torch.bfloat16), 1, (heads, HEAD_DIM, HEAD_DIM)),
        ]
        self._add_zeros("stacked", sum(self._widths), config.moe.hidden_dim)
        self._add_zeros("conv", 3 * width, TAPS)
        self._add_zeros("f_b", width, HEAD_DIM)
        self._add_zeros("a_log", heads, dtype=torch.float32)
        self._add_zeros("forget_bias", width, dtype=torch.float32)
        self._add_zeros("norm", HEAD_DIM)
        self._add_zeros("output", config.moe.hidden_dim, width)

    def new_cache(self, slots: int, pages: int, page_size: int) -> tuple[torch.Tensor, ...]:
        inputs = self.conv.new_zeros(slots, TAPS - 1, len(self.conv)).mT
        return inputs, self.forget_bias.new_zeros(slots, len(self._heads), HEAD_DIM, HEAD_DIM)

    def forward(self, x: torch.Tensor, cache: tuple[torch.Tensor, ...], batch: Batch) -> torch.Tensor:
        conv_state, state = cache
        qkv, gate, f_a, beta, _ = torch.split(project(x, self.stacked), self._widths, 1)
        forgetting = f_a, self.f_b, beta, self.a_log, self.forget_bias
        bound = self.config.gate_lower_bound
        options = bound or 0.0, bound is not None, self.config.moe.eps, True
        slots = batch.slots, batch.slots
        attended = kda_op(state, qkv, self.conv, conv_state, *forgetting, *slots, gate, self.norm, *options)
        return self._summed(project(attended.flatten(1), self.output, releases_early=True))

    def _needed_shapes(self) -> Shapes:
        hidden = self.config.moe.hidden_dim
        heads = self.config.num_heads
        width = heads * HEAD_DIM
        return {
            **{f"{name}_proj.weight": (width, hidden) for name in "qkvg"},
            **{f"{name}_conv1d.weight": (width, 1, TAPS) for name in "qkv"},
            "f_a_proj.weight": (HEAD_DIM, hidden),
            "f_b_proj.weight": (width, HEAD_DIM),
            "b_proj.weight": (heads, hidden),
            "A_log": (range(heads, max(heads, HEAD_DIM) + 1),),  # the checkpoint pads it
            "dt_bias": (width,),
            "o_norm.weight": (HEAD_DIM,),
            "o_proj.weight": (hidden, width),
        }

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        heads = slice_of(self._heads)
        own = slice_of(self._heads, HEAD_DIM)
        betas = given["b_proj.weight"][heads]
        padding = betas.new_zeros(self._widths[-1], betas.shape[1])
        projections = [given[f"{name}_proj.weight"][own] for name in "qkvg"]
        return {
            "stacked": _joined([*projections, given["f_a_proj.weight"], betas, padding], device),
            "conv": _joined([given[f"{name}_conv1d.weight"][own, 0] for name in "qkv"], device),
            "f_b": _joined([given["f_b_proj.weight"][own]], device),
            "a_log": _joined([given["A_log"][heads]], device, torch.float32),
            "forget_bias": _joined([given["dt_bias"][own]], device, torch.float32),
            "norm": _joined([given["o_norm.weight"]], device),
            "output": _joined([given["o_proj.weight"][:, own]], device),
        }


class LatentAttention(Sharded):
    """Its cache has just the pages."""

    stacked: torch.Tensor  # q_a, kv_a and the gate
    norms: torch.Tensor  # of q_a and kv_a
    q_b: torch.Tensor
    kv_b: torch.Tensor  # each head's key matrix and value matrix
    output: torch.Tensor

    def __init__(self, config: KimiK3Config, group: dist.ProcessGroup | None, device: torch.device | str | None):
        super().__init__(group, device)
        self.config = config
        self._heads = config.own_part("num_heads", self.rank, self.ranks)
        heads = len(self._heads)
        self._widths = [config.q_lora_rank + ROW, heads * HEAD_DIM]
        self.cache_rules = [CacheRule((torch.bfloat16,), 2, (ROW,))]
        self._add_zeros("stacked", sum(self._widths), config.moe.hidden_dim)
        self._add_zeros("norms", config.q_lora_rank + LATENT)
        self._add_zeros("q_b", heads * QUERY_DIM, config.q_lora_rank)
        self._add_zeros("kv_b", heads, 2, HEAD_DIM, LATENT)
        self._add_zeros("output", config.moe.hidden_dim, heads * HEAD_DIM)

    def new_cache(self, slots: int, pages: int, page_size: int) -> tuple[torch.Tensor, ...]:
        return (self.kv_b.new_zeros(pages, page_size, ROW),)

    def forward(self, x: torch.Tensor, cache: tuple[torch.Tensor, ...], batch: Batch) -> torch.Tensor:
        config = self.config
        (pages,) = cache
        rows = pages, batch.block_table, batch.lengths
        compressed, gate = torch.split(project(x, self.stacked), self._widths, 1)
        q_a = append_latent(config.q_lora_rank, compressed, self.norms, config.moe.eps, *rows)
        q = project(q_a, self.q_b).view(len(x), len(self._heads), QUERY_DIM)
        attended = mla_op(latent_queries(q, self.kv_b[:, 0]), *rows, QUERY_DIM**-0.5, True)
        values = gated_values(attended, self.kv_b[:, 1], gate)
        return self._summed(project(values, self.output, releases_early=True))

    def _needed_shapes(self) -> Shapes:
        hidden = self.config.moe.hidden_dim
        heads = self.config.num_heads
        rank = self.config.q_lora_rank
        return {
            "q_a_proj.weight": (rank, hidden),
            "q_a_layernorm.weight": (rank,),
            "q_b_proj.weight": (heads * QUERY_DIM, rank),
            "kv_a_proj_with_mqa.weight": (ROW, hidden),
            "kv_a_layernorm.weight": (LATENT,),
            "kv_b_proj.weight": (heads * 2 * HEAD_DIM, LATENT),
            "g_proj.weight": (heads * HEAD_DIM, hidden),
            "o_proj.weight": (hidden, heads * HEAD_DIM),
        }

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        own = slice_of(self._heads, HEAD_DIM)
        projections = [given["q_a_proj.weight"], given["kv_a_proj_with_mqa.weight"], given["g_proj.weight"][own]]
        matrices = given["kv_b_proj.weight"][slice_of(self._heads, 2 * HEAD_DIM)]
        return {
            "stacked": _joined(projections, device),
            "norms": _joined([given["q_a_layernorm.weight"], given["kv_a_layernorm.weight"]], device),
            "q_b": _joined([given["q_b_proj.weight"][slice_of(self._heads, QUERY_DIM)]], device),
            "kv_b": _joined([matrices], device).view(self.kv_b.shape),
            "output": _joined([given["o_proj.weight"][:, own]], device),
        }


class DenseMLP(Sharded):
    stacked: torch.Tensor  # as `stack_weights` makes it
    down: torch.Tensor

    def __init__(self, config: KimiK3Config, group: dist.ProcessGroup | None, device: torch.device | str | None):
        super().__init__(group, device)
        self.config = config
        self._inner = config.own_part("dense_intermediate_dim", self.rank, self.ranks)
        self._add_zeros("stacked", 2 * len(self._inner), config.moe.hidden_dim)
        self._add_zeros("down", config.moe.hidden_dim, len(self._inner))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """It is a mixture-of-experts layer's shared experts, with no latent and no router beside them."""
        moe = self.config.moe
        betas = moe.situ_beta, moe.situ_linear_beta
        out, _, _ = layer_inputs(x, self.stacked, self.down, 0, 0, *betas)
        return self._summed(out)

    def _needed_shapes(self) -> Shapes:
        shape = self.config.dense_intermediate_dim, self.config.moe.hidden_dim
        return {"gate_proj.weight": shape, "up_proj.weight": shape, "down_proj.weight": shape[::-1]}

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        own = slice_of(self._inner)
        gate, up = (_joined([given[f"{name}_proj.weight"][own]], device) for name in ("gate", "up"))
        nothing = gate[:0]
        return {
            "stacked": stack_weights(gate, up, nothing, nothing),
            "down": _joined([given["down_proj.weight"][:, own]], device),
        }
