"""Converts the packings that quantising tools write into what `prepare_experts` takes.

Each converter takes tensors as its tool names them, with any leading axes, such as one for the experts.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from flydsl.kernels.formats import catalogue, fp8
from flydsl.kernels.formats.paired import NO_ZERO_POINT, PER_WORD
from flydsl.kernels.formats.repacking import pack_nibbles, unpack_nibbles

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # for each of eight neighbouring rows, its nibble in the word
_SIGN_BIT = 8  # of a nibble: flipping it turns two's complement into a code that is 8 more


class QuantizedWeights(NamedTuple):
    """Matrices [..., N, K] in one of `prepare_experts`' formats. It takes this in place of `w1` or `w2`."""

    weight: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


def _check_type(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be a tensor of {wanted}, got {getattr(tensor, 'dtype', type(tensor).__name__)}")


def _check(
    name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...] | None = None
) -> None:
    """With no `shape`, it must have two axes or more."""
    _check_type(name, tensor, dtypes)
    if shape is None and (tensor.ndim < 2 or not tensor.numel()):
        raise ValueError(f"{name} must be a matrix, or a stack of them, got shape {tuple(tensor.shape)}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to suit the other tensors, got {tuple(tensor.shape)}")


def _check_absent(format: str, **tensors: torch.Tensor | None) -> None:
    """To ignore one would give other weights than the checkpoint means."""
    for name, tensor in tensors.items():
        if tensor is not None:
            raise TypeError(f"{name} must be None for {format} weights")


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Words [..., J] as [..., 8J], lowest first."""
    return unpack_nibbles(_bytes(words))


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.detach().contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _transposed(x: torch.Tensor) -> torch.Tensor:
    return x.detach().mT.contiguous()


def _check_groups(scales: torch.Tensor, qzeros: torch.Tensor | None, leading: list[int], rows: int) -> None:
    """As AWQ and GPTQ both have them."""
    _check("scales", scales, catalogue.FLOATS)
    groups = scales.shape[-2]
    _check("scales", scales, catalogue.FLOATS, (*leading, groups, rows))
    if qzeros is not None:
        _check("qzeros", qzeros, (torch.int32,), (*leading, groups, rows // PER_WORD))


def _unless_all_eight(zeros: torch.Tensor) -> torch.Tensor | None:
    """Symmetric weights are read faster without their zero points."""
    return None if not zeros.is_meta and bool((zeros == NO_ZERO_POINT).all()) else zeros


def from_awq(qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor) -> QuantizedWeights:
    """AutoAWQ's "gemm" packing: `qweight` [K, N / 8], `qzeros` [K / G, N / 8] and `scales` [K / G, N]."""

    def by_row(words: torch.Tensor) -> torch.Tensor:
        in_order = _nibbles(words).view(*words.shape, PER_WORD)[..., _AWQ_PLACES]
        return _transposed(in_order.flatten(-2))

    _check("qweight", qweight, (torch.int32,))
    _check("qzeros", qzeros, (torch.int32,))
    *leading, _, row_words = qweight.shape
    _check_groups(scales, qzeros, leading, PER_WORD * row_words)
    return QuantizedWeights(pack_nibbles(by_row(qweight)), _transposed(scales), by_row(qzeros))


def from_gptq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor | None,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
) -> QuantizedWeights:
    """GPTQ's 4-bit packing: `qweight` [K / 8, N], `qzeros` [K / G, N / 8] or None if symmetric, `scales` [K / G, N].

    `checkpoint_format` is as in its configuration: "gptq" stores each zero point less 1, and "gptq_v2" as it is.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(f"checkpoint_format must be 'gptq' or 'gptq_v2', got {checkpoint_format!r}")
    _check("qweight", qweight, (torch.int32,))
    *leading, depth_words, rows = qweight.shape
    _check_groups(scales, qzeros, leading, rows)
    _check_order("g_idx", g_idx, PER_WORD * depth_words, scales.shape[-2])
    zeros = None
    if qzeros is not None:
        shortfall = 1 if checkpoint_format == "gptq" else 0
        zeros = _unless_all_eight(_transposed((_nibbles(qzeros) + shortfall) & 15))
    return QuantizedWeights(_bytes(qweight.mT), _transposed(scales), zeros)


def _check_order(name: str, g_idx: torch.Tensor | None, depth: int, groups: int) -> None:
    if g_idx is None:
        return
    _check_type(name, g_idx, (torch.int32, torch.int64))
    if g_idx.shape[-1:] != (depth,):
        raise ValueError(f"{name} must have an element for each of the {depth} columns, got shape {tuple(g_idx.shape)}")
    if g_idx.is_meta:
        return
    in_order = torch.arange(depth, device=g_idx.device) // (catalogue.block_length(depth, groups, "int4") or depth)
    if bool((g_idx != in_order).any()):
        raise ValueError(
            f"{name} must put neighbouring columns in equal groups, but this checkpoint's are not so: "
            "quantise with desc_act=False or static_groups=True, or for compressed-tensors with actorder='weight'"
        )


def _by_matrix(scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """FP8's scales with two axes of their own, where a tool gives a matrix one number, or one for each row."""
    leading = weight.shape[:-2]
    if not isinstance(scale, torch.Tensor):
        raise TypeError(f"weight_scale must be a tensor, got {type(scale).__name__}")
    if scale.ndim == weight.ndim + 2:  # ModelOpt's blocks are [N / 128, 1, K / 128, 1]
        scale = scale.squeeze((-3, -1))
    if scale.ndim == weight.ndim:
        return scale
    if scale.shape[: len(leading)] != leading or scale.ndim > weight.ndim:
        raise ValueError(
            f"weight_scale must have the leading axes {tuple(leading)} of weight, and at most two more, "
            f"got shape {tuple(scale.shape)}"
        )
    return scale.reshape(*leading, -1, 1)


