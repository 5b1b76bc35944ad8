"""The decoder's caches, and the checks of a call, which are all made before any layer writes to them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from flydsl.kernels.attention.mla import check_room
from flydsl.kernels.decoder.sublayers import Batch, CacheRule, DeltaAttention, LatentAttention


@dataclass(frozen=True)
class KimiK3Caches:
    """For each layer, KDA's `conv_state` and `state`, or else MLA's pages alone, as those operators take them."""

    layers: Sequence[tuple[torch.Tensor, ...]]

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Sequence):
            raise TypeError(f"layers must be a list with each layer's cache, got {type(self.layers).__name__}")
        owners: dict[int, int] = {}  # the layer of each pool
        for index, tensors in enumerate(self.layers):
            if not isinstance(tensors, (tuple, list)) or not all(isinstance(each, torch.Tensor) for each in tensors):
                raise TypeError(f"the cache of layer {index} must be a tuple of tensors")
            if len({each.shape[:1] for each in tensors}) > 1:
                shapes = " and ".join(str(list(each.shape)) for each in tensors)
                raise ValueError(f"the states of layer {index} must have as many slots as each other, got {shapes}")
            for pool in tensors:
                if any(stride == 0 and size > 1 for size, stride in zip(pool.shape, pool.stride())):
                    raise ValueError(f"elements of layer {index}'s cache share memory: strides {pool.stride()}")
                if (owner := owners.setdefault(pool.data_ptr() or id(pool), index)) != index:  # meta has no address
                    raise ValueError(f"layers {owner} and {index} have the same pool, and each needs its own")

    def clear(self, slot: int) -> None:
        """Readies a slot for a new sequence. Pages need no clearing."""
        slot = operator.index(slot)
        pools = [pool for tensors in self.layers if len(tensors) > 1 for pool in tensors]
        for pool in pools:
            if not 0 <= slot < len(pool):  # -1 pads a batch, and must not clear the last sequence
                raise ValueError(f"slot must be from 0 to {len(pool) - 1}, got {slot}")
        for pool in pools:
            pool[slot] = 0


def check_call(
    tokens: torch.Tensor, caches: KimiK3Caches, batch: Batch, attentions: Sequence[DeltaAttention | LatentAttention]
) -> None:
    device = attentions[0].stacked.device
    for name, tensor in {"tokens": tokens, **batch._asdict()}.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
        axes = ["sequences", "pages"] if name == "block_table" else ["sequences"]
        if tensor.ndim != len(axes) or len(tensor) != len(tokens):
            sizes = f"{list(tensor.shape)}, and tokens {list(tokens.shape)}"
            raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {sizes}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the decoder is on {device}")
    if not isinstance(caches, KimiK3Caches):
        raise TypeError(f"caches must be a KimiK3Caches, as new_caches makes, got {type(caches).__name__}")
    if len(caches.layers) != len(attentions):
        raise ValueError(f"the caches are for {len(caches.layers)} layers, and the decoder has {len(attentions)}")
    for index, (tensors, attention) in enumerate(zip(caches.layers, attentions)):
        if not _suits(tensors, attention.cache_rules, device):
            found = ", ".join(f"{each.dtype} {list(each.shape)} on {each.device}" for each in tensors)
            raise ValueError(f"the cache of layer {index} is not as this decoder's new_caches makes it: {found}")
        if isinstance(attention, LatentAttention):
            check_room(batch.block_table, page_size=tensors[0].shape[1])


def _suits(tensors: Sequence[torch.Tensor], rules: Sequence[CacheRule], device: torch.device) -> bool:
    return len(tensors) == len(rules) and all(
        tensor.dtype in rule.dtypes
        and tensor.shape[rule.free_axes :] == rule.shape
        and tensor.device == device
        and tensor.numel()
        for tensor, rule in zip(tensors, rules)
    )
