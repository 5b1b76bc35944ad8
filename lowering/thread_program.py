"""A kernel after lowering. Using one imports neither MLIR nor LLVM."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ThreadProgram:
    mlir: str  # what one thread runs, with the target's primitives as named ops
    symbol: str
    threads: int
    shared_bytes: int
    blocks_per_sm: int | None
    dependent_launch: bool
