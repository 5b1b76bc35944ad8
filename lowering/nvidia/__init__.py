"""NVIDIA's targets."""

from __future__ import annotations

from flydsl.dtypes import DType, bf16, f16
from flydsl.layouts import Factor
from flydsl.lowering.target import BuildRates, MatrixInstruction, Target, scalar_fma

PTX_VERSION = (8, 1)
OLDEST_CUDA = (12, 1)  # whose driver reads that version

_BUILD_RATES = BuildRates(linear=1.3e-4, quadratic=1.5e-9, live=2.9e-7)
_VOLTA_BUILD_RATES = BuildRates(linear=0.3e-4, quadratic=7.8e-9, live=5.1e-7)  # ptxas is slower for it


def _mma(dtype: DType) -> MatrixInstruction:
    group, member = Factor(8, 4), Factor(4, 1)  # lane 4g + q is member q of group g
    rows = (group, Factor(2))
    return MatrixInstruction(f"nv.mma.m16n8k16.{dtype}", dtype, 4, (member,), rows, (group,), rows, (Factor(2), member))


def _quad_pair_mma() -> MatrixInstruction:
    """Lanes 4p to 4p + 3 and the four 16 above them make one 8 by 8 product. The four such are laid two by two."""
    member, half, down, across = Factor(4, 1), Factor(2, 16), Factor(2, 4), Factor(2, 8)
    rows, columns = (Factor(2, 1), Factor(2), half, down), (Factor(2), Factor(2, 2), Factor(2), across)
    return MatrixInstruction(
        "nv.mma.m8n8k4.f16", f16, 4, (), (member, half, down), (member, half, across), rows, columns
    )


def _target(generation: int, shared_kib: int, *features: str) -> Target:
    return Target(
        name=f"sm_{generation}",
        package=__name__,
        generation=generation,
        portable=True,
        wave=32,
        simds=4,
        shared_bytes=shared_kib << 10,
        max_grid=((1 << 31) - 1, 65535, 65535),
        max_grid_threads=1 << 63,
        matrix_instructions=(*((_mma(bf16), _mma(f16)) if generation >= 80 else (_quad_pair_mma(),)), scalar_fma(32)),
        build_rates=_BUILD_RATES if generation >= 80 else _VOLTA_BUILD_RATES,
        features=frozenset(features),
        exclusive=frozenset({"wgmma"}),
        has_own_dots=generation >= 80,
    )


def processor(target: Target) -> str:
    """The name that LLVM and ptxas want. Code for an "a" processor runs on that one generation alone."""
    return f"{target.name}a" if target.features & target.exclusive else target.name


TARGETS = (
    _target(70, 96),
    _target(80, 163, "async_copy", "fp4_vectors"),
    _target(90, 227, "async_copy", "dependent_launch", "fp4_vectors", "tma", "vector_atomics", "wgmma"),
)
