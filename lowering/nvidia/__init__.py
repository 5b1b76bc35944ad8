"""NVIDIA's targets."""

from __future__ import annotations

import dataclasses

from flydsl.dtypes import DType, bf16, f8e4m3fn, f8e5m2, f16, f32, f64, i8
from flydsl.layouts import Factor
from flydsl.lowering.target import BuildRates, Capacity, MatrixInstruction, Target, scalar_fma

VENDOR = "nvidia"
SCOPE = "NVIDIA's GPUs are supported from Volta on"
OLDEST_CUDA = {(8, 1): (12, 1), (8, 4): (12, 4), (8, 6): (12, 7), (8, 7): (12, 8)}  # whose driver reads each PTX


def _mma(dtype: DType) -> MatrixInstruction:
    """Lane 4g + q is member q of group g."""
    group = Factor(8, 4)
    member = Factor(4, 1)
    run = 64 // dtype.bits
    return MatrixInstruction(
        f"nv.mma.m16n8k{4 * run}.{'tf32' if dtype is f32 else dtype}",
        dtype,
        run=run,
        depth=(member,),
        a_rows=(group, Factor(2)),
        b_columns=(group,),
        c_rows=(group, Factor(2)),
        c_columns=(Factor(2), member),
        precision="tf32" if dtype is f32 else "exact",
    )


def _quad_pair_mma() -> MatrixInstruction:
    """Lanes 4p to 4p + 3 and the four 16 above them make one 8 by 8 product. The four such are laid two by two."""
    member = Factor(4, 1)
    half = Factor(2, 16)
    down = Factor(2, 4)
    across = Factor(2, 8)
    return MatrixInstruction(
        "nv.mma.m8n8k4.f16",
        f16,
        run=4,
        depth=(),
        a_rows=(member, half, down),
        b_columns=(member, half, across),
        c_rows=(Factor(2, 1), Factor(2), half, down),
        c_columns=(Factor(2), Factor(2, 2), Factor(2), across),
    )


_FMAS = scalar_fma(32), scalar_fma(32, f64)
_FOUR_BYTES = dataclasses.replace(scalar_fma(32), name="nv.dp4a", dtype=i8, run=4)  # in each lane
_FP8_MMA = dataclasses.replace(_mma(f8e4m3fn), name="nv.mma.m16n8k32.fp8", narrow=(f8e4m3fn, f8e5m2), longest_sum=128)

_SM_70 = Target(
    name="sm_70",
    vendor=VENDOR,
    generation=70,
    portable=True,
    wave=32,
    multiprocessors=80,  # V100
    simds=4,
    shared_bytes=96 << 10,
    capacity=Capacity(waves=64, blocks=32, shared_step=256),
    max_grid=((1 << 31) - 1, 65535, 65535),
    max_grid_threads=1 << 63,
    matrix_instructions=(_quad_pair_mma(), _FOUR_BYTES, *_FMAS),
    build_rates=BuildRates(linear=0.3e-4, quadratic=7.8e-9, live=5.1e-7),  # ptxas is slower for it
    instructions=frozenset({"f16_pairs", "unsigned_products"}),
    assembly_version=(8, 1),
)
_SM_80 = dataclasses.replace(
    _SM_70,
    name="sm_80",
    generation=80,
    multiprocessors=108,  # A100
    shared_bytes=163 << 10,
    capacity=Capacity(waves=64, blocks=32, shared_step=128, reserved_bytes=1 << 10),
    matrix_instructions=(_mma(bf16), _mma(f16), _mma(i8), _mma(f32), *_FMAS),
    build_rates=BuildRates(linear=1.3e-4, quadratic=1.5e-9, live=2.9e-7),
    instructions=_SM_70.instructions | {"bf16_pairs", "ldmatrix", "redux"},
    features=frozenset({"async_copy", "fp4_vectors"}),
)
_SM_86 = dataclasses.replace(
    _SM_80,
    name="sm_86",
    generation=86,
    multiprocessors=82,  # RTX 3090
    shared_bytes=99 << 10,
    capacity=_SM_80.capacity._replace(waves=48, blocks=16),
    spills_early=True,
    formerly="sm_80",
)
_SM_89 = dataclasses.replace(
    _SM_86,
    name="sm_89",
    generation=89,
    multiprocessors=128,  # RTX 4090
    capacity=_SM_86.capacity._replace(blocks=24),
    matrix_instructions=(*_SM_86.matrix_instructions, _FP8_MMA),
    instructions=_SM_86.instructions | {"fp8_conversions"},
    assembly_version=(8, 4),
)
_SM_90 = dataclasses.replace(
    _SM_80,
    name="sm_90",
    generation=90,
    multiprocessors=132,  # H100 SXM
    shared_bytes=227 << 10,
    instructions=_SM_80.instructions | {"bf16_atomics", "fp8_conversions"},
    features=_SM_80.features | {"dependent_launch", "producer_waves", "tma", "tma_stores", "vector_atomics", "wgmma"},
    exclusive=frozenset({"producer_waves", "wgmma"}),
    needs=(("producer_waves", "wgmma"),),  # so that code without `wgmma` runs on later generations
)
_SM_100 = dataclasses.replace(
    _SM_90,
    name="sm_100",
    generation=100,
    multiprocessors=148,  # B200
    matrix_instructions=_SM_89.matrix_instructions,
    instructions=_SM_90.instructions | {"local_tma"},
    features=_SM_90.features - _SM_90.exclusive | {"native_fp4"},
    exclusive=frozenset({"native_fp4"}),
    spills_early=True,
    assembly_version=(8, 6),
    formerly="sm_90",
)
_SM_120 = dataclasses.replace(
    _SM_100,
    name="sm_120",
    generation=120,
    multiprocessors=170,  # RTX 5090
    shared_bytes=_SM_89.shared_bytes,
    capacity=_SM_89.capacity,
    assembly_version=(8, 7),
)
TARGETS = (_SM_70, _SM_80, _SM_86, _SM_89, _SM_90, _SM_100, _SM_120)


def processor(target: Target) -> str:
    """The name that LLVM and ptxas want. Code for an "a" processor runs on that one generation alone."""
    return f"{target.name}a" if target.features & target.exclusive else target.name
