"""What quantised weights mean, worked out in torch."""

from __future__ import annotations

import torch

from flydsl.kernels.formats import catalogue
from flydsl.kernels.formats.checkpoints import QuantizedWeights
from flydsl.kernels.formats.paired import NO_ZERO_POINT
from flydsl.kernels.formats.repacking import unpack_nibbles

_FP4_VALUES = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6


def dequantized(matrices: QuantizedWeights, format: str, parts: int) -> torch.Tensor:
    """[..., rows, depth] in f32, from a checkpoint's layout. `parts` is 2 if the rows are gates and then ups."""
    weight, scale, zero, global_scale = matrices
    codes = weight if format == "fp8" else unpack_nibbles(weight.view(torch.uint8)).int()
    *leading, all_rows, depth = codes.shape
    rows = all_rows // parts

    def for_each_weight(of_blocks: torch.Tensor) -> torch.Tensor:
        blocks = catalogue.blocks_of(format, parts, rows, depth, tuple(of_blocks.shape[-2:]))
        assert blocks is not None
        row = torch.arange(all_rows, device=codes.device)
        block_row = (row // rows * blocks.part_rows + row % rows) // blocks.rows
        return of_blocks.float()[..., block_row, :].repeat_interleave(blocks.depth, -1)[..., :depth]

    if format == "fp8":
        return codes.float() * for_each_weight(scale)
    if format == "int4":
        return (codes - (NO_ZERO_POINT if zero is None else for_each_weight(zero))) * for_each_weight(scale)
    if scale.dtype in catalogue.BYTES:
        scale = scale.view(torch.float8_e8m0fnu)
    values = torch.tensor(_FP4_VALUES, device=codes.device)[codes]
    values *= scale.float().repeat_interleave(depth // scale.shape[-1], -1)
    return values if global_scale is None else values * for_each_weight(global_scale.reshape(*leading, -1, 1))
