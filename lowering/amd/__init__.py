"""AMD's targets."""

from __future__ import annotations

import dataclasses

from flydsl.dtypes import DType, bf16, f4e2m1, f8e4m3fn, f8e4m3fnuz, f8e5m2, f16, f32, f64, i8
from flydsl.layouts import Factor
from flydsl.lowering.target import BuildRates, Capacity, MatrixInstruction, Target, scalar_fma

VENDOR = "amd"

# A wave is four rows of 16 lanes.
_ROW = Factor(16, 1)
_QUARTER = Factor(4, 16)


def _mfma(dtype: DType, depth: int) -> MatrixInstruction:
    return MatrixInstruction(
        f"amd.mfma.16x16x{depth}.{dtype}",
        dtype,
        run=depth // 4,
        depth=(_QUARTER,),
        a_rows=(_ROW,),
        b_columns=(_ROW,),
        c_rows=(Factor(4), _QUARTER),
        c_columns=(_ROW,),
        narrow=(dtype,) if dtype.is_storage_only else (),
    )


_USUAL = (_mfma(bf16, 16), _mfma(f16, 16), _mfma(f32, 4), _mfma(i8, 32), scalar_fma(64, f64))
_TF32 = dataclasses.replace(_mfma(f32, 8), name="amd.mfma.16x16x8.xf32", precision="tf32")
_SCALED = dataclasses.replace(
    _mfma(f8e4m3fn, 128),
    name="amd.mfma.scale.16x16x128",
    narrow=(f8e4m3fn, f8e5m2, f4e2m1),
    scaled=True,
    byte_depth=(Factor(16), _QUARTER, Factor(2)),
)

_GFX942 = Target(
    name="gfx942",
    vendor=VENDOR,
    generation=942,
    portable=False,
    wave=64,
    multiprocessors=304,  # MI300X
    simds=4,
    shared_bytes=64 << 10,
    capacity=Capacity(waves=32, blocks=32, shared_step=512),
    max_grid=((1 << 31) - 1, 65535, 65535),
    max_grid_threads=(1 << 32) - 1,
    matrix_instructions=(*_USUAL, _mfma(f8e4m3fnuz, 32), _TF32),
    build_rates=BuildRates(linear=2.7e-4, quadratic=1.1e-9, live=1.1e-7),
    instructions=frozenset({"f16_pairs", "fused_butterflies"}),
)
_GFX950 = dataclasses.replace(
    _GFX942,
    name="gfx950",
    generation=950,
    multiprocessors=256,  # MI355X
    shared_bytes=160 << 10,
    capacity=Capacity(waves=32, blocks=32, shared_step=1280),
    matrix_instructions=(*_USUAL, _mfma(bf16, 32), _mfma(f16, 32), _mfma(i8, 64), _SCALED),
    instructions=_GFX942.instructions | {"fp4_conversions", "permlane_swap"},
)
TARGETS = (_GFX942, _GFX950)
