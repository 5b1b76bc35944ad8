"""Puts weights and scales into aiter's preshuffled layouts, under aiter's names."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.mxfp4 import as_bytes
from flydsl.kernels.preshuffled import scale_view, weight_view

_ONE = 0x7F  # as e8m0, for padding
_BYTES_PER_BLOCK = 256  # of each of 16 rows


def _source_rows(rows: fly.Tile, count: int, gate_up: bool) -> fly.Tile:
    """Interleaving alternates 16 rows of an expert's first half, the gate, with 16 of its second."""
    within = rows % count
    return rows - within + within // 16 % 2 * (count // 2) + within // 32 * 16 + within % 16 if gate_up else rows


@fly.kernel(threads=256)
def to_layout_w(
    plain: fly.Tensor, out: fly.Tensor, shape: fly.Constexpr[tuple[int, int, int]], gate_up: fly.Constexpr[bool]
) -> None:
    experts, count, size = shape
    rows = fly.block_id(0) * 16 + fly.arange(16)[:, None]
    for start in range(0, size, _BYTES_PER_BLOCK):
        columns = start + fly.arange(min(size, _BYTES_PER_BLOCK))
        weight_view(out, 1, experts * count, size)[0, rows, columns] = plain[
            _source_rows(rows, count, gate_up), columns
        ]


@fly.kernel
def to_layout_s(
    plain: fly.Tensor, out: fly.Tensor, shape: fly.Constexpr[tuple[int, int, int]], gate_up: fly.Constexpr[bool]
) -> None:
    total, count, size = shape
    rows = fly.block_id(0) * 32 + fly.arange(32)[:, None]
    for start in range(0, size, 32):
        columns = start + fly.arange(min(size, 32))
        scales = fly.load(plain, (_source_rows(rows, count, gate_up), columns), other=_ONE)
        scale_view(out, 1, total, size)[0, rows, columns] = scales


@fly.op("flydsl::shuffle_weight", "(plain: u8[E, N, J], gate_up: bool) -> (out: u8[E, N, J])")
def _weight_op(plain: torch.Tensor, gate_up: bool, out: torch.Tensor) -> None:
    experts, count, size = plain.shape
    to_layout_w[experts * count // 16 if size else 0](plain.flatten(0, 1), out, (experts, count, size), gate_up)


@fly.op(
    "flydsl::shuffle_scale",
    "(plain: u8[R, C], count: int, gate_up: bool, unit: int) -> (out: u8[cdiv(R, unit) * unit, cdiv(C, 8) * 8])",
)
def _scale_op(plain: torch.Tensor, count: int, gate_up: bool, unit: int, out: torch.Tensor) -> None:
    total, size = out.shape
    to_layout_s[total // 32 if size else 0](plain, out, (total, count, size), gate_up)


def _shuffle_weight(name: str, weight: torch.Tensor, gate_up: bool, byte_multiple: int) -> torch.Tensor:
    raw, row_multiple = as_bytes(name, weight), 32 if gate_up else 16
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
    out: torch.Tensor = _scale_op(raw, len(raw) // experts_cnt, bool(gate_up), 32)
    return out.view(src.dtype)


def e8m0_shuffle(scale: torch.Tensor) -> torch.Tensor:
    """A copy of [R, C] scales in layout S, with R padded to a multiple of 256 and C to a multiple of 8."""
    out: torch.Tensor = _scale_op(_scale_bytes("scale", scale), 32, False, 256)
    return out.view(scale.dtype)
