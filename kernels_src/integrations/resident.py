"""Prepared experts that live in a serving engine's own parameters, so that there is one copy at one address."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from flydsl.kernels.experts.prepared import PreparedExperts, prepare_experts
from flydsl.kernels.formats.catalogue import FORMATS
from flydsl.kernels.formats.repacking import alternate
from flydsl.kernels.integrations.engines import Unserved
from flydsl.kernels.integrations.packings import Packing

# vLLM and SGLang name parameters alike: one of these, and then one of the names of a role.
_PREFIXES = {"w13_": "w1", "w2_": "w2"}
_ROLES = {
    **dict.fromkeys(("weight", "weight_packed", "qweight"), ""),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scales"), "_scale"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "_zero"),
    **dict.fromkeys(("weight_global_scale", "weight_scale_2"), "_global_scale"),
    **dict.fromkeys(("bias", "weight_bias"), "_bias"),
}
# The kernels scale activations as they come, or leave them in 16 bits. Reordered groups are refused earlier.
_UNUSED = "input_scale", "input_global_scale", "weight_shape", "g_idx", "weight_g_idx", "g_idx_sort_indices"


def _parameter_names(layer: torch.nn.Module, without: Collection[str]) -> dict[str, str]:
    """By the argument of `prepare_experts` that each is for."""
    names = {}
    for name, parameter in layer.named_parameters(recurse=False):
        for prefix, matrix in _PREFIXES.items():
            suffix = name.removeprefix(prefix)
            if suffix == name or suffix in _UNUSED or not parameter.numel():
                continue
            if suffix not in _ROLES:
                raise Unserved(f"the kernels have no use for the parameter {name}")
            if _ROLES[suffix] not in without:
                names[matrix + _ROLES[suffix]] = name
    return names


def _store(parameter: torch.Tensor, tensor: torch.Tensor) -> None:
    """Gives the parameter the tensor's type, shape and contents. Its address changes only if they do not fit there."""
    room = max(parameter.nbytes, getattr(parameter, "flydsl_room", 0))
    parameter.flydsl_room = max(room, tensor.nbytes)  # type: ignore[attr-defined]
    if tensor.nbytes > room:
        parameter.data = tensor.contiguous()
        return
    start = parameter.storage_offset() * parameter.element_size()
    memory = parameter.new_empty(0, dtype=torch.uint8).set_(parameter.untyped_storage(), start, [tensor.nbytes], [1])
    if tensor.data_ptr() != memory.data_ptr() or not tensor.is_contiguous():
        memory.copy_(tensor.contiguous().flatten().view(torch.uint8))
    parameter.data = memory.view(tensor.dtype).view(tensor.shape)


class ResidentExperts:
    """Weights of 8 and 16 bits are read where the engine loads them. Those of 4 bits are repacked over themselves."""

    def __init__(
        self, layer: torch.nn.Module, packing: Packing, *, gated: bool, alternating: bool, without: Collection[str] = ()
    ) -> None:
        """The layer's parameters need no contents yet. Those of the roles in `without` are left alone."""
        self._packing = packing
        self._options = {"gated": gated, "alternating": alternating}
        self._names = _parameter_names(layer, without)
        self._as_loaded = {name: torch.empty_like(each, device="meta") for name, each in self._tensors(layer).items()}
        try:
            self.experts = self._prepared(self._as_loaded)
        except (TypeError, ValueError) as error:
            raise Unserved(str(error)) from error
        self.is_repacked = FORMATS[self.experts.format].is_repacked

    def _tensors(self, layer: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {argument: getattr(layer, name).data for argument, name in self._names.items()}

    def _prepared(self, loaded: dict[str, torch.Tensor]) -> PreparedExperts:
        arguments: dict[str, Any] = self._packing.read_both(loaded) | self._options
        return prepare_experts(**arguments, inplace=True)

    def prepare(self, layer: torch.nn.Module) -> None:
        """After each load. vLLM may reload into temporary parameters, which it then copies over the first ones."""
        experts = self._prepared(self._tensors(layer))
        if self.is_repacked:
            for argument, tensor in experts.tensors().items():
                _store(getattr(layer, self._names[argument]), tensor)
            experts = PreparedExperts(**self._tensors(layer), layout=experts.layout)
        if self.experts.w1.is_meta:  # graphs hold these addresses from now on
            self.experts = experts

    def restore(self, layer: torch.nn.Module) -> None:
        """Undoes `prepare`, so that any part of the weights can be loaded again."""
        if not self.is_repacked:
            return
        plain = self.experts.unpack()
        if self._options["alternating"]:
            plain |= {name: alternate(each) for name, each in plain.items() if _has_rows_of_w1(name)}
        for argument, tensor in self._packing.write_both(plain).items():
            loaded = self._as_loaded[argument]
            is_bytes = loaded.element_size() == 1
            tensor = tensor.view(loaded.dtype) if is_bytes else tensor.to(loaded.dtype)
            _store(getattr(layer, self._names[argument]), tensor.reshape(loaded.shape))


def _has_rows_of_w1(argument: str) -> bool:
    return argument.startswith("w1") and not argument.endswith("global_scale")
