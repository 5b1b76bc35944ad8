"""Checks the experts' tensors, and those of a call. Each error names the argument, and says what would be right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.formats import catalogue, fp8, paired
from flydsl.kernels.formats.catalogue import FORMATS, Format
from flydsl.kernels.formats.preshuffled import padded_groups

Tensors = Mapping[str, Any]  # by the names of `prepare_experts`' arguments


class Sizes(NamedTuple):
    experts: int
    parts: int  # of w1
    width: int
    inner: int


class _Matrix(NamedTuple):
    name: str
    experts: int
    parts: int
    rows: int  # of each part
    depth: int


def _listed(items: Any) -> str:
    return " or ".join(map(str, items))


def check_types(tensors: Tensors, asked: object = None) -> Format:
    """Returns the format: the one that is `asked` for, or else the one that w1 and its scales have."""
    w1 = tensors["w1"]
    for name, tensor in tensors.items():
        if tensor is None and name not in ("w1", "w2"):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.device != w1.device:
            raise ValueError(f"{name} is on {tensor.device}, but w1 is on {w1.device}")
    if asked is None:
        form = catalogue.format_of(w1.dtype, getattr(tensors["w1_scale"], "dtype", None))
    elif isinstance(asked, str) and asked in FORMATS:
        form = FORMATS[asked]
    else:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, got {asked!r}")
    if form is None:
        known = dict.fromkeys(dtype for each in FORMATS.values() for dtype in each.types)
        is_words = w1.dtype is torch.int32
        advice = ": convert words with from_awq, from_gptq or from_compressed_tensors" if is_words else ""
        raise TypeError(f"w1 must have one of the types {', '.join(map(str, known))}, got {w1.dtype}{advice}")

    for name, tensor in tensors.items():
        allowed = _allowed_types(name, form, w1.dtype)
        if tensor is None and allowed and name in ("w1_scale", "w2_scale"):
            raise TypeError(f"{form.name} experts need {name}")
        if tensor is not None and tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {_listed(allowed) or None} for {form.name}, got {tensor.dtype}")
    return form


def _allowed_types(name: str, form: Format, w1: torch.dtype) -> tuple[torch.dtype, ...]:
    if name in ("w1", "w2"):
        return form.types if name == "w1" or form.bits == 4 else (w1,)
    return {
        "scale": form.scale_types,
        "bias": catalogue.FLOATS,
        "zero": catalogue.BYTES if form.name == "int4" else (),
        "global_scale": (torch.float32,) if form.name == "nvfp4" else (),
    }[name.partition("_")[2]]


def check_shapes(tensors: Tensors, form: Format, *, gated: bool, layout: str) -> Sizes:
    """Scales have the shape that goes with the `layout`."""
    is_plain = layout in catalogue.PLAIN_LAYOUTS
    sizes = _check_weights(tensors, form, gated, multiple=1 if is_plain and not form.is_repacked else paired.RUN)
    experts, parts, width, inner = sizes
    for matrix in (_Matrix("w1", experts, parts, inner, width), _Matrix("w2", experts, 1, width, inner)):
        name = matrix.name
        all_rows = matrix.parts * matrix.rows
        scales = tensors[f"{name}_scale"]
        if form.name == "fp8":
            _check_block_scales(scales, matrix, alternating=layout == catalogue.ALTERNATING and name == "w1")
        elif form.name == "int4":
            _check_group_scales(scales, matrix)
            _check_shape(tensors, f"{name}_zero", [tuple(scales.shape)], f"like {name}_scale")
        elif form.group:
            is_in_layout_s = form.name == "mxfp4" and not is_plain
            groups = padded_groups(matrix.depth) if is_in_layout_s else matrix.depth // form.group
            reason = f"with one for each {form.group} weights of {form.name}"
            _check_shape(tensors, f"{name}_scale", [(experts, all_rows, groups)], reason)
        for_matrices = dict.fromkeys([(experts,), (experts, 1), (experts, 1, 1), (experts, matrix.parts)])
        _check_shape(tensors, f"{name}_global_scale", list(for_matrices), "with one for each matrix")
        _check_shape(tensors, f"{name}_bias", [(experts, all_rows)], f"with one for each row of {name}")
    return sizes


def _check_weights(tensors: Tensors, form: Format, gated: bool, multiple: int) -> Sizes:
    w1 = tensors["w1"]
    parts = 2 if gated else 1
    if w1.ndim != 3 or not w1.numel() or w1.shape[1] % (parts * multiple) or w1.shape[2] * form.per_item % multiple:
        axes = "experts", "2 * inner" if gated else "inner", "width / 2" if form.bits == 4 else "width"
        widths = f"positive multiples of {multiple}" if multiple > 1 else "positive"
        raise ValueError(
            f"w1 must be [{', '.join(axes)}], with both widths {widths} for {form.name}, got shape {tuple(w1.shape)}"
        )
    sizes = Sizes(w1.shape[0], parts, w1.shape[2] * form.per_item, w1.shape[1] // parts)
    reason = f"as w1 is {form.name} of shape {tuple(w1.shape)}"
    inner_otherwise = w1.shape[1] if gated else w1.shape[1] // 2
    if tensors["w2"].shape == (sizes.experts, sizes.width, inner_otherwise // form.per_item):
        reason += f", unless gated={not gated}"
    _check_shape(tensors, "w2", [(sizes.experts, sizes.width, sizes.inner // form.per_item)], reason)
    return sizes


def _check_shape(tensors: Tensors, name: str, shapes: list[tuple[int, ...]], reason: str) -> None:
    tensor = tensors[name]
    if tensor is not None and tuple(tensor.shape) not in shapes:
        raise ValueError(f"{name} must have shape {_listed(shapes)}, {reason}, got {tuple(tensor.shape)}")


def _blocks(scales: torch.Tensor, matrix: _Matrix, format: str) -> catalogue.Blocks | None:
    if scales.ndim != 3 or scales.shape[0] != matrix.experts:
        return None
    return catalogue.blocks_of(format, matrix.parts, matrix.rows, matrix.depth, tuple(scales.shape[1:]))


def _check_block_scales(scales: torch.Tensor, matrix: _Matrix, alternating: bool) -> None:
    name, experts, parts, rows, depth = matrix
    blocks = _blocks(scales, matrix, "fp8")
    if blocks is None:
        squares = experts, parts * fly.cdiv(rows, fp8.BLOCK), fly.cdiv(depth, fp8.BLOCK)
        raise ValueError(
            f"{name}_scale must have shape {squares} for blocks of {fp8.BLOCK} by {fp8.BLOCK}, "
            f"{(experts, parts * rows, 1)} for rows or {(experts, 1, 1)} for whole matrices, got {tuple(scales.shape)}"
        )
    if alternating and scales.shape[1] not in (1, parts * rows):
        raise ValueError(
            "alternating rows cannot be FP8 in blocks, whose gate and up rows would share a scale: "
            f"{name}_scale must have 1 or {parts * rows} rows, got shape {tuple(scales.shape)}"
        )


def _check_group_scales(scales: torch.Tensor, matrix: _Matrix) -> None:
    name, experts, parts, rows, depth = matrix
    if _blocks(scales, matrix, "int4") is None or scales.shape[1] != parts * rows:
        raise ValueError(
            f"{name}_scale must have shape ({experts}, {parts * rows}, {depth} / G) for int4, where the group G is a "
            f"multiple of {paired.RUN}, got {tuple(scales.shape)}"
        )


def check_zero_points(tensors: Tensors) -> None:
    """This reads them."""
    for name in ("w1_zero", "w2_zero"):
        zeros = tensors[name]
        if zeros is not None and not zeros.is_meta and int(zeros.view(torch.uint8).max()) > 15:
            low, high = (int(each) for each in zeros.aminmax())
            raise ValueError(f"{name} must be from 0 to 15, like the weights' codes, got values from {low} to {high}")


def check_tokens(x: object, axes: tuple[int | str, ...], format: str) -> None:
    """An axis that is named may have any size."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    if x.ndim != len(axes) or any(not isinstance(axis, str) and axis != size for axis, size in zip(axes, x.shape)):
        raise ValueError(f"x must have shape [{', '.join(map(str, axes))}] for these experts, got {tuple(x.shape)}")
    allowed = FORMATS[format].token_types
    if x.dtype not in allowed and x.dtype not in fp8.TYPES:
        raise TypeError(f"x must be {_listed(allowed)} for {format} experts, or FP8 with x_scale, got {x.dtype}")


