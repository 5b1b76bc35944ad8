"""An experts module's parameters, as the kernels take them.

Weights of 8 and 16 bits are read where they lie at each call, so no change to them can be missed. Those of 4 bits are
repacked as the model loads, and then have other names, so that nothing takes them for a checkpoint's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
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


def _candidates(first_projection: str) -> tuple[tuple[str, str], ...]:
    named = ("w1", first_projection), ("w2", "down_proj")
    return tuple((matrix + role, projection + suffix) for matrix, projection in named for suffix, role in ROLES.items())


_CANDIDATES = {True: _candidates("gate_up_proj"), False: _candidates("up_proj")}  # by whether there is a gate


def parameter_names(module: Any) -> dict[str, str]:
    """By the argument of `prepare_experts` that each is for."""
    # A module takes 2 µs to say that it lacks an attribute, so only those that it may have are asked for.
    known = {*module._parameters, *module._buffers, *module._modules.get("parametrizations", ())}
    plain = module.__dict__
    present = [(argument, name) for argument, name in _CANDIDATES[is_gated(module)] if name in known or name in plain]
    return {argument: name for argument, name in present if getattr(module, name) is not None}


@dataclass(frozen=True)
class Storage:
    """How to read a module's tensors as experts. It has text for lists, by which a replayed call is sooner found."""

    arguments: str  # of `prepare_experts`, one for each tensor
    suffix: str = ""  # of the name of the first projection's weights
    is_gated: bool = True
    is_alternating: bool = False
    is_transposed: bool = False
    repacked_layout: str | None = None
    repacked_types: str = ""  # one for each tensor

    def experts(self, tensors: Sequence[torch.Tensor], *, inplace: bool = False) -> PreparedExperts:
        """Weights of 4 bits that `settle` has not seen, such as those on disk, are repacked into a copy."""
        named = dict(zip(self.arguments.split(), tensors))
        if self.repacked_layout is not None:
            types = (getattr(torch, name) for name in self.repacked_types.split())
            typed = {argument: tensor.view(dtype) for (argument, tensor), dtype in zip(named.items(), types)}
            return PreparedExperts(**typed, layout=self.repacked_layout)
        given: dict[str, Any] = self._in_checkpoint_layout(named)
        if given["w1"].dtype in catalogue.BYTES:
            return prepare_experts(**given, gated=self.is_gated, alternating=self.is_alternating, inplace=inplace)
        return PreparedExperts(**given, layout=catalogue.ALTERNATING if self.is_alternating else catalogue.PLAIN)

    def _in_checkpoint_layout(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.suffix == "packed":
            return packings.COMPRESSED_TENSORS.read_both(tensors)
        if self.suffix == "blocks":  # gpt-oss's, with an axis for the bytes of a group
            tensors |= {matrix: tensors[matrix].flatten(2) for matrix in ("w1", "w2")}
        elif self.is_transposed:
            tensors |= {matrix: tensors[matrix].mT for matrix in ("w1", "w2")}
        return packings.PLAIN.read_both(tensors) if "w1_scale" in tensors else tensors


def stored_in(module: Any) -> tuple[Storage, list[torch.Tensor]]:
    if is_repacked(module):
        storage = module.flydsl_repacked
        return storage, [getattr(module, _REPACKED + argument) for argument in storage.arguments.split()]
    names = parameter_names(module)
    suffix = names["w1"].rpartition("_")[2]
    storage = Storage(" ".join(names), suffix, is_gated(module), is_alternating(module), module.is_transposed)
    return storage, [getattr(module, name) for name in names.values()]


def experts_of(module: Any, *, inplace: bool = False) -> PreparedExperts:
    storage, tensors = stored_in(module)
    return storage.experts(tensors, inplace=inplace)


def is_repacked(module: Any) -> bool:
    return module.__dict__.get("flydsl_repacked") is not None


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
        types = " ".join(str(tensor.dtype).removeprefix("torch.") for tensor in experts.tensors().values())
        module.flydsl_repacked = Storage(
            " ".join(experts.tensors()), repacked_layout=experts.layout, repacked_types=types
        )
    elif module.is_transposed:  # the same values, with each row of a projection in one piece
        for matrix in ("w1", "w2"):
            getattr(module, names[matrix]).data = getattr(experts, matrix).detach().contiguous().mT


def remove_all(module: Any) -> None:
    for name in [name for name, _ in module.named_parameters(recurse=False)]:
        if name.startswith((_REPACKED, *projections(module).values())) and not name.endswith("activation_scale"):
            delattr(module, name)
    module.flydsl_repacked = None
