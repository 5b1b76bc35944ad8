"""Writes the MLIR that one thread runs, from tile IR whose layouts are known. Start at `kernel.py`."""
