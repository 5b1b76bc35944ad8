"""What the compiler knows about a GPU. Reading it imports neither MLIR nor LLVM."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from flydsl.dtypes import DType, f32
from flydsl.layouts import Factor, Factors, extent

_VENDORS = ("flydsl.lowering.nvidia", "flydsl.lowering.amd")


@dataclass(frozen=True)
class MatrixInstruction:
    """How one wave holds the operands of C += A B. Both A and B have `depth` across lanes, and `run` in each lane."""

    name: str
    dtype: DType
    run: int
    depth: Factors
    a_rows: Factors
    b_columns: Factors
    c_rows: Factors
    c_columns: Factors
    narrow: tuple[DType, ...] = ()  # the types that it multiplies as they are, in any pairing
    scaled: bool = False  # it applies an e8m0 scale to each lane's run
    byte_depth: Factors = ()  # how 8-bit operands lie along the depth, if not as one run in each lane

    @property
    def shape(self) -> tuple[int, int]:
        return extent(self.a_rows), extent(self.b_columns)


def scalar_fma(wave: int) -> MatrixInstruction:
    """One fused multiply-add in each lane, described as a matrix instruction, for f32 where there is no real one."""
    rows, columns = (Factor(wave // 8, 8),), (Factor(8, 1),)
    return MatrixInstruction("llvm.intr.fma", f32, 1, (), rows, columns, rows, columns)


class BuildRates(NamedTuple):
    """The seconds from MLIR to a binary, in the terms of `thread/build_time.py`."""

    linear: float
    quadratic: float
    live: float


@dataclass(frozen=True)
class Target:
    name: str
    package: str  # with the modules `primitives`, `backend`, `compiler` and `assembler`
    generation: int  # a GPU runs the code of its own vendor's earlier generations, if `portable`
    portable: bool
    wave: int
    simds: int  # in one multiprocessor
    shared_bytes: int
    max_grid: tuple[int, int, int]
    max_grid_threads: int  # along one axis
    matrix_instructions: tuple[MatrixInstruction, ...]
    build_rates: BuildRates
    features: frozenset[str] = frozenset()  # each can be rolled back by its name
    exclusive: frozenset[str] = frozenset()  # the features that later generations lack
    has_own_dots: bool = False  # its package has a module `dots`
    max_threads: int = 1024

    def without(self, features: Iterable[str]) -> Target:
        return dataclasses.replace(self, features=self.features.difference(features))

    @property
    def identity(self) -> str:
        return " ".join([self.name, str(self.shared_bytes), *sorted(self.features)])

    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")


@functools.cache
def targets() -> dict[str, Target]:
    return {target.name: target for vendor in _VENDORS for target in importlib.import_module(vendor).TARGETS}


def target_named(name: str, what: str = "target") -> Target:
    if name not in targets():
        raise ValueError(f"{what} must be one of {', '.join(targets())}, not {name!r}")
    return targets()[name]
