"""AMD's targets."""

from __future__ import annotations

import dataclasses

from flydsl.dtypes import DType, bf16, f4e2m1, f8e4m3fn, f8e4m3fnuz, f8e5m2, f16, f32
from flydsl.layouts import Factor
from flydsl.lowering.target import BuildRates, MatrixInstruction, Target

_ROW, _QUARTER = Factor(16, 1), Factor(4, 16)  # a wave is four rows of 16 lanes


def _mfma(dtype: DType, depth: int) -> MatrixInstruction:
    name, narrow = f"amd.mfma.16x16x{depth}.{dtype}", (dtype,) * (dtype.bits == 8)
    return MatrixInstruction(
        name, dtype, depth // 4, (_QUARTER,), (_ROW,), (_ROW,), (Factor(4), _QUARTER), (_ROW,), narrow
    )


_SCALED = dataclasses.replace(
    _mfma(f8e4m3fn, 128),
    name="amd.mfma.scale.16x16x128",
    narrow=(f8e4m3fn, f8e5m2, f4e2m1),
    scaled=True,
    byte_depth=(Factor(16), _QUARTER, Factor(2)),
)


def _target(generation: int, shared_kib: int, *instructions: MatrixInstruction) -> Target:
    return Target(
        name=f"gfx{generation}",
        package=__name__,
        generation=generation,
        portable=False,
        wave=64,
        simds=4,
        shared_bytes=shared_kib << 10,
        max_grid=((1 << 31) - 1, 65535, 65535),
        max_grid_threads=(1 << 32) - 1,
        matrix_instructions=(_mfma(bf16, 16), _mfma(f16, 16), _mfma(f32, 4), *instructions),
        build_rates=BuildRates(linear=2.7e-4, quadratic=1.1e-9, live=1.1e-7),
    )


TARGETS = (_target(942, 64, _mfma(f8e4m3fnuz, 32)), _target(950, 160, _mfma(bf16, 32), _mfma(f16, 32), _SCALED))
