"""Puts weights and scales into aiter's preshuffled layouts, under aiter's names."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import flydsl as fly
from flydsl.kernels.formats.mxfp4 import as_bytes
from flydsl.kernels.formats.preshuffled import scale_view, weight_view

_ONE = 0x7F  # as e8m0, for padding
_BYTES_PER_BLOCK = 256  # of each of 16 rows
_CHUNK_BYTES = 64 << 20  # of weights that are repacked at once


def _source_rows(rows: fly.Tile, count: int, order: str) -> fly.Tile:
    """An expert has `count` rows. "interleave" takes 16 from each half in turn, and "separate" the even ones first."""
    within = rows % count
    half = count // 2
    if order == "interleave":
        return rows - within + within // 16 % 2 * half + within // 32 * 16 + within % 16
    return rows - within + within % half * 2 + within // half if order == "separate" else rows


@fly.kernel(threads=256)
def to_layout_w(
    plain: fly.Tensor,
    out: fly.Tensor,
    shape: fly.Constexpr[tuple[int, int, int]],
    order: fly.Constexpr[str],
    to_fnuz: fly.Constexpr[bool] = False,
) -> None:
    experts, count, size = shape
    rows = fly.block_id(0) * 16 + fly.arange(16)[:, None]
    for start in range(0, size, _BYTES_PER_BLOCK):
        columns = start + fly.arange(min(size, _BYTES_PER_BLOCK))
        codes = plain[_source_rows(rows, count, order), columns]
        if to_fnuz:  # which has no -0, and has its one NaN in that place
            codes = fly.where(codes & 0x7F == 0x7F, 0x80, fly.where(codes == 0x80, 0, codes))
        weight_view(out, 1, experts * count, size)[0, rows, columns] = codes


@fly.kernel
def to_layout_s(
    plain: fly.Tensor, out: fly.Tensor, shape: fly.Constexpr[tuple[int, int, int]], order: fly.Constexpr[str]
) -> None:
    total, count, size = shape
    rows = fly.block_id(0) * 32 + fly.arange(32)[:, None]
    for start in range(0, size, 32):
        columns = start + fly.arange(min(size, 32))
        scales = fly.load(plain, (_source_rows(rows, count, order), columns), other=_ONE)
        scale_view(out, 1, total, size)[0, rows, columns] = scales


@fly.op("flydsl::shuffle_weight", "(plain: u8[E, N, J], gate_up: bool) -> (out: u8[E, N, J])")
def _weight_op(plain: torch.Tensor, gate_up: bool, out: torch.Tensor) -> None:
    experts, count, size = plain.shape
    order = "interleave" if gate_up else "keep"
    to_layout_w[experts * count // 16 if size else 0](plain.flatten(0, 1), out, (experts, count, size), order)


@fly.op(
    "flydsl::shuffle_scale",
    "(plain: u8[R, C], count: int, order: str, unit: int) -> (out: u8[cdiv(R, unit) * unit, cdiv(C, 8) * 8])",
)
def _scale_op(plain: torch.Tensor, count: int, order: str, unit: int, out: torch.Tensor) -> None:
    total, size = out.shape
    to_layout_s[total // 32 if size else 0](plain, out, (total, count, size), order)


def _shuffle_weight(name: str, weight: torch.Tensor, gate_up: bool, byte_multiple: int) -> torch.Tensor:
    raw = as_bytes(name, weight)
    row_multiple = 32 if gate_up else 16
    if getattr(weight, "is_shuffled", False):
        raise ValueError(f"{name} is already preshuffled")
    if raw.ndim < 2 or raw.shape[-2] % row_multiple or raw.shape[-1] % byte_multiple:
        raise ValueError(
            f"{name} must be [..., rows, columns], with a multiple of {row_multiple} rows of a multiple of "
            f"{byte_multiple} bytes, got shape {tuple(weight.shape)} of {weight.dtype}"
        )
    matrices = raw.view(raw.shape[:-2].numel(), *raw.shape[-2:])
    out: torch.Tensor = _weight_op(matrices, bool(gate_up)).view(raw.shape).view(weight.dtype)
    out.is_shuffled = True  # type: ignore[attr-defined]
    if gate_up:  # nothing else could tell these bytes from the separated layout
        out.kimi_k3_w13_layout = "gate_up_interleaved_preshuffled"  # type: ignore[attr-defined]
    return out


def shuffle_weight(x: torch.Tensor, layout: tuple[int, int] = (16, 16)) -> torch.Tensor:
    """A copy of [..., N, K] weights of any type in layout W, with its `is_shuffled` attribute set."""
    if tuple(layout) != (16, 16):
        raise ValueError(f"layout must be (16, 16), got {layout}")
    return _shuffle_weight("x", x, False, 32)


def shuffle_weight_a16w4(src: torch.Tensor, NLane: int = 16, gate_up: bool = False) -> torch.Tensor:
    """`shuffle_weight` for packed FP4 [E, N, K / 2]. With `gate_up`, the gate and up rows are interleaved first."""
    if NLane != 16:
        raise ValueError(f"NLane must be 16, got {NLane}")
    return _shuffle_weight("src", src, gate_up, 64)


def _scale_bytes(name: str, scale: torch.Tensor) -> torch.Tensor:
    raw = as_bytes(name, scale, torch.float8_e8m0fnu)
    if raw.ndim != 2:
        raise ValueError(f"{name} must be [experts * rows, groups], got shape {tuple(scale.shape)}")
    return raw


def shuffle_scale_a16w4(src: torch.Tensor, experts_cnt: int, gate_up: bool = False) -> torch.Tensor:
    """A copy of [E * N, C] scales in layout S, with C padded to a multiple of 8."""
    raw = _scale_bytes("src", src)
    if experts_cnt < 1 or len(raw) % (32 * experts_cnt):
        raise ValueError(
            f"src must have a multiple of 32 rows for each of {experts_cnt} experts, got {len(raw)} in all"
        )
    out: torch.Tensor = _scale_op(raw, len(raw) // experts_cnt, "interleave" if gate_up else "keep", 32)
    return out.view(src.dtype)


def e8m0_shuffle(scale: torch.Tensor) -> torch.Tensor:
    """A copy of [R, C] scales in layout S, with R padded to a multiple of 256 and C to a multiple of 8."""
    out: torch.Tensor = _scale_op(_scale_bytes("scale", scale), 32, "keep", 256)
    return out.view(scale.dtype)


def repack_scales(scales: torch.Tensor, alternating: bool) -> torch.Tensor:
    """[E, N, C] scales in layout S."""
    experts, count, _ = scales.shape
    out: torch.Tensor = _scale_op(as_bytes("scales", scales).flatten(0, 1), count, _order(alternating), 32)
    return out.view(experts, count, -1).view(torch.float8_e8m0fnu)


def _order(alternating: bool) -> str:
    return "separate" if alternating else "keep"


def repack_weights(
    tensors: Sequence[torch.Tensor], alternating: bool, to_fnuz: bool, inplace: bool
) -> list[torch.Tensor]:
    """[E, N, K] matrices in layout W, through a small buffer. Only the first may have `alternating` rows."""
    outs = [t.detach() if inplace else torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
    largest = max(out[0].nbytes for out in outs)
    step = max(min(_CHUNK_BYTES // largest, len(outs[0])), 1)
    buffer = torch.empty(step * largest, dtype=torch.uint8, device=outs[0].device)
    for index, (weights, out) in enumerate(zip(tensors, outs)):
        plain = weights.detach().view(torch.uint8) if weights.element_size() == 1 else weights.detach()
        for source, target in zip(torch.split(plain, step), torch.split(out.view(torch.uint8), step)):
            held = buffer[: target.numel()].view(target.shape)
            held.view(plain.dtype).copy_(source)
            order = _order(alternating and index == 0)
            to_layout_w[target.shape[:2].numel() // 16](held.flatten(0, 1), target, tuple(target.shape), order, to_fnuz)
    outs = [out.view(torch.float8_e4m3fnuz) if to_fnuz else out for out in outs]
    for changed in (*outs, *tensors) if inplace else outs:
        changed.is_shuffled = True  # type: ignore[attr-defined]
    return outs
