"""What the compiler knows about a GPU. Reading it imports neither MLIR nor LLVM."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.dtypes import DType, f32, i32, working
from flydsl.ir.ops import Precision
from flydsl.layouts import Factor, Factors, extent

# Registers, which the compiler counts alike on every target.
REGISTER_FILE = 1 << 16  # that a multiprocessor's threads share
SIMD_REGISTERS = 512  # for each lane, that the waves on one SIMD share
MAX_REGISTERS = 255  # of a thread
REGISTER_STEP = 8  # a thread is given a multiple of this


@dataclass(frozen=True)
class MatrixInstruction:
    """How one wave holds the operands of C += A B. Both A and B have `depth` across lanes, and `run` in each lane."""

    name: str  # with its dialect in front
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
    precision: Precision = "exact"
    longest_sum: int | None = None  # of products, if it adds them up with fewer bits than f32 has

    @property
    def shape(self) -> tuple[int, int]:
        return extent(self.a_rows), extent(self.b_columns)

    @property
    def sum_dtype(self) -> DType:
        return i32 if self.dtype.is_integer else working(self.dtype)

    @property
    def is_typed(self) -> bool:
        """Whether each use of it says which types its operands have."""
        return self.dtype.is_integer or len(self.narrow) > 1

    @property
    def mnemonic(self) -> str:
        return self.name.partition(".")[2]

    @property
    def primitive(self) -> str:
        """Its name in a thread's MLIR. Only MLIR's own ops may have several dots."""
        dialect = self.name.partition(".")[0]
        return self.name if dialect == "llvm" else f"{dialect}.{self.mnemonic.replace('.', '_')}"


def scalar_fma(wave: int, dtype: DType = f32) -> MatrixInstruction:
    """One fused multiply-add in each lane, described as a matrix instruction, for a type that has no real one."""
    rows = (Factor(wave // 8, 8),)
    columns = (Factor(8, 1),)
    return MatrixInstruction(
        "llvm.intr.fma", dtype, run=1, depth=(), a_rows=rows, b_columns=columns, c_rows=rows, c_columns=columns
    )


class BuildRates(NamedTuple):
    """The seconds from MLIR to a binary, in the terms of `thread/build_time.py`."""

    linear: float
    quadratic: float
    live: float


class Capacity(NamedTuple):
    """What one multiprocessor holds at once. Its shared memory is the most that a block may have, and one reserve."""

    waves: int
    blocks: int
    shared_step: int  # a block's shared memory is a multiple of these bytes
    reserved_bytes: int = 0  # of shared memory, which the driver adds to each block's


class Banks(NamedTuple):
    """Shared memory serves a wave in *phases*, each of as many lanes as would fill the banks once."""

    number: int = 32
    # Lanes whose numbers differ by these bits, or by several of them XORed, make a phase of a 16-byte access.
    # Without them, and for narrower accesses, neighbours do.
    partners: tuple[int, ...] = ()


@dataclass(frozen=True)
class Target:
    """The compiler asks what a target has by name, and never which vendor's or how recent it is."""

    name: str
    vendor: str
    generation: int  # for the drivers: a GPU runs the code of its own vendor's earlier generations, if `portable`
    portable: bool
    wave: int
    multiprocessors: int  # of its usual card
    simds: int  # in one multiprocessor
    shared_bytes: int
    capacity: Capacity
    max_grid: tuple[int, int, int]
    max_grid_threads: int  # along one axis
    matrix_instructions: tuple[MatrixInstruction, ...]  # the usual one first
    build_rates: BuildRates
    instructions: frozenset[str] = frozenset()  # that not every target has. docs/architecture.md lists them
    features: frozenset[str] = frozenset()  # the same, but FLYDSL_DISABLE can roll each back, and bundles record them
    exclusive: frozenset[str] = frozenset()  # the features that later generations lack
    needs: tuple[tuple[str, str], ...] = ()  # a feature, and another that it goes only with
    max_threads: int = 1024
    dies: int = 1  # each has a cache of its own, and they take the blocks of a grid in turn
    read_banks: Banks = Banks()  # noqa: RUF009
    spills_early: bool = False  # its assembler spills to make room for more blocks, unless told how many will fit
    assembly_version: tuple[int, int] = (0, 0)  # the oldest that has all its instructions, if the driver assembles
    formerly: str | None = None  # what the first release ran its GPUs as, for which users have bundles and rows

    def without(self, features: Iterable[str]) -> Target:
        left = self.features.difference(features)
        return dataclasses.replace(self, features=left - {one for one, other in self.needs if other not in left})

    @property
    def identity(self) -> str:
        return " ".join([self.name, str(self.shared_bytes), *sorted(self.features)])
