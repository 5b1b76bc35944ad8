"""An experts module's parameters, as the kernels take them.

Weights of 8 and 16 bits are read where they lie at each call, so no change to them can be missed. Those of 4 bits are
repacked as the model loads, and then have other names, so that nothing takes them for a checkpoint's.
"""

from __future__ import annotations

from typing import Any

import torch

from flydsl.kernels.experts.prepared import PreparedExperts, prepare_experts
from flydsl.kernels.formats import catalogue
from flydsl.kernels.formats.catalogue import FORMATS
from flydsl.kernels.integrations import packings
from flydsl.kernels.integrations.transformers.gates import is_alternating

# What follows a projection's name in that of each of its parameters, and their roles.
ROLES = {
    **dict.fromkeys(("", "_packed", "_blocks"), ""),
    **dict.fromkeys(("_scale", "_scale_inv", "_scales"), "_scale"),
    "_zero_point": "_zero",
    "_global_scale": "_global_scale",
    "_bias": "_bias",
}
_REPACKED = "repacked_v1_"
_ALIGNMENT = 16


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it goes through transformers' registry."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def is_gated(module: Any) -> bool:
    return getattr(module, "has_gate", True)


def projections(module: Any) -> dict[str, str]:
    return {"w1": "gate_up_proj" if is_gated(module) else "up_proj", "w2": "down_proj"}


def parameter_names(module: Any) -> dict[str, str]:
    """By the argument of `prepare_experts` that each is for."""
    return {
        matrix + role: projection + suffix
        for matrix, projection in projections(module).items()
        for suffix, role in ROLES.items()
        if getattr(module, projection + suffix, None) is not None
    }


def _in_checkpoint_layout(module: Any) -> dict[str, torch.Tensor]:
    names = parameter_names(module)
    tensors = {argument: getattr(module, name) for argument, name in names.items()}
    if names["w1"].endswith("_packed"):
        return packings.COMPRESSED_TENSORS.read_both(tensors)
    if names["w1"].endswith("_blocks"):  # gpt-oss's, with an axis for the bytes of a group
        tensors |= {matrix: tensors[matrix].flatten(2) for matrix in ("w1", "w2")}
    elif module.is_transposed:
        tensors |= {matrix: tensors[matrix].mT for matrix in ("w1", "w2")}
    return packings.PLAIN.read_both(tensors) if "w1_scale" in tensors else tensors


def experts_of(module: Any, *, inplace: bool = False) -> PreparedExperts:
    """Weights of 4 bits that `repack` has not seen, such as those on disk, are repacked into a copy."""
    if is_repacked(module):
        layout, types = module.flydsl_repacked
        tensors = {name: getattr(module, _REPACKED + name).view(dtype) for name, dtype in types.items()}
        return PreparedExperts(**tensors, layout=layout)
    given: dict[str, Any] = _in_checkpoint_layout(module)
    alternating = is_alternating(module)
    if given["w1"].dtype in catalogue.BYTES:
        return prepare_experts(**given, gated=is_gated(module), alternating=alternating, inplace=inplace)
    return PreparedExperts(**given, layout=catalogue.ALTERNATING if alternating else catalogue.PLAIN)


def is_repacked(module: Any) -> bool:
    return getattr(module, "flydsl_repacked", None) is not None


def hold(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))


def settle(module: Any) -> None:
    """Lays weights that have just been loaded out for the kernels, in no more memory than they had."""
    names = parameter_names(module)
    if is_repacked(module) or any(type(each.data) is not torch.Tensor or each.is_meta for each in module.parameters()):
        return
    for parameter in module.parameters():
        if parameter.data_ptr() % _ALIGNMENT:  # as in a file that is mapped into memory
            parameter.data = parameter.data.clone()
    experts = experts_of(module, inplace=True)
    if FORMATS[experts.format].is_repacked:
        for name in names.values():
            delattr(module, name)
        for name, tensor in experts.tensors().items():  # as bytes, which `model.to(dtype)` leaves alone
            hold(module, _REPACKED + name, tensor.view(torch.uint8))
        module.flydsl_repacked = experts.layout, {name: tensor.dtype for name, tensor in experts.tensors().items()}
    elif module.is_transposed:  # the same values, with each row of a projection in one piece
        for matrix in ("w1", "w2"):
            getattr(module, names[matrix]).data = getattr(experts, matrix).detach().contiguous().mT


def remove_all(module: Any) -> None:
    for name in [name for name, _ in module.named_parameters(recurse=False)]:
        if name.startswith((_REPACKED, *projections(module).values())) and not name.endswith("activation_scale"):
            delattr(module, name)
    module.flydsl_repacked = None
