"""The layer's tensors as Kimi-K3's checkpoint has them, and how one rank's buffers are made of those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from flydsl.kernels.dense.layer_inputs import stack_weights
from flydsl.kernels.experts.prepared import prepare_experts
from flydsl.kernels.formats.catalogue import FLOATS, FORMATS
from flydsl.kernels.formats.mxfp4 import GROUP, PER_BYTE
from flydsl.kernels.kimi_k3.config import KimiK3MoEConfig, Shard

_MXFP4 = FORMATS["mxfp4"]
_EXPERT_TYPES = {"weight_packed": _MXFP4.types, "weight_scale": _MXFP4.scale_types}  # all the others are floats
_EVERY_ROW = slice(None)

Shapes = dict[str, tuple[int | range, ...]]  # by name. A range stands for any size in it


def shapes_of(config: KimiK3MoEConfig, experts: range) -> Shapes:
    """By name, those of the dense tensors and of these experts'. In an expert, w1 is the gate, w3 up and w2 down."""
    hidden = config.hidden_dim
    latent = config.latent_dim
    inner = config.intermediate_dim
    shapes: Shapes = {
        "gate.weight": (config.num_experts, hidden),
        "gate.e_score_correction_bias": (config.num_experts,),
        "routed_expert_down_proj.weight": (latent, hidden),
        "routed_expert_norm.weight": (latent,),
        "routed_expert_up_proj.weight": (hidden, latent),
        "shared_experts.gate_proj.weight": (config.shared_intermediate_dim, hidden),
        "shared_experts.up_proj.weight": (config.shared_intermediate_dim, hidden),
        "shared_experts.down_proj.weight": (hidden, config.shared_intermediate_dim),
    }
    for expert in experts:
        for name, rows, depth in (("w1", inner, latent), ("w3", inner, latent), ("w2", latent, inner)):
            shapes[f"experts.{expert}.{name}.weight_packed"] = rows, depth // PER_BYTE
            shapes[f"experts.{expert}.{name}.weight_scale"] = rows, depth // GROUP
    return shapes


def refuse(given: Mapping[str, Any], shapes: Shapes) -> str | None:
    """What is wrong with the first of the needed tensors that cannot be loaded, if there is one."""
    for name, shape in shapes.items():
        tensor = given.get(name)
        allowed = _EXPERT_TYPES.get(name.rpartition(".")[2], FLOATS)
        if tensor is None:
            return f"{name} is missing, and a module's tensors must be loaded all at once"
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in allowed:
            return f"{name} must be {' or '.join(map(str, allowed))}, got {getattr(tensor, 'dtype', type(tensor))}"
        sizes = [wanted if isinstance(wanted, range) else [wanted] for wanted in shape]
        if tensor.ndim != len(shape) or any(size not in wanted for size, wanted in zip(tensor.shape, sizes)):
            return f"{name} must have shape {[wanted[0] for wanted in sizes]}, got {list(tensor.shape)}"
    return None


def buffers_from(given: Mapping[str, torch.Tensor], shard: Shard, device: torch.device) -> dict[str, torch.Tensor]:
    """One rank's weights. Tensors are cut before they are moved, so a mapped file is read only where needed."""

    def dense(name: str, *index: slice) -> torch.Tensor:
        return given[f"{name}.weight"].detach()[index].to(device, torch.bfloat16).contiguous()

    def of_experts(names: list[str], *index: slice) -> torch.Tensor:
        """[experts, rows, bytes], with the rows of the named matrices one after the other."""
        tensors = [given[f"experts.{expert}.{name}"] for expert in shard.experts for name in names]
        stacked = torch.stack([tensor.view(torch.uint8)[index] for tensor in tensors]).to(device)
        return stacked.view(len(shard.experts), -1, stacked.shape[-1])

    experts = prepare_experts(
        w1=of_experts(["w1.weight_packed", "w3.weight_packed"], slice_of(shard.inner)),
        w2=of_experts(["w2.weight_packed"], _EVERY_ROW, _packed_slice(shard.inner, PER_BYTE)),
        w1_scale=of_experts(["w1.weight_scale", "w3.weight_scale"], slice_of(shard.inner)),
        w2_scale=of_experts(["w2.weight_scale"], _EVERY_ROW, _packed_slice(shard.inner, GROUP)),
        inplace=True,
    )
    stacked = stack_weights(
        gate=dense("shared_experts.gate_proj", slice_of(shard.shared)),
        up=dense("shared_experts.up_proj", slice_of(shard.shared)),
        latent=dense("routed_expert_down_proj"),
        router=dense("gate"),
    )
    return {
        "stacked": stacked,
        "router_bias": given["gate.e_score_correction_bias"].detach().to(device, torch.float32),
        "shared_down": dense("shared_experts.down_proj", _EVERY_ROW, slice_of(shard.shared)),
        "norm_weight": dense("routed_expert_norm"),
        "latent_up": dense("routed_expert_up_proj"),
        **{name: tensor.view(torch.uint8) for name, tensor in experts.tensors().items()},
    }


def slice_of(items: range, elements_each: int = 1) -> slice:
    """Of an axis that has so many elements for each item."""
    return slice(items.start * elements_each, items.stop * elements_each)


def _packed_slice(elements: range, per_item: int) -> slice:
    """Of an axis that has one item for so many elements."""
    return slice(elements.start // per_item, elements.stop // per_item)
