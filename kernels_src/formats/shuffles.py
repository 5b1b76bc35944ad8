"""Puts weights and scales into aiter's preshuffled layouts, under aiter's names."""

from __future__ import annotations

import torch

import flydsl as fly
from flydsl.kernels.formats import e8m0
from flydsl.kernels.formats.mxfp4 import as_bytes
from flydsl.kernels.formats.preshuffled import BAND, INTERLEAVED, PAIR, scale_view, weight_view

_WEIGHT_COLUMNS = 256  # bytes of each row that a block moves at once
_SCALE_COLUMNS = 32


def _source_rows(rows: fly.Tile, count: int, order: str) -> fly.Tile:
    """Which plain rows go to these, if each expert has `count`.

    "keep" leaves them be, and "interleave" takes a band from each half in turn.
    """
    if order == "keep":
        return rows
    within = rows % count
    first = rows - within
    half = count // 2
    return first + within // BAND % 2 * half + within // PAIR * BAND + within % BAND


@fly.kernel(threads=256)
def to_layout_w(
    plain: fly.Tensor, out: fly.Tensor, shape: fly.Constexpr[tuple[int, int, int]], order: fly.Constexpr[str]
) -> None:
    """One block for each band."""
    experts, expert_rows, row_bytes = shape
    rows = fly.block_id(0) * BAND + fly.arange(BAND)[:, None]
    for start in range(0, row_bytes, _WEIGHT_COLUMNS):
        columns = start + fly.arange(min(row_bytes, _WEIGHT_COLUMNS))
        codes = plain[_source_rows(rows, expert_rows, order), columns]
        weight_view(out, 1, experts * expert_rows, row_bytes)[0, rows, columns] = codes


@fly.kernel
def to_layout_s(
    plain: fly.Tensor, out: fly.Tensor, shape: fly.Constexpr[tuple[int, int, int]], order: fly.Constexpr[str]
) -> None:
    """One block for each pair of bands."""
    all_rows, expert_rows, groups = shape
    rows = fly.block_id(0) * PAIR + fly.arange(PAIR)[:, None]
    for start in range(0, groups, _SCALE_COLUMNS):
        columns = start + fly.arange(min(groups, _SCALE_COLUMNS))
        scales = fly.load(plain, (_source_rows(rows, expert_rows, order), columns), other=e8m0.ONE)
        scale_view(out, 1, all_rows, groups)[0, rows, columns] = scales


@fly.op("flydsl::shuffle_weight", "(plain: u8[E, N, J], gate_up: bool) -> (out: u8[E, N, J])")
def _weight_op(plain: torch.Tensor, gate_up: bool, out: torch.Tensor) -> None:
    experts, rows, row_bytes = plain.shape
    order = "interleave" if gate_up else "keep"
    if row_bytes:
        to_layout_w[experts * rows // BAND](plain.flatten(0, 1), out, (experts, rows, row_bytes), order)


@fly.op(
    "flydsl::shuffle_scale",
    "(plain: u8[R, C], count: int, order: str, unit: int) -> (out: u8[cdiv(R, unit) * unit, cdiv(C, 8) * 8])",
)
def _scale_op(plain: torch.Tensor, count: int, order: str, unit: int, out: torch.Tensor) -> None:
    """An expert has `count` rows, and all the rows together are padded to a multiple of `unit`."""
    all_rows, groups = out.shape
    if groups:
        to_layout_s[all_rows // PAIR](plain, out, (all_rows, count, groups), order)


def _shuffle_weight(name: str, weight: torch.Tensor, *, gate_up: bool, byte_multiple: int) -> torch.Tensor:
    raw = as_bytes(name, weight)
    row_multiple = PAIR if gate_up else BAND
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
        out.kimi_k3_w13_layout = INTERLEAVED  # type: ignore[attr-defined]
    return out


def shuffle_weight(x: torch.Tensor, layout: tuple[int, int] = (16, 16)) -> torch.Tensor:
    """A copy of [..., N, K] weights of any type in layout W, with its `is_shuffled` attribute set."""
    if tuple(layout) != (16, 16):
        raise ValueError(f"layout must be (16, 16), got {layout}")
    return _shuffle_weight("x", x, gate_up=False, byte_multiple=32)


def shuffle_weight_a16w4(src: torch.Tensor, NLane: int = 16, gate_up: bool = False) -> torch.Tensor:
    """`shuffle_weight` for packed FP4 [E, N, K / 2]. With `gate_up`, the gate and up rows are interleaved first."""
    if NLane != 16:
        raise ValueError(f"NLane must be 16, got {NLane}")
    return _shuffle_weight("src", src, gate_up=gate_up, byte_multiple=64)


def _scale_bytes(name: str, scale: torch.Tensor) -> torch.Tensor:
    raw = as_bytes(name, scale, torch.float8_e8m0fnu)
    if raw.ndim != 2:
        raise ValueError(f"{name} must be [experts * rows, groups], got shape {tuple(scale.shape)}")
    return raw


def shuffle_scale_a16w4(src: torch.Tensor, experts_cnt: int, gate_up: bool = False) -> torch.Tensor:
    """A copy of [E * N, C] scales in layout S, with C padded to a multiple of 8."""
    raw = _scale_bytes("src", src)
    if experts_cnt < 1 or len(raw) % (PAIR * experts_cnt):
        raise ValueError(
            f"src must have a multiple of 32 rows for each of {experts_cnt} experts, got {len(raw)} in all"
        )
    order = "interleave" if gate_up else "keep"
    out: torch.Tensor = _scale_op(raw, count=len(raw) // experts_cnt, order=order, unit=PAIR)
    return out.view(src.dtype)


def e8m0_shuffle(scale: torch.Tensor) -> torch.Tensor:
    """A copy of [R, C] scales in layout S, with R padded to a multiple of 256 and C to a multiple of 8."""
    out: torch.Tensor = _scale_op(_scale_bytes("scale", scale), count=PAIR, order="keep", unit=256)
    return out.view(scale.dtype)
