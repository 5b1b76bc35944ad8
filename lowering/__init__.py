"""Tile IR to per-thread MLIR to binaries. Start at `pipeline.py`."""