def from_compressed_tensors(
    weight_packed: torch.Tensor,
    weight_scale: torch.Tensor,
    weight_zero_point: torch.Tensor | None = None,
    *,
    weight_global_scale: torch.Tensor | None = None,
    weight_g_idx: torch.Tensor | None = None,
) -> QuantizedWeights:
    """Its 4-bit "pack-quantized", "nvfp4-pack-quantized" and "mxfp4-pack-quantized", or an FP8 `weight`.

    Its global scale divides the others, so the result has the reciprocal.
    """
    _check("weight_packed", weight_packed, (torch.int32, torch.uint8, *fp8.TYPES))
    *leading, rows, row_items = weight_packed.shape
    if weight_packed.dtype in fp8.TYPES:
        _check_absent("FP8", weight_zero_point=weight_zero_point, weight_global_scale=weight_global_scale)
        scale = _by_matrix(weight_scale, weight_packed)
        _check_order("weight_g_idx", weight_g_idx, row_items, scale.shape[-1])
        return QuantizedWeights(weight_packed, scale)

    if weight_packed.dtype is torch.uint8:
        _check_absent("FP4", weight_zero_point=weight_zero_point)
        _check("weight_scale", weight_scale, (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8))
        _check_order("weight_g_idx", weight_g_idx, 2 * row_items, weight_scale.shape[-1])
        global_scale = None
        if weight_global_scale is not None:
            _check_type("weight_global_scale", weight_global_scale, (*catalogue.FLOATS, torch.float64))
            global_scale = weight_global_scale.detach().float().reciprocal()
        elif weight_scale.dtype is torch.float8_e4m3fn:
            raise TypeError("NVFP4 weights need weight_global_scale")
        return QuantizedWeights(weight_packed, weight_scale, global_scale=global_scale)

    _check_absent("int4", weight_global_scale=weight_global_scale)
    _check("weight_scale", weight_scale, catalogue.FLOATS)
    groups = weight_scale.shape[-1]
    _check("weight_scale", weight_scale, catalogue.FLOATS, (*leading, rows, groups))
    _check_order("weight_g_idx", weight_g_idx, PER_WORD * row_items, groups)
    zeros = None
    if weight_zero_point is not None:  # packed down the rows, and like the weights 8 more than they mean
        _check("weight_zero_point", weight_zero_point, (torch.int32,), (*leading, rows // PER_WORD, groups))
        zeros = _transposed(_nibbles(weight_zero_point.mT))
    return QuantizedWeights(_bytes(weight_packed), weight_scale, zeros)


def from_modelopt(
    weight: torch.Tensor, weight_scale: torch.Tensor, weight_scale_2: torch.Tensor | None = None
) -> QuantizedWeights:
    """Its NVFP4, its FP8, or its INT4, whose bytes [N / 2, K] hold signed values of two neighbouring rows.

    An AWQ checkpoint's `pre_quant_scale` is not a part of the weights: fold it into the model first.
    """
    _check("weight", weight, (torch.uint8, *fp8.TYPES))
    if weight.dtype in fp8.TYPES:
        _check_absent("FP8", weight_scale_2=weight_scale_2)
        return QuantizedWeights(weight, _by_matrix(weight_scale, weight))
    _check("weight_scale", weight_scale, (torch.float8_e4m3fn, *catalogue.FLOATS))
    if weight_scale.dtype is torch.float8_e4m3fn:
        if weight_scale_2 is None:
            raise TypeError("NVFP4 weights need weight_scale_2")
        return QuantizedWeights(weight, weight_scale, global_scale=weight_scale_2)

    _check_absent("INT4", weight_scale_2=weight_scale_2)
    *leading, row_pairs, _ = weight.shape
    _check("weight_scale", weight_scale, catalogue.FLOATS, (*leading, 2 * row_pairs, weight_scale.shape[-1]))
    codes = unpack_nibbles(weight.detach().mT).mT ^ _SIGN_BIT
    return QuantizedWeights(pack_nibbles(codes).contiguous(), weight_scale)