def checked_x_scale(x_scale: object, x: torch.Tensor) -> torch.Tensor | None:
    """With as many axes as x."""
    if x.dtype not in fp8.TYPES:
        if x_scale is not None:
            raise TypeError(f"x_scale must be None unless x is FP8, and x is {x.dtype}")
        return None
    allowed = torch.float32, torch.float8_e8m0fnu
    if not isinstance(x_scale, torch.Tensor) or x_scale.dtype not in allowed:
        given = getattr(x_scale, "dtype", type(x_scale).__name__)
        raise TypeError(f"x_scale must be a tensor of {_listed(allowed)}, as x is FP8, got {given}")
    *rows, width = x.shape
    if x_scale.ndim < x.ndim and x_scale.numel() == 1:
        return x_scale.reshape([1] * x.ndim)
    blocks = *rows, fly.cdiv(width, fp8.BLOCK)
    if x_scale.ndim != x.ndim or any(size != 1 and size != full for size, full in zip(x_scale.shape, blocks)):
        raise ValueError(
            f"x_scale must have shape {blocks} for blocks of {fp8.BLOCK}, {(*rows, 1)} for tokens, "
            f"or a single element, got {tuple(x_scale.shape)}"
        )
    return x_scale


def checked_output_scale(scale: object) -> float:
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"output_scale must be a number, got {type(scale).__name__}")
    return float(scale)


def checked_out(out: object, shape: tuple[int, ...], x: torch.Tensor, format: str) -> torch.Tensor:
    """A new one, if none is given. It has x's type, unless that is FP8."""
    allowed = FORMATS[format].token_types if x.dtype in fp8.TYPES else (x.dtype,)
    if out is None:
        return torch.empty(shape, dtype=allowed[0], device=x.device)
    if not isinstance(out, torch.Tensor) or out.dtype not in allowed:
        raise TypeError(f"out must be {_listed(allowed)}, got {getattr(out, 'dtype', type(out).__name__)}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {tuple(shape)}, got {tuple(out.shape)}")
    return out
