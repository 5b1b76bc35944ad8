"""AMD's targets."""

from __future__ import annotations

from flydsl.dtypes import DType, bf16, f16, f32
from flydsl.layouts import Factor
from flydsl.lowering.target import MatrixInstruction, Target


def _mfma(dtype: DType, depth: int) -> MatrixInstruction:
    row, quarter = Factor(16, 1), Factor(4, 16)  # a wave is four rows of 16 lanes
    name = f"amd.mfma.16x16x{depth}.{dtype}"
    return MatrixInstruction(name, dtype, depth // 4, (quarter,), (row,), (row,), (Factor(4), quarter), (row,))


TARGETS = (
    Target(
        name="gfx950",
        package=__name__,
        generation=950,
        portable=False,
        wave=64,
        simds=4,
        shared_bytes=160 << 10,
        max_grid=((1 << 31) - 1, 65535, 65535),
        max_grid_threads=(1 << 32) - 1,
        matrix_instructions=(*(_mfma(dtype, depth) for dtype in (bf16, f16) for depth in (16, 32)), _mfma(f32, 4)),
    ),
)
