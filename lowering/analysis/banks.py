"""What an access to shared memory costs."""

from __future__ import annotations

from typing import Any

import numpy as np

_BANKS = 32


def cycles(offsets: Any, bits: int, wave: int) -> float:
    """Roughly how long one wave keeps shared memory busy: its instructions, times the conflicts in the first.

    `offsets` counts elements of this many bits, and has the lanes on its first axis.
    """
    table, item_bytes = np.asarray(offsets) * bits // 8, max(bits // 8, 1)
    table = table.reshape(wave if table.ndim else 1, -1)
    table = table[:, np.unique(table[0], return_index=True)[1]]
    width = 16 // item_bytes
    while width > 1 and (
        table.shape[1] % width
        or np.any(table[:, ::width] % (width * item_bytes))
        or np.any(table[:, width - 1 :: width] - table[:, ::width] != (width - 1) * item_bytes)
    ):
        width //= 2
    words = max(width * item_bytes // 4, 1)
    phases = np.array_split(table[:, 0] // 4 // words, max(len(table) * words // _BANKS, 1))
    conflicts = sum(np.bincount(np.unique(phase) % (_BANKS // words)).max() for phase in phases)
    return float(table.shape[1] / width * (conflicts + 1))
