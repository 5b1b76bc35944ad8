"""Counts bank conflicts from the addresses that the emulator saw, apart from the compiler's own model."""

import numpy as np

# The lanes of half a wave that `ds_read_b128` serves together, in fours, by others' published measurements.
_FOURS = {
    "gfx942": [(0, 20), (4, 16), (8, 28), (12, 24)],
    "gfx950": [(0, 12, 20, 24), (4, 8, 16, 28)],
}


def ways(positions, size, target):
    """For each phase of a read of `size` bytes in every lane, how many cycles it takes."""
    at_once = (256 if target == "gfx950" else 128) // size
    if size == 16 and target in _FOURS:
        order = [first + lane for phase in _FOURS[target] for first in phase for lane in range(4)]
        positions = positions.reshape(-1, 32)[:, order]
    return [np.bincount(np.unique(lanes) % at_once).max() for lanes in positions.reshape(-1, at_once) // size]
