"""AMD's targets."""

from __future__ import annotations

import dataclasses

from flydsl.dtypes import DType, bf16, f4e2m1, f8e4m3fn, f8e4m3fnuz, f8e5m2, f16, f32, f64, i8
from flydsl.layouts import Factor
from flydsl.lowering.target import Banks, BuildRates, Capacity, MatrixInstruction, Target, scalar_fma

VENDOR = "amd"
SCOPE = "Of AMD's GPUs, only the Instinct MI300 and MI350 series are supported, and no Radeon"

# A wave is four rows of 16 lanes.
_ROW = Factor(16, 1)
_QUARTER = Factor(4, 16)
_TWO_ROWS = Factor(32, 1)
_HALF = Factor(2, 32)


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


def _wide_mfma(dtype: DType, depth: int) -> MatrixInstruction:
    """It does twice the work of the other kind from the same registers."""
    return MatrixInstruction(
        f"amd.mfma.32x32x{depth}.{dtype}",
        dtype,
        run=depth // 2,
        depth=(_HALF,),
        a_rows=(_TWO_ROWS,),
        b_columns=(_TWO_ROWS,),
        c_rows=(Factor(4), _HALF, Factor(4)),
        c_columns=(_TWO_ROWS,),
    )


_USUAL = (_mfma(bf16, 16), _mfma(f16, 16), _mfma(f32, 4), _mfma(i8, 32), scalar_fma(64, f64))
_WIDE = (_wide_mfma(bf16, 8), _wide_mfma(f16, 8), _wide_mfma(i8, 16))
_DEEP = (_mfma(bf16, 32), _mfma(f16, 32), _mfma(i8, 64))
_WIDE_AND_DEEP = (_wide_mfma(bf16, 16), _wide_mfma(f16, 16), _wide_mfma(i8, 32))
_EVERY_TARGETS = frozenset({"f16_pairs", "fused_butterflies", "buffer_loads", "turned_stages"})
_TF32 = dataclasses.replace(_mfma(f32, 8), name="amd.mfma.16x16x8.xf32", precision="tf32")
_FP8 = dataclasses.replace(_mfma(f8e4m3fnuz, 32), narrow=(f8e4m3fnuz, f8e4m3fn))  # the second by `halved_as_fnuz`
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
    dies=8,
    simds=4,
    shared_bytes=64 << 10,
    capacity=Capacity(waves=32, blocks=32, shared_step=512),
    max_grid=((1 << 31) - 1, 65535, 65535),
    max_grid_threads=(1 << 32) - 1,
    matrix_instructions=(*_USUAL, _FP8, _TF32, *_WIDE),
    build_rates=BuildRates(linear=2.7e-4, quadratic=1.1e-9, live=1.1e-7),
    instructions=_EVERY_TARGETS | {"f8e4m3fnuz_conversions", "software_bf16"},
    read_banks=Banks(32, partners=(1, 2, 20)),  # lanes 0 to 3 with 20 to 23
)
_GFX950 = dataclasses.replace(
    _GFX942,
    name="gfx950",
    generation=950,
    multiprocessors=256,  # MI355X
    shared_bytes=160 << 10,
    capacity=Capacity(waves=32, blocks=32, shared_step=1280),
    matrix_instructions=(*_USUAL, *_DEEP, _SCALED, *_WIDE, *_WIDE_AND_DEEP),
    instructions=_EVERY_TARGETS
    | {
        "fp4_conversions",
        "f8e4m3fn_conversions",
        "f8e5m2_conversions",
        "nan_extremes",
        "permlane_swap",
    },
    features=frozenset({"direct_loads", "transposing_reads"}),
    read_banks=Banks(64, partners=(1, 2, 12, 20)),  # lanes 0 to 3 with 12 to 15 and 20 to 27
)
TARGETS = (_GFX942, _GFX950)
