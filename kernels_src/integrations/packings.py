"""How engines hold a projection's tensors once they are loaded, and the way from there to `prepare_experts` and back.

Each tensor has a *role*, which is the suffix of the argument that takes it: "" for the weights, "_scale" and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from flydsl.kernels.formats import catalogue, checkpoints, fp8
from flydsl.kernels.formats.checkpoints import QuantizedWeights
from flydsl.kernels.formats.repacking import pack_nibbles, unpack_nibbles

Tensors = Mapping[str, torch.Tensor]  # by role

QUANTIZED_ROLES = "", "_scale", "_zero", "_global_scale"  # of the fields of `QuantizedWeights`

_AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # for each nibble of a word, its row among eight neighbours


class Packing(NamedTuple):
    read: Callable[[Tensors], Tensors]
    write: Callable[[Tensors], Tensors]  # undoes `read` for weights of 4 bits, except that scales keep their new type

    def read_both(self, stored: Tensors) -> dict[str, torch.Tensor]:
        """For tensors that are named as `prepare_experts`' arguments are."""
        return _for_each_matrix(self.read, stored)

    def write_both(self, plain: Tensors) -> dict[str, torch.Tensor]:
        return _for_each_matrix(self.write, plain)


def _for_each_matrix(convert: Callable[[Tensors], Tensors], tensors: Tensors) -> dict[str, torch.Tensor]:
    converted = dict(tensors)
    for matrix in ("w1", "w2"):
        roles = {name.removeprefix(matrix): each for name, each in tensors.items() if name.startswith(matrix)}
        roles.pop("_bias", None)
        converted |= {matrix + role: each for role, each in convert(roles).items()}
    return converted


def _by_role(converted: QuantizedWeights) -> Tensors:
    roles = zip(QUANTIZED_ROLES, converted)
    return {role: tensor for role, tensor in roles if tensor is not None}


def _words(packed: torch.Tensor) -> torch.Tensor:
    return packed.contiguous().view(torch.int32)


def _read_plain(stored: Tensors) -> Tensors:
    weights = stored[""]
    if weights.dtype in fp8.TYPES:
        return _by_role(checkpoints.from_modelopt(weights, stored["_scale"]))
    if weights.dtype in catalogue.BYTES and stored["_scale"].dtype is torch.float32:  # MXFP4's powers of two, widened
        return {**stored, "_scale": stored["_scale"].to(torch.float8_e8m0fnu)}
    return stored


def _read_compressed(stored: Tensors) -> Tensors:
    tensors = stored[""], stored["_scale"], stored.get("_zero")
    return _by_role(checkpoints.from_compressed_tensors(*tensors, weight_global_scale=stored.get("_global_scale")))


def _write_compressed(plain: Tensors) -> Tensors:
    stored = dict(plain)
    if plain["_scale"].dtype in catalogue.FLOATS:
        stored[""] = _words(plain[""])
    if "_zero" in plain:
        stored["_zero"] = _words(pack_nibbles(plain["_zero"].mT)).mT
    if "_global_scale" in plain:
        stored["_global_scale"] = plain["_global_scale"].reciprocal()
    return stored


def _transposed(tensors: Tensors) -> Tensors:
    return {role: tensor.mT for role, tensor in tensors.items()}


def _read_awq(stored: Tensors) -> Tensors:
    return _by_role(checkpoints.from_awq(stored[""], stored["_zero"], stored["_scale"]))


def _write_awq(plain: Tensors) -> Tensors:
    def packed(codes: torch.Tensor) -> torch.Tensor:
        eights = torch.unflatten(codes.mT, -1, (-1, len(_AWQ_ROWS)))
        return _words(pack_nibbles(eights[..., _AWQ_ROWS].flatten(-2)))

    return {"": packed(unpack_nibbles(plain[""])), "_scale": plain["_scale"].mT, "_zero": packed(plain["_zero"])}


def _read_paired_zeros(stored: Tensors) -> Tensors:
    return {**stored, "_zero": unpack_nibbles(stored["_zero"].mT).mT} if "_zero" in stored else stored


def _write_paired_zeros(plain: Tensors) -> Tensors:
    return {**plain, "_zero": pack_nibbles(plain["_zero"].mT).mT} if "_zero" in plain else plain


# 16-bit weights, FP8, MXFP4, and ModelOpt's NVFP4.
PLAIN = Packing(_read_plain, dict)
COMPRESSED_TENSORS = Packing(_read_compressed, _write_compressed)
# compressed-tensors' int4 with every tensor transposed, which without zero points is also GPTQ's.
TRANSPOSED_INT4 = Packing(
    lambda stored: _read_compressed(_transposed(stored)), lambda plain: _transposed(_write_compressed(plain))
)
AWQ = Packing(_read_awq, _write_awq)
# int4 as the kernels take it, except that two neighbouring rows' zero points share a byte.
PAIRED_ZEROS = Packing(_read_paired_zeros, _write_paired_zeros)
