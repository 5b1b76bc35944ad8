"""Conversions to and from MXFP4: FP4 values, with one power-of-two scale for each 32 along the last axis."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.formats import e8m0

GROUP = 32  # elements that share a scale
PER_BYTE = 2

_GROUP_BYTES = GROUP // PER_BYTE
_GROUPS_PER_BLOCK = 128
_LARGEST_EXPONENT = 2  # FP4 ends at 1.5 * 2^2
# With the group's largest magnitude m * 2^n, the scale is 2^(n - 2), doubled if m exceeds this.
_ROUND_UP_ABOVE = {"rounddown": 2.0, "roundup": 1.5, "even": 1.75 - 2**-23, "ceil": 1.0}


def _own_groups() -> fly.Tile:
    """This block's, as a column."""
    return (fly.block_id(0) * _GROUPS_PER_BLOCK + fly.arange(_GROUPS_PER_BLOCK))[:, None]


@fly.kernel
def quantize(x: fly.Tensor, values: fly.Tensor, scales: fly.Tensor, threshold: float) -> None:
    groups = _own_groups()
    members = fly.arange(GROUP)
    elements = x[groups, members].to(fly.f32)
    largest = fly.max(abs(elements), axis=1, keepdims=True).view(fly.i32)
    significand = e8m0.significand_of(largest)
    code = fly.maximum(e8m0.exponent_of(largest) - _LARGEST_EXPONENT + (significand > threshold), 0)
    values[groups, members] = (elements * e8m0.reciprocal(code)).to(fly.f4e2m1)
    is_not_finite = (e8m0.exponent_of(largest) & 0xFF) == e8m0.NAN  # a NaN may have kept its sign
    scales[groups] = e8m0.from_code(fly.where(is_not_finite, e8m0.NAN, code))


@fly.kernel
def dequantize(values: fly.Tensor, scales: fly.Tensor, out: fly.Tensor) -> None:
    groups = _own_groups()
    members = fly.arange(GROUP)
    elements = values.view(fly.f4e2m1)[groups, members].to(fly.f32)
    scale = scales.view(fly.e8m0)[groups].to(fly.f32)
    out[groups, members] = (elements * scale).to(out.dtype)


@fly.op(
    "flydsl::mxfp4_quantize",
    "(x: f32|f16|bf16[G, 32], threshold: float) -> (values: u8[G, 16], scales: u8[G])",
    replayed=True,
)
def _quantize_op(x: torch.Tensor, threshold: float, values: torch.Tensor, scales: torch.Tensor) -> None:
    blocks = fly.cdiv(x.shape[0], _GROUPS_PER_BLOCK)
    quantize[blocks](x, values.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu), threshold)


@fly.op(
    "flydsl::mxfp4_dequantize", "(values: u8[G, 16], scales: u8[G], mut out: f32|f16|bf16[G, 32]) -> ()", replayed=True
)
def _dequantize_op(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    dequantize[fly.cdiv(out.shape[0], _GROUPS_PER_BLOCK)](values, scales, out)


def as_bytes(name: str, tensor: torch.Tensor, *dtypes: torch.dtype) -> torch.Tensor:
    """A tensor's bytes, contiguous. With `dtypes`, it must have one of those types or be plain bytes."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if dtypes and tensor.dtype not in (*dtypes, torch.uint8, torch.int8):
        raise TypeError(f"{name} must be {', '.join(map(str, dtypes))}, torch.uint8 or torch.int8, got {tensor.dtype}")
    if not tensor.ndim:
        raise ValueError(f"{name} must have at least one axis")
    if tensor.element_size() == 1:  # torch cannot copy FP4, so the view comes first
        return tensor.view(torch.uint8).contiguous()
    return tensor.contiguous().view(torch.uint8)


@fly.replayed
def mxfp4_quantize(x: torch.Tensor, round_mode: str = "roundup") -> tuple[torch.Tensor, torch.Tensor]:
    """[..., K] floats as `float4_e2m1fn_x2` [..., K / 2] and `float8_e8m0fnu` scales [..., K / 32].

    `round_mode` is aiter's rule for the scale: "roundup" never saturates, and "rounddown" is the OCP standard's; the
    others are "even" and "ceil". A group that holds an infinity or a NaN gets the scale NaN.
    """
    if round_mode not in _ROUND_UP_ABOVE:
        raise ValueError(f"round_mode must be one of {', '.join(map(repr, _ROUND_UP_ABOVE))}, got {round_mode!r}")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    if not x.ndim or x.shape[-1] % GROUP:
        raise ValueError(f"the last axis of x must be a multiple of {GROUP}, got shape {tuple(x.shape)}")
    values, scales = _quantize_op(x.detach().reshape(-1, GROUP), _ROUND_UP_ABOVE[round_mode])
    *leading, depth = x.shape
    return (
        values.view(*leading, depth // PER_BYTE).view(torch.float4_e2m1fn_x2),
        scales.view(*leading, depth // GROUP).view(torch.float8_e8m0fnu),
    )


def mxfp4_dequantize(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The reverse of `mxfp4_quantize`, for tensors that are not preshuffled. Either may also be given as bytes."""
    if getattr(values, "is_shuffled", False):
        raise ValueError("values is preshuffled, and mxfp4_dequantize takes the plain layout")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"dtype must be float32, float16 or bfloat16, got {dtype}")
    values = as_bytes("values", values, torch.float4_e2m1fn_x2)
    scales = as_bytes("scales", scales, torch.float8_e8m0fnu)
    *leading, row_bytes = values.shape
    groups = row_bytes // _GROUP_BYTES
    rows = values.shape[:-1].numel()
    if row_bytes % _GROUP_BYTES or scales.shape not in ((*leading, groups), (rows, groups)):
        raise ValueError(
            f"values of shape {tuple(values.shape)} need a scale for each 16 bytes of a row, got {tuple(scales.shape)}"
        )
    out = torch.empty(scales.numel(), GROUP, dtype=dtype, device=values.device)
    _dequantize_op(values.view(-1, _GROUP_BYTES), scales.view(-1), out)
    return out.view(*leading, PER_BYTE * row_bytes)
