"""Runs a target's per-thread MLIR on the CPU, with NumPy across the threads of many blocks."""
