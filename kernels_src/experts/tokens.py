"""The experts' input, and the launch that converts it to what their weights are multiplied by."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts.projections import Experts
from flydsl.kernels.formats import fp8, paired

_BLOCKS_AT_ONCE = 16  # of 128 elements
_BLOCKS_PER_MULTIPROCESSOR = 8  # that are launched for batches, whose lengths the host does not know


class Tokens(NamedTuple):
    """[tokens, width], or a batch for each expert [experts, tokens, width]."""

    values: torch.Tensor
    scales: torch.Tensor | None = None  # of FP8 values: one for each 128 along a row

    @property
    def device(self) -> torch.device:
        return self.values.device


class RowForm(NamedTuple):
    """How the grouped kernels want a row of 16-bit values beside MXFP4.

    f16 lacks the range for those weights, so they are multiplied in bf16, by two *terms* that add up to the row. Each
    term is a row of its own.
    """

    terms: int = 1
    is_reordered: bool = False  # as `paired.as_if_paired` gives it

    def dtype(self, of_row: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.terms > 1 else of_row

    def store(self, out: fly.Tensor, rows: tuple[fly.Tile, ...], columns: fly.Tile, values: fly.Tile) -> None:
        *batch, row = rows
        terms = [values.to(out.dtype)]
        if self.terms > 1:
            rest = values.to(fly.f32) - terms[0].to(fly.f32)
            terms.append(fly.where(fly.isnan(rest), 0, rest).to(out.dtype))  # an infinity stays one
        for number, term in enumerate(terms):
            out[(*batch, self.terms * row + number, columns)] = paired.as_if_paired(term) if self.is_reordered else term

    def rows_of(self, tokens: fly.Tile) -> fly.Tile:
        return tokens if self.terms == 1 else (self.terms * tokens + fly.arange(self.terms)).reshape(-1, 1)

    def joined(self, products: fly.Tile) -> fly.Tile:
        """From the terms' products, the rows'."""
        return products if self.terms == 1 else products[0::2] + products[1::2]


_AS_IT_IS = RowForm()


def tokens_of(x: torch.Tensor, scales: torch.Tensor | None) -> Tokens:
    """An axis of the scales may have the size 1."""
    *rows, width = x.shape
    return Tokens(x, None if scales is None else scales.expand(*rows, fly.cdiv(width, fp8.BLOCK)))


@fly.kernel(threads=256, dependent_launch=True)
def convert_rows(
    x: fly.Tensor,
    x_scales: fly.Tensor | None,
    counts: fly.Tensor | None,
    out: fly.Tensor,
    out_scales: fly.Tensor | None,
    row_blocks: fly.Constexpr[int],
    form: fly.Constexpr[RowForm],
) -> None:
    """Takes 16 blocks of 128 elements at a time. With `counts`, it takes so many rows of each batch."""
    batch = () if counts is None else (fly.block_id(1),)

    def convert(first: fly.Tile) -> None:
        numbers = first.to(fly.u32) + fly.arange(_BLOCKS_AT_ONCE, dtype=fly.u32)[:, None]
        rows = *batch, numbers // row_blocks
        blocks = numbers % row_blocks
        columns = blocks * fp8.BLOCK + fly.arange(fp8.BLOCK, dtype=fly.u32)
        values = x[(*rows, columns)].to(fly.f32)
        if x_scales is not None:
            values *= x_scales[(*rows, blocks)].to(fly.f32)
        if counts is None:
            fly.release_dependents()
        if out_scales is not None:
            values, out_scales[(*rows, blocks)] = fp8.quantize_blocks(values, out.dtype)
        form.store(out, rows, columns, values)

    own_first = fly.block_id(0) * _BLOCKS_AT_ONCE
    if counts is None:
        convert(own_first)
        return
    end = fly.minimum(counts[batch], x.shape[1]) * row_blocks
    fly.release_dependents()
    for first in fly.range(own_first, end, fly.num_blocks(0) * _BLOCKS_AT_ONCE):
        convert(first)


def as_multiplied(
    x: Tokens, experts: Experts, dtype: torch.dtype, counts: torch.Tensor | None = None, form: RowForm = _AS_IT_IS
) -> Tokens:
    """FP8 for FP8 experts, and otherwise of the 16-bit type `dtype`. It is `x` itself if that is so already."""
    needs_fp8 = experts.format == "fp8"
    if needs_fp8 == (x.scales is not None) and form == _AS_IT_IS:
        return x
    *rows, width = x.values.shape
    row_blocks = fly.cdiv(width, fp8.BLOCK)
    stored = experts.down.weights.dtype if needs_fp8 else form.dtype(dtype)
    values = x.values.new_empty(*rows[:-1], form.terms * rows[-1], width, dtype=stored)
    scales = x.values.new_empty(*rows, row_blocks, dtype=torch.float32) if needs_fp8 else None
    blocks = fly.cdiv(rows[-1] * row_blocks, _BLOCKS_AT_ONCE)
    batches = 1
    if counts is not None:
        batches = len(counts)
        blocks = min(blocks, fly.cdiv(_BLOCKS_PER_MULTIPROCESSOR * fly.properties(x.device).multiprocessors, batches))
    convert_rows[blocks, batches](*x, counts, values, scales, row_blocks, form)
    return Tokens(values, scales)
