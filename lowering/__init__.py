"""Tile IR to per-thread MLIR to binaries. Start at `pipeline.py`."""

from flydsl.frames import PACKAGE
from flydsl.lowering import private_bindings

if PACKAGE != "flydsl":
    private_bindings.keep_apart()
