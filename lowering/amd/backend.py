"""Puts together what one of AMD's targets has."""

from __future__ import annotations

import functools

from flydsl.lowering.amd import dots, expansions, primitives, units
from flydsl.lowering.amd.intrinsics import AmdIntrinsics
from flydsl.lowering.backend import Backend
from flydsl.lowering.emit.transfers.units import Units
from flydsl.lowering.target import Target
from flydsl.lowering.thread.primitives import of_matrix_instructions


@functools.cache
def backend_for(target: Target) -> Backend:
    return Backend(
        primitives=[*primitives.DECLARED, *of_matrix_instructions(target)],
        intrinsics=functools.partial(AmdIntrinsics, target),
        units=Units(
            direct_loads=units.LoadsToLds() if "direct_loads" in target.features else None,
            read_transposed=units.read_transposed if "transposing_reads" in target.features else None,
            plan_dot=dots.plan,
        ),
        llvm=expansions.lowering_for(target),
    )
