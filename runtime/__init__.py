"""Compiles kernels on first call, caches them, and launches them on a GPU or the emulator."""
