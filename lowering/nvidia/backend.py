"""Puts together what one of NVIDIA's targets has."""

from __future__ import annotations

import functools

from flydsl.lowering.backend import Backend
from flydsl.lowering.emit.transfers.units import Units
from flydsl.lowering.nvidia import expansions, primitives
from flydsl.lowering.nvidia.copies import CpAsync, Tma
from flydsl.lowering.nvidia.dots.unit import TensorCores
from flydsl.lowering.nvidia.intrinsics import NvidiaIntrinsics
from flydsl.lowering.nvidia.producers import ProducerWarpgroup
from flydsl.lowering.target import Target
from flydsl.lowering.thread.primitives import of_matrix_instructions


@functools.cache
def backend_for(target: Target) -> Backend:
    return Backend(
        primitives=[*primitives.DECLARED, *of_matrix_instructions(target)],
        intrinsics=functools.partial(NvidiaIntrinsics, target),
        units=Units(
            matrix_unit=TensorCores() if "ldmatrix" in target.instructions else None,
            copy_engine=Tma(can_store="tma_stores" in target.features) if "tma" in target.features else None,
            async_copies=CpAsync() if "async_copy" in target.features else None,
            producers=ProducerWarpgroup() if {"producer_waves", "tma"} <= target.features else None,
        ),
        llvm=expansions.lowering_for(target),
    )
